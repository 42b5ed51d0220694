"""The deciding process's end of its workers.

Workers only ever save time. Until they have started, while all are busy, and whenever one dies or
its job fails, the caller does the work on its own thread. So an error always comes from the
deciding process, which alone can renew credentials, and a machine that can't start workers still
works.

One thread, `_manage`, starts the workers, replaces those that die or stall, and ends them all once
they have been idle for a while.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypeVar

from snapfs.errors import SnapfsError, UnavailableError
from snapfs.repository import Repository
from snapfs.restore.errors import RestoreError, StalledError
from snapfs.restore.linux import cores, deadlines
from snapfs.telemetry import trace
from snapfs.workers.arena import Arena
from snapfs.workers.job import LINES, NoWorker, Order, Setup

if TYPE_CHECKING:
    from snapfs.workers.handles import ForkServer, Worker

log = logging.getLogger(__name__)
T = TypeVar("T")

CORES = cores.usable()
# A large machine keeps a few cores for the deciding process and the workload. Sixteen workers
# decode faster than that process can plan for them. Threads keep two cores busy in spite of the
# GIL, so there workers would only add their own costs.
DEFAULT_COUNT = min(CORES - CORES // 8, 16) if CORES > 2 else 0
# Idle workers end after this many seconds, so that a quiet mount or replica holds no memory.
IDLE_SECONDS = 10.0
# After this many deaths no worker is replaced, since the cause is probably a lack of memory.
MAX_DEATHS = 16


class Workers:
    """Safe to use from many threads. Nothing is started or allocated until it is needed."""

    def __init__(self, repository: Repository, modules: Sequence[str], arena_bytes: int) -> None:
        """`modules` are those of the jobs, with any that they import late."""
        self._repository, self._modules, self._arena_bytes = repository, modules, arena_bytes
        chosen = repository.settings.workers
        self.count = DEFAULT_COUNT if chosen is None else chosen
        self._arena: Arena | None = None
        self._lock = threading.Lock()
        self._workers: list[Worker] = []
        self._manager: threading.Thread | None = None
        self._settled = threading.Event()  # The start has succeeded or failed.
        self._closed = threading.Event()
        self._used_at = 0.0
        self._deaths = 0

    @property
    def is_ready(self) -> bool:
        return bool(self._workers)

    @property
    def arena(self) -> Arena:
        with self._lock:
            self._arena = self._arena or Arena(self._arena_bytes)
            return self._arena

    def start(self, *, wait: bool = False) -> None:
        """Start the workers unless they run. That takes about 0.2 s, so do it only for much work.

        A further call costs almost nothing, and brings back workers that have ended while idle.
        """
        with self._lock:
            self._used_at = time.monotonic()
            if not (self.count and self._deaths < MAX_DEATHS) or self._closed.is_set():
                return
            if self._manager is None:
                self._settled.clear()
                self._manager = threading.Thread(target=self._manage, name="workers", daemon=True)
                self._manager.start()
        if wait:
            self._settled.wait()

    def await_start(self, seconds: float) -> None:
        """If the workers are starting, wait at most this long for them."""
        if self._manager:
            self._settled.wait(max(seconds, 0))

    def offer(
        self,
        job: Callable[..., T],
        *arguments: object,
        fds: Sequence[int] = (),
        on_report: Callable[[Any], None] = lambda _: None,
    ) -> T:
        """Return `job(context, *arguments)` from a worker, or raise `NoWorker`."""
        if not self._workers:
            raise NoWorker
        try:
            order = Order(job, arguments, self._repository.grant(), bool(trace.listeners))
        except SnapfsError as error:
            raise NoWorker from error
        with self._lock:
            worker = max(self._workers, key=lambda worker: len(worker.idle), default=None)
            if worker is None or not worker.idle:
                raise NoWorker
            line = worker.idle.pop()
        try:
            reply = line.ask(order, fds, on_report)
        except BaseException:
            self._lose(worker)
            line.close_when_ended()
            raise
        with self._lock:
            self._used_at = time.monotonic()
            if worker in self._workers:
                worker.idle.append(line)
            else:
                line.socket.close()
        if reply.kind == "unavailable":  # The retry deadline has passed, so don't wait again.
            raise UnavailableError(reply.value)
        if reply.kind == "failed":
            log.debug("a job failed in a worker process, and is repeated: %s", reply.value)
            raise NoWorker
        trace.count("worker_jobs")
        result: T = reply.value
        return result

    def trim(self) -> None:
        """End the workers as soon as they are idle, and free the arena's unused pages."""
        self._used_at = -IDLE_SECONDS
        if self._arena:
            self._arena.trim()

    def close(self) -> None:
        """End the workers. Jobs that they were doing are left to their callers."""
        with self._lock:
            self._closed.set()
            manager = self._manager
        if manager:
            manager.join()
        self._arena = None  # Its memory is freed with its last lease.

    def _lose(self, worker: "Worker") -> None:
        with self._lock:
            if worker in self._workers:
                self._workers.remove(worker)
                self._deaths += 1
                trace.count("retries")
                log.info("a worker process has ended, and its jobs are repeated")
        worker.kill()

    def _manage(self) -> None:
        import pickle  # These are slow to load, and a small job doesn't need them.

        from snapfs.workers.handles import ForkServer

        try:
            setup = Setup(self._repository.settings, self._modules)
            with closing(ForkServer(setup, self.arena.fd)) as server:
                try:
                    self._keep_running(server)
                finally:
                    with self._lock:
                        workers, self._workers = self._workers, []
                    for worker in workers:
                        worker.kill()
        except (OSError, EOFError, pickle.PickleError, SnapfsError, RestoreError) as error:
            self._deaths += MAX_DEATHS // 4
            log.info("threads go on without worker processes: %r", error)
        finally:
            with self._lock:
                self._manager = None
                self._settled.set()

    def _keep_running(self, server: "ForkServer") -> None:
        while True:
            missing = {*range(1, self.count + 1)} - {w.number for w in self._workers[:]}
            if missing and self._deaths < MAX_DEATHS:
                with trace.span("phase", "start workers"):
                    started = server.fork(sorted(missing), self._closed)
                with self._lock:
                    self._workers += started
            self._settled.set()
            if self._closed.wait(deadlines.INTERVAL) or self._retire_if_idle():
                return
            for worker in self._workers[:]:
                try:
                    if worker.is_alive():
                        continue
                except StalledError:
                    log.warning(
                        "a worker process had stalled, so it was killed. Its jobs are repeated."
                    )
                self._lose(worker)

    def _retire_if_idle(self) -> bool:
        """Say whether it is time to end the workers. If it is, no job can reach them any more."""
        with self._lock:
            is_busy = any(len(worker.idle) < LINES for worker in self._workers)
            if is_busy or time.monotonic() < self._used_at + IDLE_SECONDS:
                return False
            for worker in self._workers:
                worker.close_idle()
        self.arena.trim()
        return True
