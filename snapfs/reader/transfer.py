"""Carrying out one request, on a thread of the deciding process or as a job in a worker process.

A transfer takes what it can from the disk cache. It claims the rest, fetches that from the store,
and writes it to the cache once all of it has been handed over. If another process has claimed a
chunk, the transfer waits for it to appear in the cache.
"""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from snapfs.cache.claims import Claims
from snapfs.cache.disk import DiskCache, Item
from snapfs.errors import CorruptError
from snapfs.format.pack import Chunk
from snapfs.reader.link import Sample
from snapfs.reader.queue import neighbours
from snapfs.repository import Repository
from snapfs.repository.packs import ChunkResult, StepContext

if TYPE_CHECKING:
    from snapfs.workers.job import Context

# A job tells of its arrivals at most this often, since each report wakes the deciding process.
REPORT_INTERVAL = 0.05
# The pause between looks at another process's claim is a quarter of the wait so far, within these.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.002, 0.05


class Task(NamedTuple):
    chunks: Sequence[Chunk]
    may_fetch: bool = True  # If not, chunks that aren't in the cache are left out.
    keeps: bool = True  # Whether fetched chunks go to the cache.
    claim_timeout: float = 0  # Seconds to wait for others' claims. With 0, they are ignored.
    retries: bool = True  # Whether a chunk that fails its check is fetched again.
    deadline: float | None = None  # Replaces the retry deadline, if it is shorter.


class Transfer:
    """The callbacks are for the caller to replace."""

    def __init__(self, repository: Repository, disk: DiskCache, task: Task) -> None:
        self._repository, self._disk, self._task = repository, disk, task
        self._left = dict.fromkeys(task.chunks)
        self.sample = Sample()
        # This is called with True before each wait for the store's bytes, and with False after it.
        self.on_waiting: Callable[[bool], None] = lambda _: None
        # This is called before a wait for a claim, and before a cache write, which it may forbid.
        self.before_pause: Callable[[], bool] = lambda: True
        self.decoding: StepContext = nullcontext

    def run(self, into: Mapping[bytes, memoryview] | None) -> Generator[ChunkResult, None, None]:
        """Yield each chunk with its checked bytes, which are in its buffer of `into` if given."""
        began = time.monotonic()
        yield from self._cached(list(self._left), into)
        while self._left and self._task.may_fetch:
            may_wait = self._task.keeps and time.monotonic() < began + self._task.claim_timeout
            claims = self._disk.claims() if may_wait else None
            with claims or nullcontext():
                mine = list(self._left)
                if claims:
                    mine = [chunk for group in neighbours(mine) for chunk in claims.take(group)]
                    yield from self._cached(mine, into)  # Their last holder may have just finished.
                yield from self._fetched(
                    [chunk for chunk in mine if chunk in self._left], into, claims
                )
                if claims and self._left:
                    claims.release()
                    self.before_pause()
                    while claims.is_taken(next(iter(self._left))):
                        if (waited := time.monotonic() - began) > self._task.claim_timeout:
                            self._disk.note_stuck_claim()
                            break
                        time.sleep(min(max(waited / 4, SHORTEST_PAUSE), LONGEST_PAUSE))
            yield from self._cached(list(self._left), into)

    def _cached(
        self, chunks: list[Chunk], into: Mapping[bytes, memoryview] | None
    ) -> Iterator[ChunkResult]:
        for chunk, data in self._disk.chunks(chunks, into) if chunks else ():
            del self._left[chunk]
            yield chunk, data

    def _fetched(
        self, chunks: list[Chunk], into: Mapping[bytes, memoryview] | None, claims: Claims | None
    ) -> Iterator[ChunkResult]:
        arrived: list[Item] = []
        try:
            for group in neighbours(chunks):
                for chunk, result in self._request(group):
                    del self._left[chunk]
                    if not isinstance(result, CorruptError):
                        if into is not None:
                            into[chunk.id][:] = result
                            result = into[chunk.id]
                        arrived.append((chunk.id, result))
                    yield chunk, result
        finally:
            if arrived and self._task.keeps and self.before_pause():
                # If the write is held up, others had better fetch the chunks than wait for it.
                self._disk.write(arrived, on_delay=claims.release if claims else lambda: None)

    def _request(self, group: list[Chunk]) -> Iterator[ChunkResult]:
        times = [time.monotonic()]

        @contextmanager
        def receiving() -> Iterator[None]:
            self.on_waiting(True)
            yield
            times.append(time.monotonic())
            self.on_waiting(False)

        try:
            self.on_waiting(True)
            yield from self._repository.packs.read(
                group,
                retry=self._task.retries,
                deadline=self._task.deadline,
                receiving=receiving,
                decoding=self.decoding,
            )
        finally:
            self.on_waiting(False)
        self.sample = Sample(
            times[1] - times[0], group[-1].end - group[0].end, times[-1] - times[1]
        )


def buffers(chunks: Sequence[Chunk], memory: memoryview) -> dict[bytes, memoryview]:
    """Lay chunks out one after the other, and return the buffer for each id."""
    ends = accumulate(chunk.size for chunk in chunks)
    return {c.id: memory[end - c.size : end] for c, end in zip(chunks, ends, strict=True)}


class Arrivals(NamedTuple):
    """A job's report."""

    ids: list[bytes]  # These chunks are in their buffers, and have been checked.
    is_waiting: bool  # Whether it is now waiting for the store, as it is at first if it may fetch.


def job(context: "Context", task: Task, offset: int) -> tuple[Sample, str | None]:
    """Bring chunks into the arena at `offset`. Damaged ones are left for the deciding process.

    Return how the store's answer went, and why the cache can't be written, if it can't.
    """
    disk = disk_cache(context)
    transfer = Transfer(context.repository, disk, task)
    ids: list[bytes] = []
    reported_at, said_waiting = time.monotonic(), task.may_fetch

    def report(is_waiting: bool = False) -> bool:
        nonlocal reported_at, said_waiting
        if ids or is_waiting != said_waiting:
            context.report(Arrivals(ids, is_waiting))
            ids.clear()
        reported_at, said_waiting = time.monotonic(), is_waiting
        return True

    def on_waiting(is_waiting: bool) -> None:
        if is_waiting and (not said_waiting or time.monotonic() > reported_at + REPORT_INTERVAL):
            report(is_waiting=True)

    transfer.on_waiting, transfer.before_pause = on_waiting, report
    try:
        for chunk, result in transfer.run(buffers(task.chunks, context.memory[offset:])):
            if not isinstance(result, CorruptError):
                ids.append(chunk.id)
    finally:
        report()
    return transfer.sample, disk.failure


def disk_cache(context: "Context") -> DiskCache:
    """Return the cache as this worker uses it, which lasts from one job to the next."""
    settings = context.repository.settings
    return _disk_cache(settings.cache, settings.cache_size, context.number)


_disk_cache = cache(DiskCache)
