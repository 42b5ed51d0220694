"""The memory that a worker can give a replica, under the limits of cgroup v1 and v2."""

import os
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from snapfs.restore.linux import cgroups
from snapfs.restore.linux.mounttable import mounts

# Version 1 writes "no limit" as a number just under 2^63.
UNLIMITED = 1 << 62
# The counters in memory.stat for memory that, unlike the page cache, the kernel can't simply drop.
# They include shared memory and tmpfs.
_UNRECLAIMABLE = ("active_anon", "inactive_anon", "unevictable")


class Cgroup(NamedTuple):
    version: int
    folders: tuple[str, ...]  # Its own folder, then those of the ancestors that are mounted here.


class Room(NamedTuple):
    """The memory that is still available."""

    bytes: int
    cgroup: str | None  # The folder of the cgroup that sets this limit. None if the machine does.


@cache
def own_cgroup(proc: str = "/proc") -> Cgroup:
    """Find this process's memory cgroup. If both versions are mounted, it is in version 1."""
    table = []
    with suppress(OSError):  # A chroot may have no /proc.
        table = mounts(proc=proc)[::-1]  # A later mount covers an earlier one.
    first = [m for m in table if m.type == "cgroup" and "memory" in m.options.split(",")]
    found = first or [mount for mount in table if mount.type == "cgroup2"]
    folders = next(filter(None, (cgroups.lineage(mount, proc=proc) for mount in found)), [])
    return Cgroup(1 if first else 2, tuple(folders))


def room(proc: str = "/proc") -> Room:
    """Return how much more memory this process and its children can use, swap included."""
    machine, cgroup = counters(f"{proc}/meminfo"), own_cgroup(proc)
    ram, swap = [Room(machine["MemAvailable"] << 10, None)], [machine["SwapFree"] << 10]
    both = []  # Version 1 limits the sum of RAM and swap, and version 2 limits swap by itself.
    for folder in cgroup.folders:
        if cgroup.version == 1:
            stat = counters(f"{folder}/memory.stat")
            # These limits include those of ancestors that a cgroup namespace hides.
            if (limit := stat.get("hierarchical_memory_limit", UNLIMITED)) >= UNLIMITED:
                break
            held = sum(stat.get(f"total_{name}", 0) for name in _UNRECLAIMABLE)
            ram.append(Room(limit - held, folder))
            limit = stat.get("hierarchical_memsw_limit", UNLIMITED)
            both.append(Room(limit - held - stat.get("total_swap", 0), folder))
            continue
        if (limit := _number(f"{folder}/memory.max")) < UNLIMITED:
            stat = counters(f"{folder}/memory.stat")
            ram.append(Room(limit - sum(stat.get(name, 0) for name in _UNRECLAIMABLE), folder))
        if (limit := _number(f"{folder}/memory.swap.max")) < UNLIMITED:
            swap.append(max(limit - _number(f"{folder}/memory.swap.current"), 0))
    totals = [*(Room(size + min(swap), folder) for size, folder in ram), *both]
    size, tightest = min(totals, key=lambda total: total.bytes)
    return Room(max(size, 0), tightest)


def share(pid: int) -> int:
    """Return a process's anonymous and shared memory, with each page divided among its users."""
    rollup = counters(f"/proc/{pid}/smaps_rollup")
    return sum(rollup.get(name, 0) for name in ("Pss_Anon", "Pss_Shmem", "SwapPss")) << 10


def counters(path: str) -> dict[str, int]:
    """Read a file in which each line has a name and a number. A missing file has none."""
    rows = (line.replace(":", " ").split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _number(path: str) -> int:
    text = _text(path).strip()
    return int(text) if text.isdigit() else UNLIMITED  # An unset limit is "max", or has no file.


def _text(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""
