"""How many cores snapfs may keep busy. In a container that is often fewer than it can see."""

import math
import os
from contextlib import suppress

from snapfs.restore.linux import memory

# Each core brings buffers and a worker process, of up to 128 MiB together. They may take a quarter
# of a memory limit.
MEMORY_A_CORE = 512 << 20


def usable(proc: str = "/proc") -> int:
    count, cgroup = len(os.sched_getaffinity(0)), memory.own_cgroup(proc)
    for folder in cgroup.folders:
        limit = "memory.max" if cgroup.version == 2 else "memory.limit_in_bytes"
        with suppress(OSError, ValueError), open(f"{folder}/{limit}", "rb") as file:
            count = min(count, max(int(file.read()) // MEMORY_A_CORE, 2))
        # Version 1 keeps its quota in another hierarchy, which isn't read.
        with suppress(OSError, ValueError), open(f"{folder}/cpu.max", "rb") as file:
            quota, period = map(int, file.read().split())
            count = min(count, math.ceil(quota / period))
    return count
