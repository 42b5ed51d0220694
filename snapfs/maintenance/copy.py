"""Copying a snapshot to another store, by publishing its entries and chunks there.

So a copy is as safe as a publish, shares chunks with whatever that store has, and resumes. Every
byte that is sent was checked on its way out, and a chunk that is there already is never read.
"""

import logging
from collections import defaultdict
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress

from snapfs.errors import CorruptError, NotFoundError, UnsupportedError
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.format.workset import WorkingSet
from snapfs.maintenance.walk import REQUESTS_AHEAD, Walk
from snapfs.publish import tree, workset
from snapfs.publish.writer import Writer
from snapfs.reader import Reader, Snapshot
from snapfs.reader.snapshot import Touch
from snapfs.repository import Repository
from snapfs.results import Progress, Published
from snapfs.settings import Settings
from snapfs.telemetry import trace

log = logging.getLogger(__name__)


def copy(
    source: Settings, ref: Ref, target: Settings, progress: Progress | None = None
) -> tuple[Published, bool]:
    """Copy a snapshot under the same name, and say whether a working set came along."""
    # The reader has no disk cache, so that the copy doesn't evict this worker's own snapshots.
    # The pool shuts down last, after closing the repositories has ended its threads' retries.
    with (
        ThreadPoolExecutor(REQUESTS_AHEAD) as pool,
        Reader(source._replace(cache_size=0)) as reader,
    ):
        named = reader.repository.refs.resolve(ref)
        snapshot = Snapshot(reader, reader.head(named))
        with (
            reader.repository.pins.renewing(lambda: [snapshot.head]),
            Writer(target, progress) as writer,
            closing(reader),  # The writer waits for its threads, and they may wait for the reader.
        ):
            writer.total = snapshot.head.bytes
            tree.add_tree(writer, tree.subtree(snapshot))
            head = writer.finish(snapshot.description)
            if head.id != snapshot.id:
                raise UnsupportedError(
                    f"{ref} was laid out by another writer, and a copy would change its id. "
                    "Copy the store's objects as they are, or extract it and publish it."
                )
            before = trace.counters()["uploaded_bytes"]
            hot = _copy_workset(snapshot, writer.repository, head, pool)
            sent = trace.counters()["uploaded_bytes"] - before
            done = writer.commit(ref._replace(id=None), signed=named)
    done["uploaded_bytes"] += sent
    return done, hot


def _copy_workset(original: Snapshot, repository: Repository, head: Head, pool: Executor) -> bool:
    try:
        old = original.reader.repository.records.read_workset(original.id)
        touched = _touches(original, old, repository, head, pool)
    except NotFoundError:
        return False
    except CorruptError as error:
        log.warning("the working set is left out: %s", error)
        return False
    if not _has_workset(repository, head.id, set(touched)):
        with Reader(repository.settings._replace(cache_size=0)) as reader:
            snapshot = Snapshot(reader, head, recording=True)
            snapshot.touched = touched
            workset.save(repository.settings, snapshot)
    return True


def _touches(
    original: Snapshot, old: WorkingSet, repository: Repository, head: Head, pool: Executor
) -> dict[bytes, Touch]:
    """Return the recording that `old` came from, as if it had been made on the copy."""
    # A metadata block says where chunks lie, so its chunk id differs between stores. The hash of
    # its content is the same in both, so blocks are matched by that.
    digests = {chunk.id: chunk.id for chunk in old.chunks}
    for use in Walk(original.reader.repository, pool).uses(original.head.root):
        if use.chunk and use.chunk.id in digests:
            digests[use.chunk.id] = use.digest
    wanted = set(digests.values())
    copies = {
        u.digest: u.chunk for u in Walk(repository, pool).uses(head.root) if u.digest in wanted
    }
    places = defaultdict(set)
    for path, offset, size in old.ranges:
        for extent in original.open(path).extents(offset, size):
            if extent.chunk:
                places[extent.chunk.id].add((path, extent.offset))
    chunks = filter(None, map(copies.get, digests.values()))
    return {chunk.id: Touch(chunk, places[chunk.id]) for chunk in chunks}


def _has_workset(repository: Repository, id: str, chunks: set[bytes]) -> bool:
    with suppress(NotFoundError, CorruptError):
        found = repository.records.read_workset(id)
        damaged = repository.records.damaged_packs()
        for pack in sorted(found.packs):
            repository.packs.contents(pack)
        return chunks == {chunk.id for chunk in found.chunks} and not damaged & found.packs
    return False
