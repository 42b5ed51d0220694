"""One interface to the items of sync and async generators."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Protocol

from snapfs.serving.connection import ClientConnection

# An async generator that never awaits would keep the event loop from serving others, and from
# seeing its client leave. The loop gets a pass this often, which costs it about 1% of its time.
PASS_SECONDS = 0.002


class Items(Protocol):
    """`next` and `rest` raise what the generator raises, or ClientGoneError."""

    async def next(self, default: object) -> object:
        """Return the next item, or `default` after the last."""

    async def rest(self) -> list[object]:
        """Return all remaining items."""

    async def close(self) -> None:
        """Return once the generator's `finally` blocks have run."""


class AsyncItems:
    def __init__(self, iterator: AsyncIterator[object], connection: ClientConnection) -> None:
        self._iterator, self._connection = iterator, connection
        self._next_pass = time.monotonic() + PASS_SECONDS

    async def next(self, default: object) -> object:
        with self._connection.interrupting():
            await self._share_loop()
            return await anext(self._iterator, default)

    async def rest(self) -> list[object]:
        items = []
        with self._connection.interrupting():
            async for item in self._iterator:
                self._connection.check()
                items.append(item)
                await self._share_loop()
        return items

    async def close(self) -> None:
        if close := getattr(self._iterator, "aclose", None):
            await close()

    async def _share_loop(self) -> None:
        if time.monotonic() > self._next_pass:
            await asyncio.sleep(0)
            self._next_pass = time.monotonic() + PASS_SECONDS
