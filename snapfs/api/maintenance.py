"""Operations that maintain a store: tag, history, rm, gc, verify and copy."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypedDict

from snapfs import settings
from snapfs.api.base import StrPath, Verbs
from snapfs.errors import NoStoreError, UsageError, WrongKeyError
from snapfs.quantities import parse_duration
from snapfs.results import Progress, Published

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from snapfs.maintenance.results import Version
    from snapfs.repository import Repository

log = logging.getLogger(__name__)


GRACE = "7d"

_NOTHING = "there is nothing at %s yet. Check --store."


class Tagged(TypedDict):
    ref: str
    id: str


class Removed(TypedDict):
    refs: list[str]


class Collected(TypedDict):
    dry_run: bool
    refs: list[str]  # The refs that were removed as unused.
    snapshots: list[str]  # The ids of the deleted snapshots.
    packs: int  # The number of deleted packs.
    freed_bytes: int
    kept_bytes: int  # The total size of the remaining packs.
    waiting_bytes: int  # The part of `kept_bytes` in packs that only the grace period protects.
    dead_bytes: int  # The part of `kept_bytes` in unused chunks of packs that are still in use.
    unfinished: int  # Interrupted writes that were cleared.
    segments_before: int
    segments_after: int
    reindexed_packs: int


class Problem(TypedDict):
    key: str
    problem: str


class Damaged(TypedDict):
    refs: list[str]
    id: str | None  # This is None if the ref itself is damaged.
    files: list[str]
    metadata: bool  # If true, some metadata is unreadable, so `files` may be incomplete.


class Verified(TypedDict):
    ok: bool  # True if no snapshot is damaged, even if `problems` is not empty.
    snapshots: int
    packs: int
    checked_bytes: int
    reindexed_packs: int
    problems: list[Problem]
    damaged: list[Damaged]


class Copied(Published):
    store: str
    working_set: bool


class MaintenanceVerbs(Verbs):
    def tag(self, ref: str, new: str) -> Tagged:
        """Give a snapshot another name.

        If `new` named another snapshot before, that snapshot is kept for the grace period.
        """
        from snapfs.format.ref import Ref
        from snapfs.maintenance import names
        from snapfs.repository import Repository

        source, name = Ref.parse(ref), Ref.parse_name(new)
        with Repository.open(self._settings, writable=True) as repository:
            return Tagged(ref=str(name), id=names.tag(repository, source, name))

    def history(self, ref: str) -> "list[Version]":
        """List the snapshots that a ref has named and that `gc` still keeps, the newest first.

        The ref may have been removed. With `allowed_signers`, only those that an allowed key signed
        under this ref are listed.
        """
        from snapfs.format.ref import Ref
        from snapfs.maintenance.history import history

        if (name := Ref.parse(ref)).id:
            raise UsageError(
                f"only a tag has a history. Give {name._replace(id=None)}, with no id."
            )
        with self._repository_and_pool(writable=False) as (repository, pool):
            return history(repository, pool, name)

    def rm(self, ref: str, *, companions: bool = False) -> Removed:
        """Remove a name. Its data stays for the grace period, and then until `gc` runs.

        With `companions`, also remove the tags that `run` and `serve` have put beside it.
        """
        from snapfs.format.ref import Ref
        from snapfs.maintenance import names

        name = Ref.parse(ref)
        with self._repository_and_pool(writable=True) as (repository, pool):
            removed = names.remove(
                repository, pool, name, every_tag=":" not in ref, with_companions=companions
            )
        return Removed(refs=[str(each) for each in removed])

    def gc(
        self,
        *,
        grace: str | float = GRACE,
        unused: str | float | None = None,
        dry_run: bool = False,
    ) -> Collected:
        """Delete the data that no ref has used for `grace`, given in seconds or as text like "36h".

        Any other command may run at the same time, provided that it takes less than half of
        `grace`.

        With `unused`, also remove the refs that `run`, `serve` and pods made and that nobody has
        started for that long. Their data stays for `grace`, as after `rm`.
        """
        from snapfs.format import keys
        from snapfs.maintenance import collect
        from snapfs.repository.pins import RENEWAL

        seconds, idle = _seconds(grace), None if unused is None else _seconds(unused)
        if idle is not None and idle < RENEWAL:
            raise UsageError(
                "--unused must be 1h or more, because a running replica reports its use only once "
                "an hour. To remove a ref now, run `snapfs rm --companions REF`."
            )
        with self._repository_and_pool(writable=True) as (repository, pool):
            if repository.is_local and not os.path.exists(repository.url):
                log.warning(_NOTHING, repository.url)
            if seconds < collect.SAFE_GRACE:
                log.warning(
                    "a grace period under a day is not safe: it can delete the data of a publish "
                    "that is under way, or of a replica or mount whose ref has moved."
                )
            done = collect.collect(repository, pool, seconds, dry_run, idle)
        gone = [listed.key for listed in done.removed]
        return Collected(
            dry_run=dry_run,
            refs=[str(each) for each in done.refs],
            snapshots=[
                k.removeprefix(keys.SNAPSHOTS) for k in gone if k.startswith(keys.SNAPSHOTS)
            ],
            packs=sum(key.startswith(keys.PACKS) for key in gone),
            freed_bytes=sum(listed.size for listed in done.removed),
            kept_bytes=sum(listed.size for listed in done.kept),
            waiting_bytes=sum(listed.size for listed in done.waiting),
            dead_bytes=done.dead_bytes,
            unfinished=done.unfinished,
            segments_before=done.merged.before,
            segments_after=done.merged.after,
            reindexed_packs=done.merged.rebuilt,
        )

    def verify(
        self, ref: str | None = None, *, quick: bool = False, progress: Progress | None = None
    ) -> Verified:
        """Check one snapshot or the whole store: every byte, or with `quick` only the structure.

        Damage is reported, not raised. Where the store can be written, damaged packs are marked,
        so that publishing the same data again repairs it, and a lost index is rebuilt.
        """
        from snapfs.format.ref import Ref
        from snapfs.maintenance.verify import Verification

        name = None if ref is None else Ref.parse(ref)
        with self._repository_and_pool(writable=False) as (repository, pool):
            done = Verification(repository, pool, name)
            done.run(quick, progress)
        if not (done.snapshots or done.packs or done.problems):
            log.warning(_NOTHING, repository.url)
        damaged = [
            Damaged(
                refs=[str(each) for each in damage.refs],
                id=damage.id,
                files=[os.fsdecode(path) for path in damage.files],
                metadata=damage.metadata,
            )
            for damage in done.damaged
        ]
        return Verified(
            ok=not damaged,
            snapshots=done.snapshots,
            packs=done.packs,
            checked_bytes=done.bytes,
            reindexed_packs=done.reindexed,
            problems=[Problem(key=key, problem=why) for key, why in sorted(done.problems.items())],
            damaged=sorted(damaged, key=lambda each: each["refs"]),
        )

    def copy(
        self,
        ref: str,
        store: StrPath,
        *,
        from_key_file: StrPath | None = None,
        from_key_command: str | None = None,
        from_plain: bool = False,
        to_key_file: StrPath | None = None,
        to_key_command: str | None = None,
        to_plain: bool = False,
        progress: Progress | None = None,
    ) -> Copied:
        """Send a snapshot and its working set to another store, under the same name and id.

        Only what is missing is sent, so a repeat picks up where an interrupted copy stopped.

        Each side has the client's key, unless it gets its own. If only one side has a key, the
        other must be declared plain.
        """
        from snapfs.format.ref import Ref
        from snapfs.maintenance.copy import copy
        from snapfs.repository import Repository

        name = Ref.parse(ref)
        if not os.fspath(store).strip():
            raise UsageError("the store to copy to is empty. Give a directory or an s3:// URL.")
        url = settings.load(store, config=os.devnull).store
        # Only a string can be mistaken for a ref. A path object is always meant as a path, and it
        # drops the leading "./" that would show this.
        like_a_ref = isinstance(store, str) and re.fullmatch(r"[\w.-]+:[\w.@-]+", store)
        if like_a_ref and not os.path.exists(url):
            raise UsageError(
                f"{store} looks like a ref, but copy takes a store. For another name, run "
                f"`snapfs tag {ref} {store}`. For a new folder, write ./{store}."
            )
        own = self._settings
        source = _side(own, "from", from_key_file, from_key_command, from_plain)
        other = _side(own, "to", to_key_file, to_key_command, to_plain)
        for side, chosen, is_plain in (("from", source, from_plain), ("to", other, to_plain)):
            if (source.has_key or other.has_key) and not (chosen.has_key or is_plain):
                raise UsageError(
                    f"only one of the two stores has a key. Give --{side}-key-file or "
                    f"--{side}-key-command for the other, or --{side}-plain if it is not encrypted."
                )
        with Repository.open(other, writable=True, url=url) as target:
            with _naming_flags("to"):
                target.encryption.check()
            with _naming_flags("from"):
                done, hot = copy(source, name, target.settings, progress)
        return Copied(**done, store=target.url, working_set=hot)

    @contextmanager
    def _repository_and_pool(self, *, writable: bool) -> Iterator[tuple["Repository", "Executor"]]:
        from concurrent.futures import ThreadPoolExecutor

        from snapfs.repository import Repository
        from snapfs.repository.records import CONNECTIONS

        repository = Repository.open(self._settings, writable=writable)
        pool = ThreadPoolExecutor(CONNECTIONS, "maintenance")
        try:
            yield repository, pool
        finally:
            repository.close()  # This comes first, so that the pool's requests stop retrying.
            pool.shutdown(cancel_futures=True)


def _seconds(duration: str | float) -> float:
    return parse_duration(duration if isinstance(duration, str) else f"{duration:f}")


@contextmanager
def _naming_flags(side: str) -> Iterator[None]:
    """If one side of a copy has the wrong key, advise its flags in place of the settings."""
    try:
        yield
    except (WrongKeyError, NoStoreError) as error:
        cause, way_out = str(error).partition(". ")[0], f"Give its key with --{side}-key-file"
        if isinstance(error, NoStoreError) and side == "to":
            way_out = "Run `snapfs init` there first"
        raise type(error)(
            f"{cause}. {way_out}, or give --{side}-plain if it is to be plain."
        ) from None


def _side(
    own: settings.Settings, side: str, file: StrPath | None, command: str | None, is_plain: bool
) -> settings.Settings:
    """Return the settings for one side of a copy."""
    if sum([file is not None, command is not None, bool(is_plain)]) > 1:
        raise UsageError(
            f"give only one of --{side}-key-file, --{side}-key-command and --{side}-plain."
        )
    if file is not None:
        return own.with_key(key_file=settings.parse("key_file", file, f"--{side}-key-file"))
    if command is not None:
        parsed = settings.parse("key_command", command, f"--{side}-key-command")
        return own.with_key(key_command=parsed)
    return own.with_key() if is_plain else own
