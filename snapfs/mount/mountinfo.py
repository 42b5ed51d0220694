"""What is mounted where. This only reads /proc, because touching a stalled mount would hang."""

import os
import re
from typing import NamedTuple

from snapfs.errors import UsageError

TYPE = "fuse.snapfs"


class MountEntry(NamedTuple):
    path: str
    type: str
    source: str
    device: str  # MAJOR:MINOR, which no other filesystem has for as long as this one lives.


def mounts(pid: int | str = "self") -> list[MountEntry]:
    """List a process's mounts. Of several at one path, the visible one comes last."""
    with open(f"/proc/{pid}/mountinfo", "rb") as file:
        lines = [[_unescape(field) for field in line.split(b" ")] for line in file]
    return [MountEntry(line[4], line[-3], line[-2], line[2]) for line in lines]


def at(path: str) -> MountEntry | None:
    return next((found for found in reversed(mounts()) if found.path == path), None)


def resolve(path: str | os.PathLike[str]) -> str:
    """Return a mountpoint's path as the kernel spells it."""
    if not os.fspath(path):  # It would stand for the current directory.
        raise UsageError("the mountpoint is empty text. Name a directory.")
    parent, name = os.path.split(os.path.abspath(path))
    plain = os.path.join(os.path.realpath(parent), name)
    return plain if at(plain) else os.path.realpath(plain)


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
