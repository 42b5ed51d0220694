"""Unix sockets: binding them in deep folders, and looking at those of other processes."""

import fcntl
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from snapfs.restore.linux import processes, syscalls

_SIOCUNIXFILE = 0x89E0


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


def protocol(pid: int, fd: int) -> str:
    """Return the kernel's name for a socket's protocol, such as "TCPv6". Empty if it is closed."""
    with suppress(OSError):
        return os.getxattr(f"/proc/{pid}/fd/{fd}", "system.sockprotoname").rstrip(b"\0").decode()
    return ""


def unix_sockets(pids: Iterable[int]) -> dict[int, tuple[int, int]]:
    """Return the inode of each Unix socket of these processes, with a pid and a descriptor."""
    return {
        int(link.removeprefix("socket:").strip("[]")): (pid, fd)
        for pid in pids
        for fd, link in processes.descriptors(pid).items()
        if link.startswith("socket:") and protocol(pid, fd).startswith("UNIX")
    }


def bound_file(pid: int, fd: int) -> tuple[str, os.stat_result]:
    """Return the last path and the status of the file to which a Unix socket is bound.

    The path follows a rename, unlike the socket's address. It may have been unlinked since.
    """
    if (copy := syscalls.copy_fd(pid, fd)) is None:
        raise FileNotFoundError
    try:
        file = fcntl.ioctl(copy, _SIOCUNIXFILE)
    finally:
        os.close(copy)
    try:
        return os.readlink(f"/proc/self/fd/{file}").removesuffix(processes.DELETED), os.fstat(file)
    finally:
        os.close(file)
