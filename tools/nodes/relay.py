"""Carries TCP connections from one network namespace to another."""

import fcntl
import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

BLOCK = 1 << 20


class Relay:
    def __init__(self, listener: socket.socket, connect: Callable[[], socket.socket]) -> None:
        self._listener, self._connect = listener, connect
        self._open: set[socket.socket] = set()
        self._accepting = _thread(self._accept)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join()
        self._listener.close()
        _shut(*self._open.copy())

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                _thread(self._serve, self._listener.accept()[0])

    def _serve(self, client: socket.socket) -> None:
        with client:
            try:
                server = self._connect()
            except OSError:  # A reset is the nearest thing to the refusal that the server gave.
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return
            with server:
                self._open |= {client, server}
                for end in (client, server):
                    end.setblocking(True)
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                requests = _thread(_copy, client, server)
                _copy(server, client)
                requests.join()
                self._open -= {client, server}


def _thread(function, *arguments) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _copy(source: socket.socket, target: socket.socket) -> None:
    """The kernel moves the bytes, so that a benchmark pays little for the relay."""
    reader, writer = os.pipe()
    try:
        with suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, BLOCK)
        while size := os.splice(source.fileno(), writer, BLOCK):
            while size:
                size -= os.splice(reader, target.fileno(), size)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        _shut(source, target)
    finally:
        os.close(reader)
        os.close(writer)


def _shut(*ends: socket.socket) -> None:
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
