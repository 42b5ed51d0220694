"""Requests to a running supervisor: a line of JSON each way, on a socket in its private folder."""

import json
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, sockets
from snapfs.restore.records import Record

_SOCKET = "control"


def ask(record: Record, request: str, *, timeout: float | None = None, **arguments: Any) -> None:
    """Have a replica's supervisor do something, and wait until it is done.

    Without a `timeout`, that may take as long as the supervisor shows signs of life.
    """
    try:
        with (
            socket.socket(socket.AF_UNIX) as channel,
            sockets.address(record["folder"], _SOCKET) as path,
        ):
            channel.settimeout(timeout or deadlines.stall_seconds())
            channel.connect(path)
            send(channel, {"request": request, "arguments": arguments})
            if timeout is None:
                watchdog(record).readable(channel.fileno())
            with channel.makefile("rb") as lines:
                error = json.loads(lines.readline())["error"]
    except (OSError, ValueError):
        raise RestoreError(
            f"replica {record['replica']} doesn't answer. `snapfs ps` shows whether it has ended."
        ) from None
    if error:
        raise RestoreError(error)


def watchdog(record: Record) -> deadlines.Watchdog:
    """Watch a supervisor. Every release's wakes several times a second while its replica runs."""
    name = f"the supervisor of replica {record['replica']}"
    return deadlines.Watchdog(name, lambda: [record["supervisor"][0]])


def serve(folder: str, handlers: Mapping[str, Callable[..., None]]) -> None:
    """Answer requests from now on, each on a thread of its own."""
    listener = sockets.listen(folder, _SOCKET)

    def answer(channel: socket.socket) -> None:
        with suppress(OSError, ValueError), channel, channel.makefile("rb") as lines:
            channel.settimeout(deadlines.stall_seconds())
            message = json.loads(lines.readline())
            try:
                handlers[message["request"]](**message["arguments"])
            except Exception as error:
                send(channel, {"error": str(error) or repr(error)})
            else:
                send(channel, {"error": None})

    def accept() -> None:
        while True:
            threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, name="control", daemon=True).start()


def send(channel: socket.socket, message: Mapping[str, object]) -> None:
    channel.sendall(json.dumps(message).encode() + b"\n")
