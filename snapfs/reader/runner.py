"""Running a request that has started: in a worker process if that is worthwhile, or else here.

A worker writes the chunks into the arena, and this process only learns which have arrived. Whatever
a worker leaves undone, because it died or found damage, is then done here.
"""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress

from snapfs.cache.disk import DiskCache
from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError
from snapfs.reader import transfer
from snapfs.reader.link import Sample
from snapfs.reader.queue import DEMAND, Request, Want
from snapfs.reader.transfer import Arrivals, Task, Transfer
from snapfs.repository import Repository
from snapfs.restore.parallel import Turns
from snapfs.workers.job import NoWorker
from snapfs.workers.pool import CORES, Workers

# A smaller request costs this process less than handing it to a worker would.
MIN_JOB = 768 << 10
# How long a request waits for chunks that another process has claimed, in seconds. That process may
# be stopped, or its request may be stuck.
DEMAND_CLAIM_TIMEOUT, BULK_CLAIM_TIMEOUT = 3.0, 5.0


class Runner:
    def __init__(
        self,
        repository: Repository,
        disk: DiskCache,
        workers: Workers,
        deliver: Callable[[Request, list[tuple[Want, Bytes]]], None],
        fail: Callable[[list[Want], Exception], None],
        before_pause: Callable[[Request], bool],
    ) -> None:
        self._repository, self._disk, self._workers = repository, disk, workers
        self._deliver, self._fail, self._before_pause = deliver, fail, before_pause
        self.is_closed = False
        # One thread a core decodes. More would compete for the GIL and the CPU cache.
        self._cores = Turns(CORES)

    def run(self, request: Request) -> Sample:
        """Deliver a request's chunks. A hedged request leaves all failures to the original one."""
        sample = Sample()
        try:
            with suppress(NoWorker):
                sample = self._run_in_worker(request)
                if request.is_cached:
                    return sample
            return sample if self.is_closed else self._run_here(request) or sample
        except Exception as error:
            if not request.is_hedge:
                self._fail(request.wants, error)
            return sample
        finally:
            request.progress_at = None

    def _task(self, request: Request) -> Task:
        claim_timeout = DEMAND_CLAIM_TIMEOUT if request.rank == DEMAND else BULK_CLAIM_TIMEOUT
        return Task(
            [want.chunk for want in request.wants if not want.done],
            may_fetch=not request.is_cached,
            claim_timeout=0 if request.is_hedge else claim_timeout,
            retries=not request.is_hedge,
        )

    def _run_in_worker(self, request: Request) -> Sample:
        if request.rank == DEMAND or not self._workers.is_ready:
            raise NoWorker
        task, arena = self._task(request)._replace(retries=False), self._workers.arena
        size = sum(chunk.size for chunk in task.chunks)
        if size < MIN_JOB or (lease := arena.lease(size)) is None:
            raise NoWorker
        buffers = transfer.buffers(task.chunks, lease)
        wants = {want.chunk.id: want for want in request.wants}

        def on_report(arrivals: Arrivals) -> None:
            request.progress_at = time.monotonic() if arrivals.is_waiting else None
            self._deliver(request, [(wants[id], buffers[id]) for id in arrivals.ids])

        request.progress_at = time.monotonic() if task.may_fetch else None
        sample, failure = self._workers.offer(
            transfer.job, task, arena.offset(lease), on_report=on_report
        )
        if failure:
            self._disk.note_failure(failure)
        return sample

    def _run_here(self, request: Request) -> Sample | None:
        task = self._task(request)
        if not task.chunks:
            return None
        wants = {want.chunk: want for want in request.wants}

        def on_waiting(is_waiting: bool) -> None:
            request.progress_at = time.monotonic() if is_waiting else None

        moving = Transfer(self._repository, self._disk, task)
        moving.on_waiting, moving.before_pause = on_waiting, lambda: self._before_pause(request)
        moving.decoding = lambda: nullcontext() if request.rank == DEMAND else self._cores
        # Chunks that are read into one buffer don't have to be joined afterwards.
        lease = (
            self._workers.arena.lease(sum(c.size for c in task.chunks))
            if request.is_cached
            else None
        )
        with (
            self._cores if request.is_cached else nullcontext(),
            closing(moving.run(transfer.buffers(task.chunks, lease) if lease else None)) as results,
        ):
            for chunk, result in results:
                if not isinstance(result, CorruptError):
                    self._deliver(request, [(wants[chunk], result)])
                elif not request.is_hedge:
                    self._fail([wants[chunk]], result)
                if self.is_closed:
                    break
        return moving.sample
