"""What is mounted where. This only reads /proc, because touching a stalled mount would hang."""

import os

from snapfs.errors import UsageError
from snapfs.restore.linux.mounttable import MountEntry, mounts

TYPE = "fuse.snapfs"


def at(path: str) -> MountEntry | None:
    return next((found for found in reversed(mounts()) if found.path == path), None)


def resolve(path: str | os.PathLike[str]) -> str:
    """Return a mountpoint's path as the kernel spells it."""
    if not os.fspath(path):  # It would stand for the current directory.
        raise UsageError("the mountpoint is empty text. Name a directory.")
    parent, name = os.path.split(os.path.abspath(path))
    plain = os.path.join(os.path.realpath(parent), name)
    return plain if at(plain) else os.path.realpath(plain)
