"""Temporary files that a replica leaves behind.

Every replica of a snapshot uses the same names for them, so a leftover is in the next one's way.
When a replica ends, its leftovers are marked, which tells them from files of the user's.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from snapfs.restore.steps.files import content

_MARK = "trusted.snapfs.leftover"  # Only root can set an attribute in this namespace.


def mark(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError), content.opened(path) as fd:
            os.setxattr(fd, _MARK, _version(fd))


def is_leftover(fd: int) -> bool:
    """Tell whether a file is still as a replica has left it."""
    try:
        return os.getxattr(fd, _MARK) == _version(fd)
    except OSError:
        return False


def set_aside(path: str) -> None:
    """Give a leftover a name of its own, as it would have had after a cold start."""
    with suppress(FileNotFoundError):
        os.rename(path, f"{path}.{os.urandom(4).hex()}")


def _version(fd: int) -> bytes:
    status = os.fstat(fd)
    return b"%d %d" % (status.st_size, status.st_mtime_ns)
