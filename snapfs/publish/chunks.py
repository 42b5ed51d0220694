"""Giving each plain chunk a place in the store, in parallel and in bounded memory.

Batches pass through four steps in order: hash, look up, encode what is new, and pack. The caller's
thread drives them and does the look-ups, so no state here needs a lock.

Bytes that are in this process's memory are hashed and encoded on its threads. For a file that
workers read, and for a copy, only descriptions pass through here. Jobs cut and hash the file's
sections in the first step, and read or fetch the new chunks in the last.
"""

import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import chain

from snapfs.chunker import codec
from snapfs.chunker.ids import Bytes, chunk_id
from snapfs.format import keys, segment
from snapfs.format.pack import Chunk
from snapfs.format.segment import Hints
from snapfs.publish.content import PendingChunk
from snapfs.publish.index import Index
from snapfs.publish.offload import Offload
from snapfs.publish.packer import UPLOADS, Packer
from snapfs.publish.parts import InStore, LentRepository, Part
from snapfs.publish.pipeline import Stage
from snapfs.publish.reusable import ReusablePacks
from snapfs.publish.reuse import Reuse
from snapfs.publish.sections import Section, cut_sections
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
# A worker encodes one pack while another waits for the disk or the network. Each takes its size in
# memory.
PACKS_FOR_WORKER = 2
# The modules of the jobs, with the one that the codec imports late.
JOB_MODULES = ("snapfs.publish.sections", "snapfs.publish.parts", "snapfs.chunker.floats")

# A long publish stores an index segment after every so many packs. If it is killed, a repeat from
# another machine then finds most of its packs. A repeat from this machine finds all of them in the
# local index.
PACKS_IN_SEGMENT = 64
# On a slow link that many packs take long. So a segment is also stored after this many seconds,
# and again each time that the publish's running time has doubled.
FIRST_SHARE = 2.0


class ChunkSink:
    def __init__(self, repository: Repository, stack: ExitStack) -> None:
        self._repository = repository
        # Without boto3 among the modules, each worker would import it for its first upload.
        modules = JOB_MODULES if repository.is_local else (*JOB_MODULES, "snapfs.store.boto")
        self.offload = Offload(repository, modules)
        threads = max(THREADS, self.offload.count + 1)
        uploads = max(UPLOADS, self.offload.count * PACKS_FOR_WORKER)
        cores = ThreadPoolExecutor(threads, "encode")
        network = ThreadPoolExecutor(CONNECTIONS + uploads, "upload")
        for pool in (cores, network):
            stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback(self.offload.close)
        stack.callback(repository.close)  # This runs first, so that uploads stop retrying.
        with trace.span("phase", "index"):
            self._index = Index(repository, network)
        stack.callback(self._index.close)
        self._reusable = ReusablePacks(repository, self._index, network)
        self._packer = Packer(network, self.offload, uploads, self._pack_closed, self._stored)
        self._reuse: Reuse[PendingChunk] = Reuse()
        self._hashing = Stage(cores, self._hash, threads + 1)
        self._encoding = Stage(cores, _encode, max(THREADS + 1, 6))
        self._batch: list[PendingChunk | Section] = []
        self._batch_bytes = 0
        self._lend = cache(lambda reader: LentRepository(reader.repository))
        self._unshared: list[Hints] = []
        self._hint_bytes = 0
        self._began, self._share_after = time.monotonic(), FIRST_SHARE
        # Where each chunk so far is stored, by id. None means that this isn't decided yet.
        self.places: dict[bytes, Chunk | None] = {}
        self.new_bytes = 0

    @property
    def uploaded_bytes(self) -> int:
        return self._packer.uploaded_bytes + self._hint_bytes

    def add(self, pending: PendingChunk | Section) -> None:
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
        self._packer.settle()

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

    def _look_up(self, batch: list[PendingChunk | Section]) -> None:
        fresh = []
        stitched = (each.stitch() if isinstance(each, Section) else [each] for each in batch)
        for pending in chain.from_iterable(stitched):
            if pending.id in self.places:
                pending.data, pending.source = b"", None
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
                self.places[pending.id], pending.data, pending.source = place, b"", None
                continue
            new.append(pending)
            # A chunk comes through its reader only if that has a cache, which may hold it.
            if pending.origin and not pending.origin[0].repository.settings.cache_size:
                pending.source = InStore(self._lend(pending.origin[0]), pending.origin[1])
        for reader, chunks in _origins(new).items():
            reader.fetcher.prefetch(chunks, AHEAD)
        for encoded in self._encoding.push(new) if new else ():
            self._pack(encoded)

    def _pack(self, parts: list[Part]) -> None:
        for part in parts:
            if place := self._packer.add_part(part):
                self.places[part.id] = place
            self.new_bytes += part.size

    def _pack_closed(self, pack: str, parts: list[Part]) -> None:
        self._index.add([Hints(pack, b"".join(part.id[: segment.PREFIX] for part in parts))])

    def _stored(self, pack: str, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.places[chunk.id] = self.places.get(chunk.id) or chunk
        self._unshared.append(Hints.of(pack, chunks))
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

    def _hash(self, batch: list[PendingChunk | Section]) -> list[PendingChunk | Section]:
        with trace.span("work", "hash"):
            for pending in batch:
                if isinstance(pending, PendingChunk):
                    pending.id = pending.id or chunk_id(pending.data)
        cut_sections(self.offload, [each for each in batch if isinstance(each, Section)])
        return batch


def _encode(batch: list[PendingChunk]) -> list[Part]:
    """Encode the chunks that are in memory or come from a reader. The others pass through."""
    fetched: dict[bytes, Bytes] = {}
    for reader, chunks in _origins(batch).items():
        fetched.update(zip((c.id for c in chunks), reader.fetcher.get(chunks, AHEAD), strict=True))
    parts = []
    with trace.span("work", "encode"):
        for pending in batch:
            source = pending.source or codec.encode(pending.data or fetched[pending.id])
            parts.append(Part(pending.id, pending.size, source))
            pending.data, pending.source = b"", None
    return parts


def _origins(batch: list[PendingChunk]) -> dict[BaseReader, list[Chunk]]:
    origins: dict[BaseReader, list[Chunk]] = {}
    for pending in batch:
        if pending.origin and not pending.source:
            origins.setdefault(pending.origin[0], []).append(pending.origin[1])
    return origins
