"""What /proc shows of a process's use of NVIDIA GPUs. No call here reaches the driver."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

# This is not anchored at the start, because the paths of a process in a chroot are shown with its
# root directory in front.
DEVICE = re.compile(r"/dev/(nvidia(?:\d+|ctl|-uvm|-caps/.+))$")
# The name of the thread through which the driver checkpoints a process. The thread remains after a
# checkpoint has closed the devices.
THREAD = re.compile(r"cuda[0-9a-f]{11}\n")

Range = tuple[int, int]  # Start and end.


class Mapping(NamedTuple):
    start: int
    end: int
    access: str
    path: str


def devices(pid: int) -> set[str]:
    """Return the names, such as "nvidia0", of the driver's devices that a process has open."""
    found = set()
    for link in _entries(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if match := DEVICE.search(os.readlink(link)):
                found.add(match[1])
    return found


def own_nodes(pid: int) -> set[str] | None:
    """Return the names in a process's /dev if it has its own, as in a container, or else None."""
    folder = f"/proc/{pid}/root/dev"
    with suppress(FileNotFoundError, ProcessLookupError):
        if not os.path.samefile(folder, "/dev"):
            return set(os.listdir(folder))
    return None


def may_use_cuda(pid: int) -> bool:
    """Return whether a process may be using CUDA. Only the driver knows for sure."""
    threads = _entries(f"/proc/{pid}/task")
    return bool(devices(pid)) or any(THREAD.fullmatch(_text(f"{t}/comm")) for t in threads)


def busy_threads(pid: int) -> list[int]:
    """Return the threads that are running, or waiting for a disk or the driver."""
    return [
        int(os.path.basename(thread))
        for thread in _entries(f"/proc/{pid}/task")
        if _text(f"{thread}/stat").rpartition(") ")[2][:1] in ("R", "D")
    ]


def mappings(pid: int) -> list[Mapping]:
    found = []
    for line in _text(f"/proc/{pid}/maps").split("\n")[:-1]:
        span, access, _, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        found.append(Mapping(start, end, access, "".join(path)))
    return found


def grown(before: Sequence[Mapping], after: Sequence[Mapping]) -> list[Range]:
    """Return the private anonymous memory that is new, largest first.

    The kernel merges a new mapping with its neighbours, so this compares addresses and not whole
    mappings.
    """
    old = [mapping for mapping in before if mapping.access.startswith("rw") and not mapping.path]
    found = []
    for start, end, access, path in after:
        if access == "rw-p" and not path:
            for other in old:
                if other.start < end and start < other.end:
                    found.append((start, other.start))
                    start = other.end
            found.append((start, end))
    return sorted((r for r in found if r[0] < r[1]), key=lambda r: r[0] - r[1])


def _entries(folder: str) -> Iterator[str]:
    with suppress(FileNotFoundError, ProcessLookupError):
        yield from (f"{folder}/{name}" for name in os.listdir(folder))


def _text(path: str) -> str:
    """Read a file in /proc, or return "" if its process has ended."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, ProcessLookupError):
        return ""
