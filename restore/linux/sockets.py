"""Unix sockets in folders whose paths may be longer than a socket's address can be."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager


def listen(folder: str, name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with address(folder, name) as path:
        listener.bind(path)
    listener.listen()
    return listener


@contextmanager
def address(folder: str, name: str) -> Iterator[str]:
    """Name a socket in a way that fits the 108 bytes of an address, however deep its folder is."""
    fd = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)
