"""Having a worker process read a range into its final place, so that no chunk passes through here.

GPU memory must arrive faster than the fetcher can keep track of single chunks. So these reads
bypass its queue, and their callers limit how many run at once.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from snapfs.errors import CorruptError, UnavailableError
from snapfs.format.pack import Chunk
from snapfs.reader.runner import BULK_CLAIM_TIMEOUT
from snapfs.reader.transfer import Task, Transfer, disk_cache
from snapfs.restore.source import Sink
from snapfs.workers.job import Context, NoWorker
from snapfs.workers.pool import Workers

# Reads wait this many seconds for workers that are starting. Reading on threads meanwhile would
# move little, and would hold the GIL that the rest of a restore needs.
START_SECONDS = 1.5
# A request that is silent for this many seconds is sent again, and then left to the fetcher.
SILENCE = 0.5
# A store that delivers this many bytes a second is as quick as a cache's disk. Its bytes aren't
# written to the cache, since that would slow this restore down and not speed up the next.
FAST_STORE = 1e9

# A chunk, or None for zeros, with the start and the end of the part of it that is wanted.
Slice = tuple[Chunk | None, int, int]


class Handover:
    def __init__(self, workers: Workers, is_local: bool) -> None:
        self._workers, self._is_local = workers, is_local
        self._first_call = self._first_job = 0.0
        self._bytes = 0

    def run(self, slices: Sequence[Slice], sink: Sink, fd: int, argument: object) -> bool:
        """Return whether a worker has put the checked bytes into the sink."""
        self._first_call = self._first_call or time.monotonic()
        self._workers.await_start(self._first_call + START_SECONDS - time.monotonic())
        self._first_job = self._first_job or time.monotonic()
        is_fast = self._is_local or self._bytes > FAST_STORE * (time.monotonic() - self._first_job)
        with suppress(NoWorker, UnavailableError):
            self._workers.offer(job, slices, not is_fast, sink, argument, fds=[fd])
            self._bytes += sum(end - start for chunk, start, end in slices if chunk)
            return True
        return False


def job(
    context: Context, slices: Sequence[Slice], keeps: bool, sink: Sink, argument: object
) -> None:
    places: defaultdict[Chunk | None, list[tuple[int, int, int]]] = defaultdict(list)
    size = 0
    for chunk, start, end in slices:
        places[chunk].append((size, start, end))
        size += end - start
    with sink(size, context.fds[0], argument) as buffer:
        for at, start, end in places.pop(None, ()):
            buffer[at : at + end - start] = bytes(end - start)
        chunks = list(filter(None, places))
        task = Task(
            chunks, keeps=keeps, claim_timeout=BULK_CLAIM_TIMEOUT, retries=False, deadline=SILENCE
        )
        for chunk, data in Transfer(context.repository, disk_cache(context), task).run(None):
            if isinstance(data, CorruptError):
                raise data
            for at, start, end in places[chunk]:
                buffer[at : at + end - start] = memoryview(data)[start:end]
