"""Running the jobs of one command: on its own threads if there is little work, else on workers."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import TypeVar

from snapfs.repository import Repository
from snapfs.workers.arena import UNIT
from snapfs.workers.job import LINES, Context, NoWorker
from snapfs.workers.pool import Workers

T = TypeVar("T")

# Threads do this much work in about the time that workers take to start.
WORTH_WORKERS = 128 << 20
# After a failure, jobs get this many seconds to end before their workers are killed. A worker that
# is killed as it writes to a directory leaves an unfinished file there, perhaps on a full disk.
LAST_SECONDS = 1.0


class Offload:
    """Safe to use from many threads."""

    def __init__(self, repository: Repository, modules: Sequence[str]) -> None:
        self.repository = repository
        self._workers = Workers(repository, modules, UNIT)  # These jobs don't use the arena.
        self.count = self._workers.count
        # A job waits for a free line, since its bytes would otherwise pass through this process.
        self._lines = threading.Semaphore(self.count * LINES)
        self._changed = threading.Condition()
        self._running = self._bytes = 0
        self._is_wanted = self._is_closed = False

    def expect(self, total: int) -> bool:
        """Say whether workers are used. They start once the command's `total` bytes are enough."""
        if self.count and total >= WORTH_WORKERS and not self._is_wanted:
            self._is_wanted = True
            self._workers.start()
        return self._is_wanted

    def run(self, size: int, job: Callable[..., T], *arguments: object) -> T:
        """Return the result of a job on `size` bytes. If a worker fails, the job runs here."""
        with self._changed:
            self._bytes += size
            self._running += 1
        try:
            if self.expect(self._bytes):
                self._workers.start(wait=True)
                with self._lines, suppress(NoWorker):
                    if not self._is_closed:
                        return self._workers.offer(job, *arguments)
            return self.run_here(job, *arguments)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def run_here(self, job: Callable[..., T], *arguments: object) -> T:
        if self._is_closed:
            raise CancelledError
        return job(Context(self.repository, memoryview(b""), (), lambda _: None, 0), *arguments)

    def close(self) -> None:
        """End the workers. No job starts or is repeated after this."""
        self._is_closed = True
        try:
            with self._changed:
                self._changed.wait_for(
                    lambda: not (self._is_wanted and self._running), LAST_SECONDS
                )
        finally:
            self._workers.close()
