"""Reading a whole snapshot in order, with the fetching well ahead of the consumer."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from itertools import groupby

from snapfs.cache.disk import object_key
from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError
from snapfs.format import keys
from snapfs.format.entry import Entry
from snapfs.format.pack import Chunk
from snapfs.reader.queue import AHEAD, HOT
from snapfs.reader.snapshot import Extent, Snapshot
from snapfs.results import Progress
from snapfs.workers.arena import merged

# A batch takes one or two requests. As many are under way as the fetcher has connections for.
BATCH_BYTES = 7 << 20
BATCH_STEPS = 2048

# A file's extents are listed in spans of this size, so that a huge one takes no more memory.
_SPAN = 256 << 20

_Step = tuple[Entry, Extent | None]


def read_all(
    snapshot: Snapshot, progress: Progress | None = None, below: bytes = b""
) -> Generator[tuple[Entry, int, Bytes | None], None, None]:
    """Yield (entry, offset, data) for each part of an entry, then once with no data.

    Holes are skipped. A hard-linked file's data comes only with its first name. With `below`, only
    that directory is read.
    """
    with closing(_fetched(snapshot, progress, below)) as batches:
        for steps, found in batches:
            for (entry, is_data), run in groupby(
                steps, lambda s: (s[0], bool(s[1] and s[1].chunk))
            ):
                extents = [extent for _, extent in run]
                if is_data:
                    offset = extents[0].offset if extents[0] else 0
                    for part in merged(found[e.chunk.id] for e in extents if e and e.chunk):
                        yield entry, offset, part
                        offset += len(part)
                elif extents[-1] is None:
                    yield entry, entry.size, None


def _fetched(
    snapshot: Snapshot, progress: Progress | None, below: bytes = b""
) -> Generator[tuple[list[_Step], dict[bytes, Bytes]], None, None]:
    """Yield each batch with its chunks by id. It counts as done once the next is asked for."""
    if not below:
        snapshot.expect(snapshot.head.bytes)
    pool = ThreadPoolExecutor(snapshot.connections, "batch")
    ahead: deque[tuple[list[_Step], Future[dict[bytes, Bytes]]]] = deque()
    batches, done = _batches(snapshot, below), 0
    try:
        while True:
            while len(ahead) < snapshot.connections and (batch := next(batches, None)):
                ahead.append((batch, pool.submit(_read, snapshot, batch)))
            if not ahead:
                return
            batch, reading = ahead.popleft()
            yield batch, reading.result()
            if progress:
                done += sum(extent.size for _, extent in batch if extent)
                progress(done, snapshot.head.bytes)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Closing the reader ends the other reads.


def _read(snapshot: Snapshot, batch: list[_Step]) -> dict[bytes, Bytes]:
    chunks = _chunks(batch)
    with suppress(CorruptError):
        plain = snapshot.reader.fetcher.get(chunks, AHEAD)
        return {chunk.id: data for chunk, data in zip(chunks, plain, strict=True)}
    # A read through the file picks up a repair, or else reports the damage.
    return {
        extent.chunk.id: snapshot.open(entry.path).read(extent.offset, extent.size, "ahead")
        for entry, extent in batch
        if extent and extent.chunk
    }


def _chunks(batch: list[_Step]) -> list[Chunk]:
    return [extent.chunk for _, extent in batch if extent and extent.chunk]


def _batches(snapshot: Snapshot, below: bytes) -> Iterator[list[_Step]]:
    batch: list[_Step] = []
    size = 0
    for entry, extent in _steps(snapshot, below):
        batch.append((entry, extent))
        size += extent.size if extent and extent.chunk else 0
        if size >= BATCH_BYTES or len(batch) >= BATCH_STEPS:
            yield batch
            batch, size = [], 0
    yield batch


def _steps(snapshot: Snapshot, below: bytes) -> Iterator[_Step]:
    for node in snapshot.walk(below):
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
        with closing(_fetched(snapshot, progress)) as batches:
            for batch, _ in batches:
                sizes.update((chunk.id, chunk.size) for chunk in _chunks(batch))
        sizes.update((id, block.chunk.size) for id, block in blocks.items())
    if snapshot.workset:
        for chunk in snapshot.workset.chunks:
            # A working set is advisory, and may name a pack that is gone.
            with nullcontext() if only_hot else suppress(CorruptError):
                fetcher.get([chunk], HOT)
                sizes[chunk.id] = sizes.pop(chunk.id, chunk.size)  # Moves it to the end.
        sizes[object_key(keys.WORKSETS + snapshot.id)] = len(snapshot.workset.serialize())
    sizes[object_key(keys.SNAPSHOTS + snapshot.id)] = len(snapshot.head.serialized)
    snapshot.reader.flush()
    return sizes
