"""Serves an object's `@app.method`s as an ASGI app.

`POST /name` calls a method with a JSON object of keyword arguments, and returns its result as JSON.

Sync methods run one at a time on the thread that built the object, so they need no locks, and state
that is bound to a thread (SQLite, CUDA graphs, torch's grad mode) stays valid. Async methods run
concurrently.
"""

import asyncio
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from snapfs.app import _hooks
from snapfs.serving import values
from snapfs.serving.asgi import Message, Receive, Send, fail, respond
from snapfs.serving.values import WrongCallError


class Methods:
    def __init__(self, methods: Mapping[str, Callable[..., Any]], thread: _hooks.Thread) -> None:
        self._methods, self._thread = methods, thread
        self._signatures = {name: values.signature(method) for name, method in methods.items()}

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return None
        name = scope["path"].strip("/")
        if name not in self._methods:
            known = ", ".join(f"POST /{name}" for name in self._methods)
            return await fail(send, 404, f"there is no method {name[:100]!r}. There is {known}.")
        if scope["method"] != "POST":
            return await fail(send, 405, f"/{name} takes POST only.", (b"allow", b"POST"))
        if (body := await _body(receive)) is None:
            return None
        try:
            arguments = _arguments(body, name, self._signatures[name])
        except WrongCallError as error:
            return await fail(send, 400, str(error))
        try:
            result = await self._call(self._methods[name], arguments)
            answer = json.dumps(result, allow_nan=False, default=values.plain).encode()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # The server cancelled this request, so it is not a failure of the method.
            if _is_cancelled(error):
                raise
            print(f"POST /{name} failed:\n{_hooks.explain(error)}", file=sys.stderr, flush=True)
            return await fail(send, 500, f"{type(error).__name__}: {error}")
        return await respond(send, 200, answer)

    async def _call(self, method: Callable[..., Any], arguments: dict[str, Any]) -> object:
        if inspect.iscoroutinefunction(method):
            return await method(**arguments)
        if inspect.isasyncgenfunction(method):
            return [item async for item in method(**arguments)]
        job = partial(_without_stop, method, arguments)
        result = await asyncio.wrap_future(_hooks.submit(self._thread, job))
        return await result if inspect.isawaitable(result) else result


def _is_cancelled(error: BaseException) -> bool:
    if cancelling := getattr(asyncio.current_task(), "cancelling", None):
        return bool(cancelling())
    # A container may have Python 3.10, which doesn't tell who has cancelled a task.
    return isinstance(error, asyncio.CancelledError)


def _without_stop(method: Callable[..., Any], arguments: dict[str, Any]) -> object:
    try:
        result = method(**arguments)
        return list(result) if inspect.isgenerator(result) else result
    except StopIteration as error:  # An asyncio future can't hold it, so the request would hang.
        raise RuntimeError("the method raised StopIteration") from error


async def _body(receive: Receive) -> bytes | None:
    parts = []
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)
    return None


def _arguments(body: bytes, name: str, signature: inspect.Signature) -> dict[str, Any]:
    try:
        arguments = json.loads(body) if body.strip() else {}
    except RecursionError:
        raise WrongCallError("the body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise WrongCallError(f"the body is not JSON: {error}.") from None
    usage = f"{name} takes {', '.join(signature.parameters) or 'no arguments'}."
    if not isinstance(arguments, dict):
        raise WrongCallError(f"the body must be a JSON object of keyword arguments. {usage}")
    try:
        # This check comes first, so that a misspelt name is reported as unexpected and the right
        # one isn't reported as missing.
        signature.bind_partial(**arguments)
        signature.bind(**arguments)
    except TypeError as error:
        raise WrongCallError(f"{str(error)[:200]}. {usage}") from None
    for key, value in arguments.items():
        parameter = signature.parameters.get(key)
        if parameter and parameter.kind != parameter.VAR_KEYWORD and value is not parameter.default:
            arguments[key] = values.fitted(key, value, parameter.annotation)
    return arguments
