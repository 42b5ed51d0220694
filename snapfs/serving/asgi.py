"""ASGI's types, and the middleware that gives every served app a health route and a body limit."""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

HEALTH = "/healthz"
# Common names of an app's own routes for health probes, metrics and its description. They don't
# count as real requests, since they show nothing of the memory that a real request touches.
PROBES = {
    "health",
    "healthz",
    "healthcheck",
    "live",
    "livez",
    "ready",
    "readyz",
    "ping",
    "metrics",
    "openapi.json",
}


class Front:
    def __init__(self, app: App, on_served: Callable[[], None]) -> None:
        """`on_served` is called after each answer to a real request."""
        self.max_body = 0
        self._app, self._on_served = app, on_served

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if scope["path"] == HEALTH and scope["method"] in ("GET", "HEAD"):
            return await respond(send, 200, b'{"status": "ok"}')
        if int(dict(scope["headers"]).get(b"content-length", 0)) > self.max_body:
            return await self._refuse(send)
        received, status = 0, None

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received <= self.max_body:
                return message
            if status is None:
                await self._refuse(send)
            return {"type": "http.disconnect"}

        async def watched(message: Message) -> None:
            nonlocal status
            if received <= self.max_body:
                status = message.get("status", status)
                await send(message)

        await self._app(scope, limited, watched)
        is_probe = (
            scope["method"] != "POST" and scope["path"].strip("/").rpartition("/")[2] in PROBES
        )
        if status is not None and status < 400 and not is_probe:
            self._on_served()
        return None

    async def _refuse(self, send: Send) -> None:
        # The answer goes out at once. The server then drops the rest of the body as it arrives, so
        # that a client that is still sending gets to read the answer.
        message = f"the body is over the limit of {self.max_body} bytes, which --max-body sets."
        await fail(send, 413, message)


def header(scope: Message, name: bytes) -> bytes:
    """Return a request's header, with its lines joined if it has several."""
    return b",".join([value for key, value in scope["headers"] if key == name])


async def respond(
    send: Send,
    status: int,
    body: bytes,
    *headers: tuple[bytes, bytes],
    media_type: str = "application/json",
) -> None:
    usual = (b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*usual, *headers]})
    await send({"type": "http.response.body", "body": body})


async def fail(send: Send, status: int, error: str, *headers: tuple[bytes, bytes]) -> None:
    await respond(send, status, json.dumps({"error": error}).encode(), *headers)
