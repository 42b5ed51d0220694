"""Sends a method's result to its client: as JSON, as bytes, or as a stream of items."""

import asyncio
import sys
from collections.abc import Awaitable

from snapfs.serving import media, values
from snapfs.serving.asgi import Message, Send, fail, header, respond
from snapfs.serving.connection import ClientConnection
from snapfs.serving.items import Items

# A client that takes nothing of its stream for this long is disconnected, since a sync generator
# keeps all other sync calls waiting. It is long enough for TCP to get over several lost packets.
STALL_SECONDS = 30.0
# A large item is sent in pieces of the size of asyncio's write buffer, so that a client has
# STALL_SECONDS for each piece and not for the whole item.
PIECE = 64 << 10
# The second header stops nginx from collecting the items before it passes them on.
STREAM_HEADERS = (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")

_END = object()


class CallResponse:
    """Takes a result through `set` or `read`. Then `finish` or `fail` ends the response."""

    def __init__(self, scope: Message, send: Send, connection: ClientConnection) -> None:
        self._scope, self._send, self._connection = scope, send, connection
        self._media_type, self._body = media.JSON, b""
        self.is_streaming = False

    def set(self, result: object) -> None:
        if isinstance(result, values.BYTES):
            self._media_type, self._body = media.RAW, bytes(result)
        else:
            self._body = values.to_json(result)

    async def read(self, items: Items) -> None:
        """Send each item as it comes if the client asks for a stream, or else collect them."""
        if not (media_type := media.stream_type(header(self._scope, b"accept"))):
            return self.set(await items.rest())
        item = await items.next(_END)
        if media_type == media.RAW and item is not _END and not isinstance(item, values.BYTES):
            return self.set([item, *await items.rest()])
        self._media_type = media_type
        while item is not _END:
            await self._write(media.item(media_type, item))
            item = await items.next(_END)
        return None

    async def finish(self) -> None:
        if self.is_streaming:
            await self._unless_stalled(self._send({"type": "http.response.body"}))
        else:
            await respond(self._send, 200, self._body, media_type=self._media_type)

    async def fail(self, cause: str) -> None:
        if not self.is_streaming:
            return await fail(self._send, 500, cause)
        await self._write(media.failure(self._media_type, cause))
        # The response stays incomplete, so that no client mistakes what it got for all items.
        return await self._unless_stalled(self._connection.close())

    async def _write(self, data: bytes) -> None:
        # The status waits for the first item, so that an error before it can still be a 500.
        if not self.is_streaming:
            self.is_streaming = True
            headers = [(b"content-type", self._media_type.encode()), *STREAM_HEADERS]
            start = {"type": "http.response.start", "status": 200, "headers": headers}
            await self._unless_stalled(self._send(start))
        for at in range(0, len(data), PIECE):
            if self._connection.is_closing:
                return
            piece = {"type": "http.response.body", "body": data[at : at + PIECE], "more_body": True}
            await self._unless_stalled(self._send(piece))

    async def _unless_stalled(self, sending: Awaitable[None]) -> None:
        timer = asyncio.get_running_loop().call_later(STALL_SECONDS, self._disconnect)
        try:
            await sending
        finally:
            timer.cancel()

    def _disconnect(self) -> None:
        cause = f"its client has read nothing for {STALL_SECONDS:g} seconds"
        print(f"POST {self._scope['path']} was ended: {cause}.", file=sys.stderr, flush=True)
        self._connection.abort()
