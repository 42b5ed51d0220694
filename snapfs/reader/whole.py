"""Reading a whole snapshot in order, with the fetching well ahead of the consumer."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from snapfs.cache.disk import object_key
from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError
from snapfs.format import keys
from snapfs.format.entry import Entry
from snapfs.reader.queue import AHEAD, HOT
from snapfs.reader.snapshot import Extent, Snapshot
from snapfs.results import Progress

# Fetching runs this many batches ahead, which keeps a dozen connections busy.
BATCH_BYTES = 8 << 20
BATCH_STEPS = 2048
BATCHES_AHEAD = 7

# A file's extents are listed in spans of this size, so that a huge one takes no more memory.
_SPAN = 1 << 30

_Step = tuple[Entry, Extent | None]


def read_all(
    snapshot: Snapshot, progress: Progress | None = None
) -> Iterator[tuple[Entry, int, Bytes | None]]:
    """Yield (entry, offset, data) for each chunk of an entry, then once with no data.

    Holes are skipped. A hard-linked file's data comes only with its first name.
    """
    for entry, extent in _with_progress(snapshot, progress):
        if extent is None:
            yield entry, entry.size, None
        elif extent.chunk:
            yield entry, extent.offset, _read(snapshot, entry, extent)


def _read(snapshot: Snapshot, entry: Entry, extent: Extent) -> Bytes:
    assert extent.chunk
    with suppress(CorruptError):
        return snapshot.reader.fetcher.get([extent.chunk], AHEAD)[0]
    # A read through the file picks up a repair, or else reports the damage.
    return snapshot.open(entry.path).read(extent.offset, extent.size, "ahead")


def _with_progress(snapshot: Snapshot, progress: Progress | None) -> Iterator[_Step]:
    """Report progress. An extent counts as done once the consumer asks for the next step."""
    done = 0
    for entry, extent in _fetched_ahead(snapshot):
        yield entry, extent
        if extent and progress:
            progress(done := done + extent.size, snapshot.head.bytes)


def _fetched_ahead(snapshot: Snapshot) -> Iterator[_Step]:
    ahead: deque[list[_Step]] = deque()
    for batch in _batches(snapshot):
        chunks = [extent.chunk for _, extent in batch if extent and extent.chunk]
        snapshot.reader.fetcher.prefetch(chunks, AHEAD)
        ahead.append(batch)
        if len(ahead) > BATCHES_AHEAD:
            yield from ahead.popleft()
    for batch in ahead:
        yield from batch


def _batches(snapshot: Snapshot) -> Iterator[list[_Step]]:
    batch: list[_Step] = []
    size = 0
    for entry, extent in _steps(snapshot):
        batch.append((entry, extent))
        size += extent.size if extent and extent.chunk else 0
        if size >= BATCH_BYTES or len(batch) >= BATCH_STEPS:
            yield batch
            batch, size = [], 0
    yield batch


def _steps(snapshot: Snapshot) -> Iterator[_Step]:
    for node in snapshot.walk():
        if node.entry.size and not node.entry.link:
            file, at = snapshot.file(node), 0
            while at < file.size:
                for extent in file.extents(at, _SPAN):
                    yield node.entry, extent
                    at = extent.offset + extent.size
        yield node.entry, None


def fill_cache(
    snapshot: Snapshot, only_hot: bool, progress: Progress | None = None
) -> dict[bytes, int]:
    """Bring chunks into the cache, and return the size of each cache entry that this relies on.

    With those entries, the snapshot can be read while the store is down. The working set is read
    last, so that it is evicted last, and any of its chunks that were evicted meanwhile come back.
    """
    fetcher = snapshot.reader.fetcher
    sizes: dict[bytes, int] = {}
    if not only_hot:
        blocks = snapshot.touched = {}  # The walk notes each metadata block here.
        for entry, extent in _with_progress(snapshot, progress):
            if extent and extent.chunk:
                sizes[extent.chunk.id] = len(_read(snapshot, entry, extent))
        sizes.update((id, block.chunk.size) for id, block in blocks.items())
    if snapshot.workset:
        for chunk in snapshot.workset.chunks:
            # A working set is advisory, and may name a pack that is gone.
            with nullcontext() if only_hot else suppress(CorruptError):
                fetcher.get([chunk], HOT)
                sizes[chunk.id] = sizes.pop(chunk.id, chunk.size)  # Moves it to the end.
        sizes[object_key(keys.WORKSETS + snapshot.id)] = len(snapshot.workset.serialize())
    sizes[object_key(keys.SNAPSHOTS + snapshot.id)] = len(snapshot.head.serialized)
    return sizes
