"""Chunks by id: from memory, from the disk cache, or from the store, and always checked.

Each connection is a thread that takes a request from the queue, then receives, decodes and checks
its chunks one by one. Those steps release the GIL, so the threads use all cores.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from queue import SimpleQueue

from snapfs.cache.disk import DiskCache
from snapfs.cache.memory import MemoryCache
from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError, SnapfsError
from snapfs.format import record
from snapfs.format.pack import Chunk
from snapfs.reader.queue import (
    DEMAND,
    FILL,
    GPU,
    HOT,
    REQUEST_BYTES,
    Queue,
    Request,
    Want,
    neighbours,
)
from snapfs.reader.stragglers import CHECK_INTERVAL, Stragglers
from snapfs.repository import Repository
from snapfs.telemetry import trace

log = logging.getLogger(__name__)

# A connection to S3 moves about 50 MB/s once round trips are counted, and one core can decode what
# ten of them deliver. Demand reads have connections of their own, in addition to the bulk ones.
CORES = len(os.sched_getaffinity(0))
BULK_CONNECTIONS = min(48, max(12, 3 * CORES))
DEMAND_CONNECTIONS = 16

# The memory cache holds what was read ahead, so that it isn't read from disk and hashed again.
MEMORY_BYTES = 96 << 20

# Chunks go to the disk cache in batches, to take its lock less often. The count bounds open files.
CACHE_BATCH_BYTES = 2 << 20
CACHE_BATCH_CHUNKS = 24

# The background fill stops reading while a demand read is under way. It pauses for this many
# seconds at most, because servers drop connections that stand still.
FILL_PAUSE = 0.5

# For this many seconds, `peek` repeats a chunk's failure instead of asking the store again. That
# covers the kernel's own retries of a failed read.
FAILURE_MEMORY = 1.0


class NotReady(Exception):
    """A read that must not wait needs an answer from the store first.

    `when_ready(callback)` calls back once, maybe from another thread, when that answer is there.
    If `failure` is set by then, the read has failed for good. Otherwise, repeat the read.
    """

    def __init__(self, subscribe: Callable[[Callable[[], None]], None]) -> None:
        self.when_ready = subscribe
        self.failure: Exception | None = None


class Fetcher:
    def __init__(self, repository: Repository, disk: DiskCache) -> None:
        self._repository = repository
        self._disk = disk
        self.memory: MemoryCache[Bytes] = MemoryCache(MEMORY_BYTES)
        self._queue = Queue(BULK_CONNECTIONS + DEMAND_CONNECTIONS, BULK_CONNECTIONS)
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._request_ended = threading.Condition(self._lock)
        self._taken: list[Request] = []  # Started, but not yet picked up by a thread.
        self._free = 0  # Threads that are waiting for a request.
        self._watching = False
        self._stragglers = Stragglers(self._queue)
        self._failures: dict[Chunk, tuple[float, Exception]] = {}
        self._closed = False
        self._cores: SimpleQueue[None] = SimpleQueue()  # A semaphore, with one item for each core.
        for _ in range(CORES):
            self._cores.put(None)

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

    def get_directly(self, chunks: Sequence[Chunk], rank: int) -> list[Bytes]:
        """Like `get`, but read the store on the calling thread, and don't fill the disk cache.

        This is for the memory of a GPU restore from a local store, where every core is busy and the
        driver is waiting. With no round trips to hide, the queue would only add a change of threads
        for each request, and a copy on the same disk that the chunk came from.
        """
        found: dict[Chunk, Bytes] = {}
        for chunk in chunks:
            data = self.memory.get(chunk.id) or self._disk.chunk(chunk.id, chunk.size)
            if data and len(data) == chunk.size:
                found[chunk] = data
        with suppress(SnapfsError):
            for group in neighbours(set(chunks) - found.keys(), REQUEST_BYTES[GPU]):
                for chunk, result in self._repository.packs.read(group, retry=False):
                    if isinstance(result, CorruptError):
                        raise result
                    found[chunk] = result
            if rank != GPU and chunks:  # The reads before and after this one share these two.
                for chunk in (chunks[0], chunks[-1]):
                    self.memory.put(chunk.id, found[chunk], chunk.size)
            return [found[chunk] for chunk in chunks]
        return self.get(chunks, rank)  # After any failure, `get` retries or reports the cause.

    def prefetch(self, chunks: Iterable[Chunk], rank: int) -> None:
        """Start to fetch the chunks that no cache holds."""
        missing = [c for c in chunks if c.id not in self.memory and not self._disk.has(c.id)]
        if missing:
            with self._lock:
                self._queue.add((c for c in missing if c.id not in self.memory), rank)
                self._dispatch()

    def trim(self) -> None:
        """Empty the memory cache, which only speeds up reads."""
        self.memory.clear()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.notify_all()
            self._request_ended.notify_all()
            waiting = list(self._queue.wants.values())
            # Let what has arrived reach the disk cache, but don't wait for the network.
            self._request_ended.wait_for(
                lambda: all(r.progress_at for r in self._queue.active), 1.0
            )
        self._fail(waiting, _closed())

    def _gather(
        self, chunks: Sequence[Chunk], rank: int
    ) -> tuple[dict[bytes, Bytes], dict[bytes, Want]]:
        found: dict[bytes, Bytes] = {}
        missing = []
        for chunk in chunks:
            data = self.memory.get(chunk.id)
            if data is None and chunk.id not in self._queue.wants:
                data = self._disk.chunk(chunk.id, chunk.size)
                if data is not None and rank < HOT:  # Bulk reads would only push others out.
                    self.memory.put(chunk.id, data, chunk.size)
            if data is None:
                missing.append(chunk)
            else:
                found[chunk.id] = data
        trace.count("cache_hits", len(found))
        if not missing:
            return found, {}
        trace.count("cache_misses", len(missing))
        with self._lock:
            if self._closed:
                raise _closed()
            for chunk in missing:  # One may have arrived since the caches were checked.
                if (data := self.memory.get(chunk.id)) is not None:
                    found[chunk.id] = data
            wants = self._queue.add((c for c in missing if c.id not in found), rank)
            self._dispatch()
        return found, {want.chunk.id: want for want in wants}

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
        while not self._closed and (request := self._queue.take()):
            self._taken.append(request)
            if self._free:
                self._free -= 1
                self._work.notify()
            else:
                _start(self._serve, f"fetch-{len(self._queue.active)}")
        if self._queue.active and not self._watching and not self._repository.is_local:
            self._watching = True
            _start(self._watch, "stragglers")

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._work.wait_for(lambda: self._taken or self._closed)
                if self._closed:
                    self._queue.active.difference_update(self._taken)
                    self._request_ended.notify_all()
                    return
                request = min(self._taken, key=lambda request: request.rank)
                self._taken.remove(request)
            try:
                self._run(request)
            except Exception as error:
                if not request.is_hedge:
                    self._fail(request.wants, error)
            with self._lock:
                self._queue.active.remove(request)
                self._stragglers.note_finished()
                self._free += 1
                self._dispatch()
                self._request_ended.notify_all()

    def _run(self, request: Request) -> None:
        """Deliver a request's chunks. A hedged request leaves all failures to the original one."""
        wants = {want.chunk: want for want in request.wants}
        arrived: list[Want] = []
        began = request.progress_at = time.monotonic()
        is_first = True

        @contextmanager
        def receiving() -> Iterator[None]:
            nonlocal is_first
            self._let_demand_pass(request)
            request.progress_at = time.monotonic()
            yield
            request.progress_at = None
            if is_first:
                is_first = False
                self._stragglers.note_first_byte(time.monotonic() - began)

        results = self._repository.packs.read(
            list(wants),
            retry=not request.is_hedge,
            receiving=receiving,
            decoding=lambda: nullcontext() if request.rank == DEMAND else self._holding_a_core(),
        )
        try:
            with closing(results):
                for chunk, result in results:
                    if not isinstance(result, CorruptError):
                        self._deliver(wants[chunk], result, request.rank)
                        arrived.append(wants[chunk])
                    elif not request.is_hedge:
                        self._fail([wants[chunk]], result)
                    if len(arrived) == CACHE_BATCH_CHUNKS or (
                        arrived and chunk.end - arrived[0].chunk.offset >= CACHE_BATCH_BYTES
                    ):
                        self._keep(arrived)
                    if self._closed and chunk != request.wants[-1].chunk:
                        break
        finally:
            request.progress_at = None
            self._keep(arrived)

    def _let_demand_pass(self, request: Request) -> None:
        """Pause a request of the background fill while a demand read is under way."""
        if request.rank == FILL:
            with self._lock:
                self._request_ended.wait_for(
                    lambda: request.rank < FILL or not self._queue.demanded(), FILL_PAUSE
                )

    @contextmanager
    def _holding_a_core(self) -> Iterator[None]:
        """Limit decoding to one thread a core. More would compete for the GIL and the CPU cache."""
        self._cores.get()
        try:
            yield
        finally:
            self._cores.put(None)

    def _deliver(self, want: Want, data: Bytes, rank: int) -> None:
        with self._lock:
            if want.done:
                return
            want.data = data
            if rank <= HOT or not want.callbacks:
                self.memory.put(want.chunk.id, data, len(data))
        for callback in want.callbacks:
            callback()

    def _keep(self, arrived: list[Want]) -> None:
        """Move chunks to the disk cache. They stay in the queue until then, to be fetched once."""
        self._disk.write([(w.chunk.id, w.data) for w in arrived if w.data is not None])
        with self._lock:
            self._forget(arrived)
        arrived.clear()

    def _fail(self, wants: Iterable[Want], error: Exception) -> None:
        now = time.monotonic()
        with self._lock:
            failed = [want for want in wants if not want.done]
            self._failures = {c: f for c, f in self._failures.items() if now < f[0]}
            for want in failed:
                want.error = error
                self._failures[want.chunk] = now + FAILURE_MEMORY, error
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

    def _watch(self) -> None:
        """Send a hedged request for each straggler, for as long as any request is under way."""
        while True:
            time.sleep(CHECK_INTERVAL)
            with self._lock:
                if self._closed or not self._queue.active:
                    self._watching = False
                    return
                trace.count("second_requests", self._stragglers.hedge(time.monotonic()))
                self._dispatch()


def _in_order(chunks: Sequence[Chunk], found: dict[bytes, Bytes]) -> list[Bytes]:
    ordered = [found[chunk.id] for chunk in chunks]
    if any(len(data) != chunk.size for chunk, data in zip(chunks, ordered, strict=True)):
        raise record.damaged("the snapshot's metadata", "it gives a chunk the wrong size")
    return ordered


def _start(target: Callable[[], None], name: str) -> None:
    threading.Thread(target=target, name=name, daemon=True).start()


def _closed() -> SnapfsError:
    return SnapfsError("the snapshot was closed while it was being read.")
