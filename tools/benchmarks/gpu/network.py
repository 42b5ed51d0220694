"""A network namespace, in which a second replica can listen on the port of the first."""

import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from snapfs.restore.linux import syscalls

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
_CURRENT = "/proc/thread-self/ns/net"


@contextmanager
def new_namespace() -> Iterator[str]:
    """Yield the path of a new namespace that has only a loopback interface."""
    with entered(_CURRENT):  # This returns the thread to its own namespace afterwards.
        syscalls.unshare(syscalls.CLONE_NEWNET)
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        fd = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield f"/proc/{os.getpid()}/fd/{fd}"
    finally:
        os.close(fd)


@contextmanager
def entered(path: str | None) -> Iterator[None]:
    """Move this thread into a namespace for the length of the block. With None, it stays."""
    with open(_CURRENT, "rb") as own, open(path or _CURRENT, "rb") as other:
        syscalls.setns(other.fileno(), syscalls.CLONE_NEWNET)
        try:
            yield
        finally:
            syscalls.setns(own.fileno(), syscalls.CLONE_NEWNET)
