"""Serves an object's `@app.method`s as an ASGI app. `POST /name` calls one.

Sync methods run one at a time on the thread that built the object, so they need no locks, and state
that is bound to a thread (SQLite, CUDA graphs, torch's grad mode) stays valid. Async methods run
concurrently.
"""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from typing import Any

from snapfs.app import _hooks
from snapfs.serving import openapi
from snapfs.serving.arguments import Parameters
from snapfs.serving.asgi import Message, Receive, Send, fail, header, respond
from snapfs.serving.connection import ClientConnection, ClientGoneError
from snapfs.serving.items import AsyncItems, Items
from snapfs.serving.response import CallResponse
from snapfs.serving.turn import Turn
from snapfs.serving.values import WrongCallError


class Methods:
    """It must be served with ConnectionProtocol."""

    def __init__(
        self, kind: type, methods: Mapping[str, Callable[..., Any]], thread: _hooks.Thread
    ) -> None:
        self._methods, self._thread = methods, thread
        self._parameters = {name: Parameters(name, method) for name, method in methods.items()}
        self._async = {name for name, method in methods.items() if _is_async(method)}
        self._document = openapi.document(kind, methods)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return None
        name = scope["path"].strip("/")
        if name == "openapi.json" and scope["method"] in ("GET", "HEAD"):
            return await respond(send, 200, self._document)
        if name not in self._methods:
            known = ", ".join(f"POST /{name}" for name in self._methods)
            return await fail(send, 404, f"there is no method {name[:100]!r}. There is {known}.")
        if scope["method"] != "POST":
            return await fail(send, 405, f"/{name} takes POST only.", (b"allow", b"POST"))
        if (body := await _body(receive)) is None:
            return None
        try:
            content_type, query = header(scope, b"content-type"), scope["query_string"]
            arguments = self._parameters[name].parse(body, content_type, query)
        except WrongCallError as error:
            return await fail(send, 400, str(error))
        connection = ClientConnection.of(scope)
        response = CallResponse(scope, send, connection)
        try:
            await self._call(name, arguments, connection, response)
        except ClientGoneError:
            return await connection.drop()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # The server cancelled this request, so it is not a failure of the method.
            if _is_cancelled(error) and not connection.is_closing:
                if not response.is_streaming:
                    raise
                return await connection.drop()
            print(f"POST /{name} failed:\n{_hooks.explain(error)}", file=sys.stderr, flush=True)
            return await response.fail(f"{type(error).__name__}: {error}")
        return await response.finish()

    async def _call(
        self,
        name: str,
        arguments: dict[str, Any],
        connection: ClientConnection,
        response: CallResponse,
    ) -> None:
        call = partial(self._methods[name], **arguments)
        with Turn(self._thread, connection) as turn:
            if name in self._async:
                connection.probe()
                result = call()
            else:
                result = await turn.call(call)
            if inspect.isawaitable(result):
                result = await result
            items: Items
            if isinstance(result, AsyncIterator):
                items = AsyncItems(result, connection)
            elif isinstance(result, Iterator):
                if turn.iterator is None:  # An async method has returned it.
                    await turn.call(lambda: result)
                items = turn
            else:
                return response.set(result)
            try:
                return await response.read(items)
            finally:
                await items.close()


def _is_async(method: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)


def _is_cancelled(error: BaseException) -> bool:
    if cancelling := getattr(asyncio.current_task(), "cancelling", None):
        return bool(cancelling())
    # A container may have Python 3.10, which doesn't tell who has cancelled a task.
    return isinstance(error, asyncio.CancelledError)


async def _body(receive: Receive) -> bytes | None:
    parts = []
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)
    return None
