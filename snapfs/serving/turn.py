"""A sync call's use of the thread that built the object.

A call that returns an iterator keeps the thread until the iterator is closed, so streams never
interleave. A suspended generator may be in the middle of using a KV cache, a transaction or a
`torch.no_grad()` block, and another call would see that state or overwrite it.
"""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from snapfs.app import _hooks
from snapfs.serving.connection import ClientConnection, ClientGoneError


class Turn:
    """A context manager. Leaving its block frees the thread, whatever has happened in it."""

    def __init__(self, thread: _hooks.Thread, connection: ClientConnection) -> None:
        self.iterator: Iterator[object] | None = None
        self._thread, self._connection = thread, connection
        self._steps = _hooks.Jobs()
        self._is_over = False

    def __enter__(self) -> "Turn":
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        self._steps.finish()

    async def call(self, function: Callable[[], object]) -> Any:
        """Wait for the thread, and call `function` on it unless the client has gone by then."""
        return await _run(self._enqueue, partial(self._start, function))

    async def next(self, default: object) -> object:
        assert self.iterator is not None
        self._connection.check()
        return await _run(self._steps, partial(next, self.iterator, default))

    async def rest(self) -> list[object]:
        items: list[object] = await _run(self._steps, self._collect)
        return items

    async def close(self) -> None:
        self._is_over = True
        closing = _hooks.submit(self._steps, getattr(self.iterator, "close", lambda: None))
        # Awaiting `closing` itself would let a server that stops cancel it before it has run.
        await _run(self._steps, lambda: None)
        closing.result()

    def _enqueue(self, job: _hooks.Job) -> None:
        def hold() -> None:
            job()
            if self.iterator is not None:
                self._steps.work()

        self._thread(hold)

    def _start(self, function: Callable[[], object]) -> object:
        self._connection.probe()
        try:
            result = function()
        except StopIteration as error:  # An asyncio future can't hold it, so the call would hang.
            raise RuntimeError("the method raised StopIteration") from error
        if isinstance(result, Iterator):
            self.iterator = result
        return result

    def _collect(self) -> list[object]:
        assert self.iterator is not None
        items = []
        for item in self.iterator:
            self._connection.check()
            if self._is_over:
                raise ClientGoneError
            items.append(item)
        return items


def _run(thread: _hooks.Thread, function: Callable[[], object]) -> "asyncio.Future[Any]":
    return asyncio.wrap_future(_hooks.submit(thread, function))
