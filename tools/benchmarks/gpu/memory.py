"""The host memory that the whole machine uses, sampled from the kernel's counters.

Unlike a sum over processes, this includes pinned buffers, the driver's own memory and new files on
a RAM disk. It walks no page tables, so it doesn't slow the restore that it watches.
"""

import mmap
import re
import shutil
import threading
from pathlib import Path
from typing import Self

INTERVAL = 0.025


class PeakMemory:
    """The most bytes by which memory in use grew within a `with` block."""

    def __init__(self, cache: Path) -> None:
        """`cache` is a RAM disk that stands for the disk that has a worker's cache."""
        self.total = self.without_cache = 0
        self._cache = cache
        self._before, self._cached_before = _used(), shutil.disk_usage(cache).used
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(INTERVAL):
            cached = shutil.disk_usage(self._cache).used - self._cached_before
            grown = _used() - self._before
            self.total = max(self.total, grown)
            self.without_cache = max(self.without_cache, grown - cached)


def own_memory(pid: int) -> int:
    """Return a process's resident bytes, apart from the files that it maps."""
    return sum(_fields(f"/proc/{pid}/status", "RssAnon", "RssShmem"))


def _used() -> int:
    total, available = _fields("/proc/meminfo", "MemTotal", "MemAvailable")
    # Free pages on the per-CPU lists don't count as available, and after a large process has ended
    # they can add up to gigabytes.
    listed = re.findall(r"^ +count: +(\d+)", Path("/proc/zoneinfo").read_text(), re.MULTILINE)
    return total - available - sum(map(int, listed)) * mmap.PAGESIZE


def _fields(path: str, *names: str) -> list[int]:
    text = Path(path).read_text()
    return [int(re.search(rf"{name}:\s+(\d+) kB", text)[1]) << 10 for name in names]
