"""Tells a call whether its client is still there.

ASGI reports a disconnect only to a task that waits for it, and only once the event loop has seen
it. That costs a task for each request, and comes too late after a method that held the GIL or
blocked the loop. So each request gets its connection, and a call asks the kernel before it starts.
"""

import asyncio
import select
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from snapfs.serving.asgi import Message


class ClientGoneError(Exception):
    """Nobody is left to read the answer."""


class ClientConnection:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._descriptor: int = transport.get_extra_info("socket").fileno()
        self._lost = asyncio.Event()
        self._task: asyncio.Task[Any] | None = None

    @staticmethod
    def of(scope: Message) -> "ClientConnection":
        connection: ClientConnection = scope["state"]["connection"]
        return connection

    @property
    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def check(self) -> None:
        """Raise if the event loop has seen the client leave. Any thread may call this."""
        if self.is_closing:
            raise ClientGoneError

    def probe(self) -> None:
        """Raise if the kernel has seen the client leave. Any thread may call this."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLRDHUP)
        if poll.poll(0):
            raise ClientGoneError
        # This comes second, because the loop may have closed the descriptor and reused its number.
        self.check()

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Cancel what the block awaits if the client leaves, and then raise ClientGoneError."""
        self.check()
        self._task = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            self.check()
            raise
        finally:
            self._task = None

    async def close(self) -> None:
        """Send what is buffered, and close the connection."""
        self._transport.close()
        await self._lost.wait()

    async def drop(self) -> None:
        """Close the connection at once. uvicorn then expects no response to the request."""
        self.abort()
        await self._lost.wait()

    def abort(self) -> None:
        if not self._lost.is_set():
            self._transport.abort()

    def note_lost(self) -> None:
        self._lost.set()
        if self._task:
            self._task.cancel()


class ConnectionProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn's HTTP protocol, with the ClientConnection in the `state` of each request."""

    def __init__(self, **options: Any) -> None:
        self.__state: dict[str, ClientConnection] = {}
        super().__init__(**options | {"app_state": self.__state})

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.__state["connection"] = ClientConnection(transport)
        super().connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.__state["connection"].note_lost()
