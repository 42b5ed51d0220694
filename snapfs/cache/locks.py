"""Locks on byte ranges that belong to one opening of a file, and end when their holder dies."""

import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi4x")  # The kernel's `struct flock`.


def try_lock(fd: int, start: int, length: int) -> bool:
    try:
        fcntl.fcntl(
            fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        )
    except BlockingIOError:
        return False
    return True


def is_locked(fd: int, start: int, length: int) -> bool:
    """Tell whether another opening of the file holds any of a range."""
    asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK)


def unlock(fd: int, start: int = 0, length: int = 0) -> None:
    """Release a range, or by default all. Closing isn't enough, since a fork may share `fd`."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, start, length, 0))
