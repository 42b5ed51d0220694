"""Writing one large file from many cores.

A filesystem runs the `write` calls to one file in turn, which holds it to what one core can copy.
Page faults on a mapping of the file run in parallel, so worker processes write through mappings.
"""

import mmap
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from snapfs.chunker.ids import Bytes
from snapfs.restore.linux import syscalls
from snapfs.workers.job import Context, NoWorker
from snapfs.workers.pool import Workers

# Mappings cost more CPU time than calls do, so they pay only for large files and with many cores.
MIN_FILE, MIN_PART, MIN_WORKERS = 64 << 20, 1 << 20, 4
MAX_PENDING = 12

_MADV_POPULATE_WRITE = 23


class Writes:
    """The writes to one file at a time."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._pool = ThreadPoolExecutor(MAX_PENDING, "write")
        self._pending: deque[Future[None]] = deque()

    def write(self, fd: int, file_size: int, offset: int, data: Bytes) -> None:
        """Write now or soon. `fd` must be open for reading too, until `finish` or `abandon`."""
        workers = self._workers
        is_large = file_size >= MIN_FILE and len(data) >= MIN_PART
        if not (is_large and workers.count >= MIN_WORKERS and workers.is_ready):
            syscalls.pwrite_all(fd, data, offset)
            return
        if not self._pending:
            os.ftruncate(fd, file_size)
        self._pending.append(self._pool.submit(self._offer, fd, offset, data))
        if len(self._pending) > MAX_PENDING:
            self._pending.popleft().result()

    def finish(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def abandon(self) -> None:
        """Return once no write is under way. If any was, that is after a failure of the command."""
        if self._pending:
            self._workers.close()  # A worker that is stopped would never finish.
            wait(self._pending)
            self._pending.clear()

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _offer(self, fd: int, offset: int, data: Bytes) -> None:
        try:
            if (source := self._workers.arena.offset(data)) is None:
                raise NoWorker
            self._workers.offer(job, offset, source, len(data), fds=[fd])
        except NoWorker:  # This includes a full disk, which the plain call then reports.
            syscalls.pwrite_all(fd, data, offset)


def job(context: Context, offset: int, source: int, size: int) -> None:
    skip = offset % mmap.ALLOCATIONGRANULARITY
    with mmap.mmap(context.fds[0], skip + size, offset=offset - skip) as mapping:
        # This takes all faults in one call, and fails where a plain fault would raise SIGBUS.
        mapping.madvise(_MADV_POPULATE_WRITE)
        mapping[skip:] = context.memory[source : source + size]
