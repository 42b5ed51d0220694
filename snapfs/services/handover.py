"""Passing a service's sockets to the version that replaces it, over its control socket.

    new version                          old version
    "replace"                       -->
                                    <--  an `Outcome`
    LEND                            -->
                                    <--  SOCKET for each listener, then DONE
    (it starts its replicas)             (it serves, and goes on if the channel closes now)
    RETIRE                          -->
                                    <--  DONE, once it accepts no more clients
                                    <--  SOCKET for each connection, as its request is answered

The listeners are never closed, so no client is refused. The two may be different releases.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from snapfs.errors import SnapfsError

LEND, RETIRE, SOCKET, DONE = b"L", b"R", b"S", b"D"


def borrow(channel: socket.socket) -> list[socket.socket]:
    """Return copies of the old version's listeners."""
    channel.sendall(LEND)
    lent = []
    while (message := _receive(channel))[1]:
        lent.append(message[1])
    if message[0] != DONE:
        raise SnapfsError("the running version ended just now. Run the command again.")
    return lent


async def take_over(
    channel: socket.socket, on_retired: Callable[[], None], adopt: Callable[[socket.socket], None]
) -> None:
    """Have the old version retire, and adopt its connections until it has ended."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    channel.setblocking(False)
    loop.add_reader(channel, is_readable.set)
    try:
        with suppress(OSError):
            channel.send(RETIRE, socket.MSG_NOSIGNAL)
            while True:
                try:
                    kind, sock = _receive(channel)
                except BlockingIOError:
                    is_readable.clear()
                    await is_readable.wait()
                    continue
                if sock:
                    adopt(sock)
                elif kind == DONE:
                    on_retired()
                elif not kind:
                    return
    finally:
        loop.remove_reader(channel)
        on_retired()


async def send(channel: socket.socket, kind: bytes, sock: socket.socket | None = None) -> None:
    while True:
        try:
            socket.send_fds(channel, [kind], [sock.fileno()] if sock else [])
            return
        except BlockingIOError:  # A few hundred messages fill the channel.
            await asyncio.sleep(0.001)


def _receive(channel: socket.socket) -> tuple[bytes, socket.socket | None]:
    kind, fds, _, _ = socket.recv_fds(channel, 1, 1)
    return kind, socket.socket(fileno=fds[0]) if fds else None
