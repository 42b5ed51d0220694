"""Running jobs in parallel, with their results in order and a limit on how many are in flight."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Generic, TypeVar

A = TypeVar("A")
B = TypeVar("B")


class Stage(Generic[A, B]):
    def __init__(self, pool: Executor, work: Callable[[A], B], depth: int) -> None:
        self._pool, self._work, self._depth = pool, work, depth
        self._futures: deque[Future[B]] = deque()

    def push(self, job: A) -> Iterator[B]:
        """Start a job, and yield the results that are ready. Waits while the stage is full."""
        self._futures.append(self._pool.submit(self._work, job))
        while self._futures and (len(self._futures) > self._depth or self._futures[0].done()):
            yield self._futures.popleft().result()

    def drain(self) -> Iterator[B]:
        while self._futures:
            yield self._futures.popleft().result()


def in_order(pool: Executor, work: Callable[[A], B], jobs: Iterable[A], depth: int) -> Iterator[B]:
    """Like `Executor.map`, but with at most `depth` jobs ahead of the consumer."""
    stage = Stage(pool, work, depth)
    for job in jobs:
        yield from stage.push(job)
    yield from stage.drain()
