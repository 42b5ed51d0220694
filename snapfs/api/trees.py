"""Operations on snapshots as trees of files: publish, extract, ls and prefetch."""

import logging
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypedDict

from snapfs import text
from snapfs.api.base import StrPath, Verbs
from snapfs.errors import CorruptError, NotFoundError, SnapfsError, UnsupportedError, UsageError
from snapfs.results import Progress, Published
from snapfs.telemetry import trace

if TYPE_CHECKING:
    from snapfs.format.head import Head

log = logging.getLogger(__name__)


class Fetched(TypedDict):
    ref: str
    id: str
    entries: int
    bytes: int
    fetched_bytes: int  # The bytes that came from the store rather than the cache.


class Prefetched(Fetched):
    cached: bool  # Whether all that was asked for is now in the cache.


class ListedRef(TypedDict):
    ref: str
    name: str
    tag: str
    id: str | None  # This, `bytes` and `created` are None if the ref can't be read.
    kind: str  # "files", "image", "process", "container" or "unreadable".
    bytes: int | None
    created: str | None  # When the ref was last moved, in UTC, as RFC 3339.
    signer: str | None  # The fingerprint of the key that signed the ref, allowed or not.
    refused: str | None  # Why this worker's `allowed_signers` refuses the ref, if it does.


class TreeVerbs(Verbs):
    def publish(
        self,
        ref: str,
        path: StrPath | None = None,
        *,
        rootfs: StrPath | None = None,
        memory: StrPath | None = None,
        dereference: bool = False,
        progress: Progress | None = None,
    ) -> Published:
        """Publish the directory or file `path`, or else a root filesystem, a CRIU dump, or both.

        Symbolic links are stored as links, and a warning names those that lead out of `path` or
        `memory`. With `dereference`, each link in those two is stored as a copy of its target. The
        ref is updated last, so after a failure it still names the previous snapshot.

        `rootfs` may name an image in a registry, as docker://HOST/NAME[:TAG|@DIGEST].
        """
        from snapfs.format.ref import Ref

        name = Ref.parse_name(ref)
        if (path is None) == (rootfs is None and memory is None):
            raise UsageError("give either a PATH, or --rootfs or --memory or both.")
        if dereference and path is None and memory is None:
            raise UsageError(
                "--dereference doesn't apply to --rootfs, whose links resolve inside the "
                "container. Leave it out."
            )
        from snapfs import oci
        from snapfs.format import description
        from snapfs.oci.unchanged import republish
        from snapfs.publish import tree
        from snapfs.publish.exposure import refuse_keys, warn_if_exposed
        from snapfs.publish.writer import Writer
        from snapfs.repository import Repository
        from snapfs.restore.description import Description

        settings = self._settings
        own = settings.store, settings.cache, *settings.key_files

        def scan(source: StrPath) -> tree.Scan:
            found = tree.Scan(source, leave_out=own, dereference=dereference)
            found.warn_of_outward_links()
            return found

        files = None if path is None else scan(path)
        dump = None if memory is None else scan(_dump_folder(memory))
        root = None if rootfs is None else oci.RootfsSource(os.fspath(rootfs), settings, own)
        with ExitStack() as stack:
            if root and stack.enter_context(root).remote and not dump:
                with Repository.open(settings, writable=True) as repository:
                    if same := republish(repository, name, oci.content_of(root.origin())):
                        return same
            writer = stack.enter_context(Writer(settings, progress))
            if files:
                writer.total = files.bytes
                return tree.publish_tree(writer, name, files)
            if memory is not None:
                refuse_keys(settings, [os.fspath(memory)], dereference=dereference)
            parts: dict[bytes, tree.Tree] = {}
            described = Description()
            if dump:
                parts[b"memory"], described.runtime = tree.private(dump), "criu"
            if root:
                parts[b"rootfs"], described.image = root.load(writer)
            whole = tree.merge(parts)
            done = tree.publish_tree(writer, name, whole, description.to_json(described))
            if memory is not None:
                warn_if_exposed(writer.repository, [os.fspath(memory)], dereference=dereference)
        return done

    def extract(self, ref: str, path: StrPath, *, progress: Progress | None = None) -> Fetched:
        """Write a snapshot into a new or empty folder. A failure leaves the folder as it was."""
        from snapfs.extract import extract
        from snapfs.format.ref import Ref
        from snapfs.reader import Reader

        before = _fetched()
        with Reader(self._settings) as reader:
            snapshot = reader.open(name := Ref.parse(ref), hot=False)
            extract(snapshot, os.fspath(path), progress)
        return _summary(str(name), snapshot.head, before)

    def prefetch(
        self, ref: str, *, hot: bool = False, progress: Progress | None = None
    ) -> Prefetched:
        """Bring a snapshot into the cache, or with `hot` only its working set.

        If it exceeds the cache's limit, only a part stays there, and a warning says so. If it stays
        out of the cache for any other reason, that is an error.
        """
        from snapfs.format.ref import Ref
        from snapfs.reader import Reader
        from snapfs.reader.whole import fill_cache

        before, name = _fetched(), Ref.parse(ref)
        settings = self._settings
        cache, limit = settings.cache, settings.cache_size
        # An eviction frees more than it must, and may remove the chunks that were fetched first. A
        # second pass then finds room for them. If over half of the cache's size is missing, the
        # cause is not an eviction, and a second pass would not help.
        for _ in range(2):
            with Reader(settings) as reader:
                snapshot = reader.open(name)
                if hot and snapshot.workset is None:
                    raise NotFoundError(
                        f"{name} has no working set. Record one with --record, or leave out --hot."
                    )
                sizes = fill_cache(snapshot, hot, progress)
                needed, missing = reader.disk.tally(sizes)
            if not missing or reader.disk.failure or needed > limit or missing > limit / 2:
                break
        if missing and needed <= limit:
            raise SnapfsError(
                f"{text.size(missing)} of {name} did not stay in the cache in {cache}. Check that "
                "it can be written and its disk has room, or raise --cache-size if others fill it."
            )
        if missing:
            log.warning(
                "only part of %s stays in the cache: it needs %s. Raise --cache-size.",
                name,
                text.size(needed),
            )
        return Prefetched(**_summary(str(name), snapshot.head, before), cached=not missing)

    def ls(self, name: str | None = None) -> list[ListedRef]:
        """List the store's refs, or the tags of one name."""
        from concurrent.futures import ThreadPoolExecutor

        from snapfs.format.ref import Ref
        from snapfs.repository import Repository
        from snapfs.repository.records import CONNECTIONS

        def describe(ref: Ref) -> ListedRef | None:
            row = ListedRef(
                ref=str(ref), name=ref.name, tag=ref.tag,
                id=None, kind="unreadable", bytes=None, created=None, signer=None, refused=None,
            )  # fmt: skip
            try:
                target = repository.refs.read(ref)
                row["id"], row["created"] = target.id, text.timestamp(target.created)
                row["signer"] = repository.refs.trust.signer(ref, target)
                row["refused"] = repository.refs.trust.objection(ref, target)
                if row["refused"]:
                    log.warning("%s is refused, because %s.", ref, row["refused"])
                head = repository.refs.head(target)
                row["kind"], row["bytes"] = head.kind, head.bytes
            except (CorruptError, NotFoundError, UnsupportedError) as error:
                if isinstance(error, NotFoundError) and row["id"] is None:
                    return None  # The ref was removed after it was listed.
                log.warning("%s: %s", ref, error)
            return row

        only = None if name is None else Ref.parse(name).name
        with (
            ThreadPoolExecutor(CONNECTIONS) as pool,
            Repository.open(self._settings) as repository,
        ):
            names = repository.refs.names(only)
            repository.encryption.check()
            return [row for row in pool.map(describe, names) if row]


def _dump_folder(memory: StrPath) -> StrPath:
    if not os.path.isfile(os.path.join(memory, "inventory.img")):
        found = "has no inventory.img" if os.path.isdir(memory) else "is not a folder"
        raise NotFoundError(f"{memory} {found}. Give --memory the folder that `criu dump` wrote.")
    if os.path.lexists(os.path.join(memory, "parent")):
        raise UnsupportedError(f"{memory} is an incremental dump. Dump without --prev-images-dir.")
    return memory


def _fetched() -> int:
    return trace.counters()["fetched_bytes"]


def _summary(ref: str, head: "Head", before: int) -> Fetched:
    fetched = _fetched() - before
    return Fetched(
        ref=ref, id=head.id, entries=head.entries, bytes=head.bytes, fetched_bytes=fetched
    )
