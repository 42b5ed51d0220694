"""Chunks by id: from memory, from the disk cache, or from the store, and always checked.

Each connection is a thread that takes a request from the queue, and has the `runner` carry it out.
A read that finds its chunks in the disk cache needs no connection, and runs on its caller's thread.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from snapfs.cache.disk import DiskCache
from snapfs.cache.memory import MemoryCache
from snapfs.chunker.ids import Bytes
from snapfs.errors import SnapfsError
from snapfs.format import record
from snapfs.format.pack import Chunk
from snapfs.reader.handover import Handover
from snapfs.reader.link import Link
from snapfs.reader.queue import AHEAD, DEMAND, HOT, JOB_BYTES, REQUEST_BYTES, Queue, Request, Want
from snapfs.reader.runner import MIN_JOB, Runner
from snapfs.reader.stragglers import CHECK_INTERVAL, Stragglers
from snapfs.repository import Repository
from snapfs.telemetry import trace
from snapfs.workers.pool import CORES, IDLE_SECONDS, Workers

log = logging.getLogger(__name__)

# A connection to S3 moves about 50 MB/s once round trips are counted, and one core can decode what
# ten of them deliver. Demand reads have connections of their own, in addition to the bulk ones.
THREAD_CONNECTIONS = 12  # Without workers, more would only compete for the GIL.
BULK_CONNECTIONS = min(48, max(THREAD_CONNECTIONS, 3 * CORES))
DEMAND_CONNECTIONS = 16

# The memory cache holds what was read ahead, so that it isn't read from disk and hashed again.
MEMORY_BYTES = min(max(24 * CORES, 96), 384) << 20
# The arena has room for that, and for what the bulk connections and their readers are holding.
ARENA_BYTES = MEMORY_BYTES + BULK_CONNECTIONS * (12 << 20)
# Workers start once this many bytes have been asked for in bulk. Threads read a smaller amount in
# less time than workers take to start.
WORKERS_FROM = 64 << 20
_JOB_MODULES = ("snapfs.reader.handover", "snapfs.chunker.floats")

# The fill leaves room on the link for this many seconds after a demand read. That is longer than
# the gaps between faults while a workload serves a request.
DEMAND_SECONDS = 0.2

# If this many requests are still writing to the cache, the disk is stuck, and no more of them try.
MAX_WRITING = 64
# One chunk in this many of a long list is looked up. If none is cached, all count as missing.
PROBE_STEP = 16

# For this many seconds, `peek` repeats a chunk's failure instead of asking the store again. That
# covers the kernel's own retries of a failed read.
FAILURE_SECONDS = 1.0


class NotReady(Exception):
    """A read that must not wait needs an answer from the store first.

    `when_ready(callback)` calls back once, maybe from another thread, when that answer is there.
    If `failure` is set by then, the read has failed for good. Otherwise, repeat the read.
    After `timeout` seconds, repeat it without waiting any longer.
    """

    def __init__(
        self, subscribe: Callable[[Callable[[], None]], None], timeout: float = math.inf
    ) -> None:
        self.when_ready, self.timeout = subscribe, timeout
        self.failure: Exception | None = None


class Fetcher:
    def __init__(self, repository: Repository, disk: DiskCache) -> None:
        self._repository = repository
        self._disk = disk
        self.memory: MemoryCache[Bytes] = MemoryCache(MEMORY_BYTES)
        self.workers = Workers(repository, _JOB_MODULES, ARENA_BYTES)
        self.handover = Handover(self.workers, repository.is_local)
        self.link = Link(BULK_CONNECTIONS)
        self._queue = Queue(BULK_CONNECTIONS + DEMAND_CONNECTIONS, BULK_CONNECTIONS)
        self._runner = Runner(
            repository, disk, self.workers, self._deliver, self._fail, self._before_pause
        )
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._request_ended = threading.Condition(self._lock)
        self._taken: list[Request] = []  # Started, but not yet picked up by a thread.
        self._writing: set[Request] = set()  # These have given up their connections.
        self._threads = self._free = 0  # All threads, and those that are waiting for a request.
        self._watching = False
        self._stragglers = Stragglers(self._queue, self.link)
        self._failures: dict[Chunk, tuple[float, Exception]] = {}
        self._demanded_at = self._bulk_at = -IDLE_SECONDS
        self._bulk_bytes = 0  # What has been asked for in bulk since the last `trim`.
        self._closed = False

    def get(self, chunks: Sequence[Chunk], rank: int) -> list[Bytes]:
        """Return the chunks' plain bytes, waiting for those that have to be fetched."""
        found, wants = self._gather(chunks, rank)
        if wants:
            ready = threading.Event()
            self._subscribe(wants.values(), ready.set)
            ready.wait()
        for chunk in chunks:
            if chunk.id not in found:
                want = wants[chunk.id]
                if want.data is not None:
                    found[chunk.id] = want.data
                elif want.chunk == chunk:
                    raise want.error or AssertionError()
        if left := [chunk for chunk in chunks if chunk.id not in found]:
            # These joined a fetch of the same id from another pack, such as a working set's, and
            # that fetch failed. Now fetch them from their own packs.
            found.update(zip((chunk.id for chunk in left), self.get(left, rank), strict=True))
        if wants and rank != DEMAND and not self._disk.is_keeping:
            # Neighbouring reads need the first and the last chunk too. The memory cache gets
            # copies, since a view would keep its whole lease of the arena in use.
            for chunk in (chunks[0], chunks[-1]):
                if chunk.id not in self.memory:
                    self.memory.put(chunk.id, bytes(found[chunk.id]), chunk.size)
        return _in_order(chunks, found)

    def peek(self, chunks: Sequence[Chunk], rank: int) -> list[Bytes]:
        """Like `get`, but raise `NotReady` rather than wait."""
        for chunk in chunks if self._failures else ():
            failure = self._failures.get(chunk)
            if failure and time.monotonic() < failure[0]:
                raise failure[1].with_traceback(None)
        found, wants = self._gather(chunks, rank)
        if wants:
            raise NotReady(lambda callback: self._subscribe(wants.values(), callback))
        return _in_order(chunks, found)

    def prefetch(self, chunks: Iterable[Chunk], rank: int) -> None:
        """Start to fetch the chunks that no cache holds."""
        missing = [chunk for chunk in chunks if chunk.id not in self.memory]
        if rank != DEMAND:
            self.expect(sum(chunk.size for chunk in missing))
        if self._may_be_cached(missing):
            present = self._disk.present(c.id for c in missing if c.id not in self._queue.wants)
            missing = [chunk for chunk in missing if chunk.id not in present]
        if missing:
            with self._lock:
                self._queue.add((c for c in missing if c.id not in self.memory), rank)
                self._dispatch()

    def load(self, chunks: Sequence[Chunk]) -> None:
        """Bring chunks into the memory cache. This thread waits only if the disk cache has them."""
        missing = [chunk for chunk in chunks if chunk.id not in self.memory]
        if not self._may_be_cached(missing):
            self.prefetch(missing, AHEAD)
            return
        for chunk, data in zip(missing, self.get(missing, AHEAD), strict=True):
            self.memory.put(chunk.id, data, chunk.size)

    def expect(self, size: int) -> None:
        """Announce bulk reads of this many bytes, so that workers start if they are worth it."""
        with self._lock:
            self._bulk_bytes += size
            self._bulk_at = time.monotonic()
            self._start_watching()
        if self._bulk_bytes >= WORKERS_FROM:
            self.workers.start()

    def drop_fill(self) -> None:
        """Cancel what was prefetched at the fill's rank and hasn't started."""
        with self._lock:
            self._queue.drop_fill()

    def flush(self) -> None:
        """Wait until all that was asked for has arrived or failed, and is in the disk cache."""
        with self._lock:
            self._request_ended.wait_for(
                lambda: self._closed or not (self._queue.active or self._writing)
            )

    def trim(self) -> None:
        """Give back the memory that only speeds up reads."""
        self._bulk_bytes = 0
        self.memory.clear()
        self.workers.trim()

    def close(self) -> None:
        with self._lock:
            self._closed = self._runner.is_closed = True
            self._work.notify_all()
            self._request_ended.notify_all()
            waiting = list(self._queue.wants.values())
            # Let what has arrived reach the disk cache, but don't wait for the network.
            self._request_ended.wait_for(
                lambda: not self._writing and all(r.progress_at for r in self._queue.active), 1.0
            )
        self._fail(waiting, _closed())
        self.workers.close()
        self.memory.clear()

    def _gather(
        self, chunks: Sequence[Chunk], rank: int
    ) -> tuple[dict[bytes, Bytes], dict[bytes, Want]]:
        found = {c.id: data for c in chunks if (data := self.memory.get(c.id)) is not None}
        unwanted = [c for c in chunks if c.id not in found and c.id not in self._queue.wants]
        size = sum(chunk.size for chunk in unwanted) if rank != DEMAND else 0
        if size:
            self.expect(size)
        if size < MIN_JOB:
            for chunk, data in self._disk.chunks(unwanted) if unwanted else ():
                found[chunk.id] = data
                if rank < HOT:  # Bulk reads would only evict other chunks.
                    self.memory.put(chunk.id, data, chunk.size)
        elif self._may_be_cached(unwanted):
            found.update(self._read_cached(unwanted, rank))
        trace.count("cache_hits", len(found))
        if not (missing := [chunk for chunk in chunks if chunk.id not in found]):
            return found, {}
        trace.count("cache_misses", len(missing))
        with self._lock:
            if self._closed:
                raise _closed()
            for chunk in missing:  # One may have arrived since the caches were checked.
                if (arrived := self.memory.get(chunk.id)) is not None:
                    found[chunk.id] = arrived
            wants = self._queue.add((c for c in missing if c.id not in found), rank)
            for want in wants:
                want.is_read = True
            if rank == DEMAND:
                self._demanded_at = time.monotonic()
            self._dispatch()
        # A chunk that has arrived stays in the queue until it has been written to the disk cache.
        found.update((want.chunk.id, want.data) for want in wants if want.data is not None)
        return found, {want.chunk.id: want for want in wants if want.chunk.id not in found}

    def _may_be_cached(self, chunks: Sequence[Chunk]) -> bool:
        """Guess, since looking for each chunk would cost this process more than fetching it does.

        A wrong guess loses nothing: a request looks in the cache before it asks the store.
        """
        probes = chunks[PROBE_STEP // 2 :: PROBE_STEP]
        return bool(self._disk.present(chunk.id for chunk in probes) if probes else chunks)

    def _read_cached(self, chunks: Sequence[Chunk], rank: int) -> dict[bytes, Bytes]:
        """Read chunks from the disk cache on the calling thread, and queue those that it lacks."""
        with self._lock:
            if self._closed:
                raise _closed()
            request = self._queue.start_cached(chunks, rank)
        try:
            self._runner.run(request)
        finally:
            with self._lock:
                self._forget(want for want in request.wants if want.done)
                self._queue.requeue(request)
                self._dispatch()
        return {want.chunk.id: want.data for want in request.wants if want.data is not None}

    def _subscribe(self, wants: Iterable[Want], callback: Callable[[], None]) -> None:
        with self._lock:
            waiting = [want for want in wants if not want.done]
            # Each chunk pops a mark when it is done. Popping is atomic, so only the last one gets
            # the True, and the callback runs exactly once.
            marks = [True, *[False] * (len(waiting) - 1)]
            for want in waiting:
                want.callbacks.append(lambda: callback() if marks.pop() else None)
        if not waiting:
            callback()

    def _dispatch(self) -> None:
        """Hand out every request that may start. Called with the lock held."""
        is_demanded = time.monotonic() < self._demanded_at + DEMAND_SECONDS
        bulk = BULK_CONNECTIONS if self.workers.is_ready else THREAD_CONNECTIONS
        self._queue.bulk_connections = bulk
        self._queue.request_bytes = JOB_BYTES if self.workers.is_ready else REQUEST_BYTES
        self._queue.fill_connections = min(self.link.connections, bulk) if is_demanded else bulk
        while not self._closed and (request := self._queue.take()):
            self._taken.append(request)
            if self._free:
                self._free -= 1
                self._work.notify()
            else:
                self._threads += 1
                _start(self._serve, f"fetch-{self._threads}")
            self._start_watching()

    def _serve(self) -> None:
        while request := self._next_request():
            sample = self._runner.run(request)
            with self._lock:
                self._queue.active.discard(request)
                self._writing.discard(request)
                # Chunks stay in the queue until they are in the disk cache, to be fetched once.
                if not request.is_hedge:
                    self._forget(want for want in request.wants if want.done)
                self.link.note(sample)
                self._stragglers.note_finished()
                self._free += 1
                self._dispatch()
                self._request_ended.notify_all()
            del request  # It holds the chunks' bytes.

    def _next_request(self) -> Request | None:
        with self._lock:
            self._work.wait_for(lambda: self._taken or self._closed)
            if self._closed:
                self._queue.active.difference_update(self._taken)
                self._request_ended.notify_all()
                return None
            request = min(self._taken, key=lambda request: request.rank)
            self._taken.remove(request)
            return request

    def _before_pause(self, request: Request) -> bool:
        """Free the connection of a demand read that has only the cache left to write to.

        So no fault queues behind a write. Return whether the request may write.
        """
        if request.rank != DEMAND or not all(want.done for want in request.wants):
            return True
        with self._lock:
            self._queue.active.discard(request)
            self._writing.add(request)
            self._dispatch()
            return len(self._writing) <= MAX_WRITING

    def _deliver(self, request: Request, arrived: list[tuple[Want, Bytes]]) -> None:
        callbacks = []
        with self._lock:
            for want, data in arrived:
                if want.done:
                    continue
                want.data = data
                callbacks += want.callbacks
                is_awaited = request.is_cached or (request.rank != HOT and want.is_read)
                if request.rank == DEMAND or not is_awaited:
                    self.memory.put(want.chunk.id, data, len(data))
        for callback in callbacks:
            callback()

    def _fail(self, wants: Iterable[Want], error: Exception) -> None:
        now = time.monotonic()
        with self._lock:
            failed = [want for want in wants if not want.done]
            self._failures = {c: f for c, f in self._failures.items() if now < f[0]}
            for want in failed:
                want.error = error
                self._failures[want.chunk] = now + FAILURE_SECONDS, error
            self._forget(failed)
        if failed and not self._closed:
            log.debug("%d chunks could not be fetched: %s", len(failed), error)
        for want in failed:
            for callback in want.callbacks:
                callback()

    def _forget(self, wants: Iterable[Want]) -> None:
        for want in wants:
            # Break the reference cycle, which would keep the data until Python's next collection.
            want.request = None
            if self._queue.wants.get(want.chunk.id) is want:
                del self._queue.wants[want.chunk.id]

    def _start_watching(self) -> None:
        if not self._watching:
            self._watching = True
            _start(self._watch, "watch")

    def _watch(self) -> None:
        """Send a hedged request for each straggler, and free memory once bulk reads have ended."""
        while True:
            time.sleep(CHECK_INTERVAL)
            with self._lock:
                now = time.monotonic()
                is_busy = self._queue.active or now < self._bulk_at + IDLE_SECONDS
                if self._closed or not is_busy:
                    self._watching = False
                    break
                if not self._repository.is_local:
                    trace.count("second_requests", self._stragglers.hedge(now))
                self._dispatch()
        if self._bulk_bytes >= WORKERS_FROM and not self._closed:
            self.trim()


def _in_order(chunks: Sequence[Chunk], found: dict[bytes, Bytes]) -> list[Bytes]:
    ordered = [found[chunk.id] for chunk in chunks]
    if any(len(data) != chunk.size for chunk, data in zip(chunks, ordered, strict=True)):
        raise record.damaged("the snapshot's metadata", "it gives a chunk the wrong size")
    return ordered


def _start(target: Callable[[], None], name: str) -> None:
    threading.Thread(target=target, name=name, daemon=True).start()


def _closed() -> SnapfsError:
    return SnapfsError("the snapshot was closed while it was being read.")
