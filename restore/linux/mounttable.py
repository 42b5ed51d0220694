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


def mounts(pid: int | str = "self", proc: str = "/proc") -> list[MountEntry]:
    """List a process's mounts. Of several at one path, the visible one comes last."""
    with open(f"{proc}/{pid}/mountinfo", "rb") as file:
        lines = [os.fsdecode(line[:-1]).split(" ") for line in file]
    fields = ((line[4], line[-3], line[-2], line[2], line[-1], line[3]) for line in lines)
    return [MountEntry(*map(_unescape, row)) for row in fields]


def _unescape(field: str) -> str:
    if "\\" not in field:  # A node has thousands of mounts, and every start reads them.
        return field
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
