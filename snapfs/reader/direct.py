"""Reading a local store on the caller's own thread, for the memory of a GPU restore.

With no round trips to hide, the queue only costs: a change of threads for each request, and a copy
on the very disk that the chunk came from. Here every core is busy, and the driver waits for both.
"""

from collections.abc import Sequence
from contextlib import suppress

from snapfs.cache.disk import DiskCache
from snapfs.chunker.ids import Bytes
from snapfs.errors import SnapfsError
from snapfs.format import keys
from snapfs.format.pack import Chunk
from snapfs.reader.fetcher import Fetcher
from snapfs.reader.queue import GPU, REQUEST_BYTES, neighbours
from snapfs.store.base import ReadableStore


class Direct:
    def __init__(self, store: ReadableStore, disk: DiskCache, fetcher: Fetcher) -> None:
        self._store, self._disk, self._fetcher = store, disk, fetcher

    def get(self, chunks: Sequence[Chunk], rank: int) -> list[Bytes]:
        """Like `Fetcher.get`, which takes over after any failure: it retries, or explains."""
        memory = self._fetcher.memory
        found: dict[Chunk, Bytes] = {}
        for chunk in chunks:
            data = memory.get(chunk.id) or self._disk.chunk(chunk.id, chunk.size)
            if data and len(data) == chunk.size:
                found[chunk] = data
        with suppress(SnapfsError):
            for group in neighbours(set(chunks) - found.keys(), REQUEST_BYTES[GPU]):
                found.update(self._read(group))
            if rank != GPU and chunks:  # The reads on either side need these too.
                for chunk in (chunks[0], chunks[-1]):
                    memory.put(chunk.id, found[chunk], chunk.size)
            return [found[chunk] for chunk in chunks]
        return self._fetcher.get(chunks, rank)

    def _read(self, group: Sequence[Chunk]) -> dict[Chunk, Bytes]:
        found, at = {}, group[0].offset
        with self._store.stream(keys.PACKS + group[0].pack, at, group[-1].end - at) as stream:
            for chunk in group:
                if chunk.offset > at:
                    stream.read(chunk.offset - at)
                found[chunk], at = chunk.decode(stream.read(chunk.stored)), chunk.end
        return found
