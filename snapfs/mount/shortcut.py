"""A stand-in for trio inside pyfuse3, which skips the scheduler when a request hits the cache.

For each request, pyfuse3 takes a fair lock and waits in trio's epoll, which costs three times as
much as answering it. pyfuse3 lets another module stand in for trio (that is how it runs on
asyncio). This one lets a task go straight on to the next request while no other task has work.
"""

import itertools
import select
from collections.abc import Callable
from types import SimpleNamespace

import trio

# How long to wait for the next request without trio. It only delays the end of the loop.
LINGER_MS = 20
# A busy mount still lets trio run this often, to start spare tasks and to notice a stop request.
REQUESTS_PER_TURN = 256


class _UnfairLock:
    """A task that asks again before it has yielded gets the lock back at once."""

    def __init__(self) -> None:
        self._held = False
        self._waiting = trio.lowlevel.ParkingLot()

    async def __aenter__(self) -> None:
        while self._held:
            await self._waiting.park()
        self._held = True

    async def __aexit__(self, *_: object) -> None:
        self._held = False
        if self._waiting:
            self._waiting.unpark()


def trio_for_pyfuse3(fd: int, others_wait: Callable[[], bool]) -> SimpleNamespace:
    """`others_wait` says whether any request is waiting for the store, and so needs trio to run."""
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    turns = itertools.cycle(range(REQUESTS_PER_TURN))

    async def wait_readable(fd: int) -> None:
        if others_wait() or not next(turns) or not poll.poll(LINGER_MS):
            await trio.lowlevel.wait_readable(fd)

    lowlevel = SimpleNamespace(**vars(trio.lowlevel) | {"wait_readable": wait_readable})
    return SimpleNamespace(**vars(trio) | {"Lock": _UnfairLock, "lowlevel": lowlevel})
