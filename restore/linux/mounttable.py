"""The mounts that a process sees. This only reads /proc, since touching a stalled mount hangs."""

import os
import re
from typing import NamedTuple


class MountEntry(NamedTuple):
    path: str
    type: str
    source: str
    device: str  # MAJOR:MINOR, which no other filesystem has for as long as this one lives.
    options: str  # Those of the filesystem, not of this mount of it, separated by commas.
    root: str  # The folder of the filesystem that is mounted here.


def mounts(pid: int | str = "self") -> list[MountEntry]:
    """List a process's mounts. Of several at one path, the visible one comes last."""
    with open(f"/proc/{pid}/mountinfo", "rb") as file:
        lines = [[_unescape(field) for field in line[:-1].split(b" ")] for line in file]
    return [MountEntry(line[4], line[-3], line[-2], line[2], line[-1], line[3]) for line in lines]


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
