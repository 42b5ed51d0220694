"""Giving each plain chunk a place in the store, in parallel and in bounded memory.

Batches of chunks pass through four steps in order: hash (on all cores), look up, encode what is
new (on all cores), and pack. The caller's thread drives them, so no state here needs a lock.
"""

import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from snapfs.chunker import codec
from snapfs.chunker.ids import Bytes, chunk_id
from snapfs.format import keys, segment
from snapfs.format.pack import Chunk, PackBuilder
from snapfs.format.segment import Hints
from snapfs.publish.index import Index
from snapfs.publish.packer import Packer
from snapfs.publish.pipeline import Stage
from snapfs.publish.reusable import ReusablePacks
from snapfs.publish.reuse import Reuse
from snapfs.reader import BaseReader
from snapfs.reader.queue import AHEAD
from snapfs.repository import Repository
from snapfs.telemetry import trace

# Chunks move in batches, so that passing them between threads costs little compared to the work.
BATCH_BYTES = 4 << 20
BATCH_CHUNKS = 512

# More threads than this would only wait for the single thread that reads and cuts the files.
THREADS = min(len(os.sched_getaffinity(0)), 12)
CONNECTIONS = 24

# A long publish stores an index segment after every so many packs. If it is killed, a repeat from
# another machine then finds most of its packs. A repeat from this machine finds all of them in the
# local index.
PACKS_IN_SEGMENT = 64
# On a slow link that many packs take long. So a segment is also stored after this many seconds,
# and again each time that the publish's running time has doubled.
FIRST_SHARE = 2.0


class PendingChunk:
    """A chunk that is being published. It has either its bytes, or a reader that can fetch them."""

    __slots__ = ("data", "id", "origin", "size")

    def __init__(self, data: Bytes = b"", origin: tuple[BaseReader, Chunk] | None = None) -> None:
        self.data = data
        self.origin = origin
        self.id = origin[1].id if origin else b""
        self.size = origin[1].size if origin else len(data)


class ChunkSink:
    def __init__(self, repository: Repository, stack: ExitStack) -> None:
        self._repository = repository
        cores = ThreadPoolExecutor(THREADS, "encode")
        network = ThreadPoolExecutor(CONNECTIONS, "upload")
        for pool in (cores, network):
            stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(repository.close)  # This runs first, so that uploads stop retrying.
        with trace.span("phase", "index"):
            self._index = Index(repository, network)
        stack.callback(self._index.close)
        self._reusable = ReusablePacks(repository, self._index, network)
        self._packer = Packer(repository, network, self._pack_closed, self._stored)
        self._reuse: Reuse[PendingChunk] = Reuse()
        self._hashing = Stage(cores, _hash, THREADS + 1)
        self._encoding = Stage(cores, _encode, max(THREADS + 1, 6))
        self._batch: list[PendingChunk] = []
        self._batch_bytes = 0
        self._uploading: dict[str, Hints] = {}
        self._unshared: list[Hints] = []
        self._hint_bytes = 0
        self._began, self._share_after = time.monotonic(), FIRST_SHARE
        # Where each chunk so far is stored, by id. None means that this isn't decided yet.
        self.places: dict[bytes, Chunk | None] = {}
        self.new_bytes = 0

    @property
    def uploaded_bytes(self) -> int:
        return self._packer.uploaded_bytes + self._hint_bytes

    def add(self, pending: PendingChunk) -> None:
        self._batch.append(pending)
        self._batch_bytes += pending.size
        if self._batch_bytes >= BATCH_BYTES or len(self._batch) >= BATCH_CHUNKS:
            self._push()

    def add_block(self, data: bytes) -> Chunk:
        """Give a metadata block its place now.

        A stored copy is always reused: blocks are read one by one, so that adds no request.
        """
        id = chunk_id(data)
        place = self.places.get(id) or next(iter(self._reusable.find([id])[0]), None)
        place = place or self._packer.add(id, len(data), codec.encode(data), "metadata")
        self.places[id] = place
        return place

    def settle(self) -> None:
        """Empty the pipeline, so that every chunk that was added has its place."""
        self._push()
        for batch in self._hashing.drain():
            self._look_up(batch)
        self._route(self._reuse.flush())
        for encoded in self._encoding.drain():
            self._pack(encoded)

    def finish(self, used: set[str]) -> None:
        """Return once all is stored, and the packs in `used` are in an index segment."""
        self._packer.finish()
        for pack in self._index.unshared() & used & self._reusable.packs.keys():
            self._unshared.append(Hints.of(pack, self._reusable.packs[pack].values()))
        self._share()

    def _push(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        for hashed in self._hashing.push(batch):
            self._look_up(hashed)

    def _look_up(self, batch: list[PendingChunk]) -> None:
        fresh = []
        for pending in batch:
            if pending.id in self.places:
                pending.data = b""
            else:
                self.places[pending.id] = None
                fresh.append(pending)
        hints = [self._own_pack(pending) for pending in fresh]
        found = zip(
            fresh, self._reusable.find([pending.id for pending in fresh], hints), strict=True
        )
        self._route(
            decided
            for pending, places in found
            for decided in self._reuse.feed(pending, pending.size, places)
        )

    def _own_pack(self, pending: PendingChunk) -> str | None:
        if pending.origin and pending.origin[0].repository.url == self._repository.url:
            return pending.origin[1].pack
        return None

    def _route(self, decided: Iterable[tuple[PendingChunk, Chunk | None]]) -> None:
        new = []
        for pending, place in decided:
            if place:
                self.places[pending.id], pending.data = place, b""
            else:
                new.append(pending)
        for reader, chunks in _origins(new).items():
            reader.fetcher.prefetch(chunks, AHEAD)
        for encoded in self._encoding.push(new) if new else ():
            self._pack(encoded)

    def _pack(self, encoded: list[tuple[PendingChunk, bytes]]) -> None:
        for pending, stored in encoded:
            self.places[pending.id] = self._packer.add(pending.id, pending.size, stored)
            self.new_bytes += pending.size

    def _pack_closed(self, pack: PackBuilder) -> None:
        self._uploading[pack.id] = Hints.of(pack.id, pack.chunks)
        self._index.add([self._uploading[pack.id]])

    def _stored(self, pack: str) -> None:
        self._unshared.append(self._uploading.pop(pack))
        running = time.monotonic() - self._began
        if len(self._unshared) >= PACKS_IN_SEGMENT or running > self._share_after:
            self._share_after = 2 * running
            self._share()

    def _share(self) -> None:
        if self._unshared:
            key = keys.INDEX + keys.fresh_name()
            sent = self._repository.records.write(key, segment.serialize(self._unshared))
            self._index.add(self._unshared, key)
            self._hint_bytes += sent
            self._unshared = []


def _hash(batch: list[PendingChunk]) -> list[PendingChunk]:
    with trace.span("work", "hash"):
        for pending in batch:
            pending.id = pending.id or chunk_id(pending.data)
    return batch


def _encode(batch: list[PendingChunk]) -> list[tuple[PendingChunk, bytes]]:
    fetched: dict[bytes, Bytes] = {}
    for reader, chunks in _origins(batch).items():
        fetched.update(zip((c.id for c in chunks), reader.fetcher.get(chunks, AHEAD), strict=True))
    encoded = []
    with trace.span("work", "encode"):
        for pending in batch:
            encoded.append((pending, codec.encode(pending.data or fetched[pending.id])))
            pending.data = b""
    return encoded


def _origins(batch: list[PendingChunk]) -> dict[BaseReader, list[Chunk]]:
    origins: dict[BaseReader, list[Chunk]] = {}
    for pending in batch:
        if pending.origin:
            origins.setdefault(pending.origin[0], []).append(pending.origin[1])
    return origins
