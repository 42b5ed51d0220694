"""Having a worker process read a range and use it, so that no part of that passes through here.

This is only for bytes that need no network. Others go through the fetcher, which limits the number
of connections and hedges stragglers.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError
from snapfs.format.pack import Chunk
from snapfs.reader.transfer import Task, Transfer, disk_cache
from snapfs.workers.job import Context, NoWorker
from snapfs.workers.pool import Workers

# A top-level function that takes the bytes, a descriptor and one more argument. It must be safe to
# repeat, since its worker may die.
Sink = Callable[..., None]
# A chunk, or None for zeros, with the start and the end of the part of it that is wanted.
Slice = tuple[Chunk | None, int, int]


def hand_over(
    workers: Workers, slices: Sequence[Slice], sink: Sink, fd: int, argument: object
) -> bool:
    """Return whether a worker has passed the checked bytes to `sink`."""
    with suppress(NoWorker):
        return workers.offer(job, slices, sink, argument, fds=[fd])
    return False


def job(context: Context, slices: Sequence[Slice], sink: Sink, argument: object) -> bool:
    chunks = list(dict.fromkeys(chunk for chunk, _, _ in slices if chunk))
    task = Task(chunks, may_fetch=context.repository.is_local, keeps=False, retries=False)
    results = Transfer(context.repository, disk_cache(context), task).run(None)
    found = {chunk: data for chunk, data in results if not isinstance(data, CorruptError)}
    if len(found) < len(chunks):
        return False
    parts: list[Bytes] = [
        memoryview(found[chunk])[start:end] if chunk else bytes(end - start)
        for chunk, start, end in slices
    ]
    sink(b"".join(parts), context.fds[0], argument)
    return True
