"""The CPU time and the memory of a contender's own processes, sampled from /proc.

Its own processes are those that it asks to have watched, and their descendants. A workload is not
among them, since it runs in another PID namespace.

Memory is the sum of their proportional set sizes (PSS), less the files that they map from the lab's
folder, such as the cache's. To find a PSS the kernel walks page tables, which is slow. So the walks
are spaced out, and between them the growth of anonymous memory is added, which is cheap to read.
"""

import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

INTERVAL = 0.05
# The share of the machine's CPU time that walking page tables may take.
WALKING_SHARE = 0.01

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_MAPPING = re.compile(
    rb"^([0-9a-f]+)-\S+ \S+ \S+ \S+ \S+ *(.*)\n"
    rb"(?:.*\n)*?Pss: +(\d+).*\n(?:.*\n)*?Anonymous: +(\d+)",
    re.MULTILINE,
)


class CpuSeconds(NamedTuple):
    user: float  # This and `system` are of the deciding process alone.
    system: float
    total: float  # Of all processes.


class _Stat(NamedTuple):
    parent: int
    user: float
    system: float
    reaped: float  # The CPU time of the children that it has waited for.


class Meter:
    def __init__(self, excluded: Path) -> None:
        self.peak_memory = 0
        self._excluded = os.fsencode(f"{excluded}/")
        self._lock = threading.Lock()
        self._deciding = 0
        self._own: set[int] = set()
        self._parents: dict[int, int] = {}  # Of the other processes, which may yet become its own.
        self._first: dict[int, _Stat] = {}  # At the start, for the processes that ran by then.
        self._last: dict[int, _Stat] = {}
        self._ended = 0.0  # The CPU time of the commands that have ended, with their children's.
        self._offsets: dict[int, int] = {}  # Each PSS less the anonymous memory, at the last walk.
        self._next_walk = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def watch(self, pid: int) -> None:
        """Count a process and its descendants. The one that is named last is the deciding one."""
        with self._lock:
            self._own.add(pid)
            self._deciding = pid

    def note_end(self, pid: int) -> None:
        """Read the final CPU time of a watched process that has exited and is not yet reaped."""
        stat = self._last[pid] = _stat(pid)
        self._ended += stat.user + stat.system + stat.reaped

    def start(self) -> None:
        self._sample(walk=True)
        self._first, self._ended, self._next_walk = dict(self._last), 0, 0
        self._thread.start()

    def stop(self) -> CpuSeconds:
        """Take a last sample, and return the CPU time that was spent since the start."""
        self._stopping.set()
        self._thread.join()
        self._sample(walk=True)
        spent = {}
        for pid, last in self._last.items():
            first = self._first.get(pid, _Stat(0, 0, 0, 0))
            spent[pid] = last.user - first.user, last.system - first.system
        # Samples miss the last moments of a process that exits, but its parent's count has them.
        total = max(sum(map(sum, spent.values())), self._ended)
        return CpuSeconds(*spent.get(self._deciding, (0, 0)), total)

    def _run(self) -> None:
        while not self._stopping.wait(INTERVAL):
            self._sample(walk=time.monotonic() >= self._next_walk)

    def _sample(self, walk: bool) -> None:
        began, memory = time.thread_time(), 0
        for pid in self._living():
            with suppress(OSError):
                self._last[pid] = _stat(pid)
                if (anonymous := _anonymous(pid)) is None:
                    continue
                if walk:
                    self._offsets[pid] = self._walk(pid)
                # Until its first walk, a fork is taken to share all that it was born with.
                memory += max(0, self._offsets.setdefault(pid, -anonymous) + anonymous)
        self.peak_memory = max(self.peak_memory, memory)
        if walk:
            share = WALKING_SHARE * len(os.sched_getaffinity(0))
            self._next_walk = time.monotonic() + (time.thread_time() - began) / share

    def _living(self) -> list[int]:
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        for pid in pids - self._parents.keys():
            with suppress(OSError):
                self._parents[pid] = _stat(pid).parent
        with self._lock:
            self._own &= pids | {self._deciding}
            for pid in sorted(pids - self._own):
                with suppress(OSError):
                    if (parent := self._parents.get(pid)) in self._own and _helps(pid, parent):
                        self._own.add(pid)
            return list(self._own)

    def _walk(self, pid: int) -> int:
        """Return a process's PSS less its anonymous memory, in bytes."""
        found: list[tuple[int, int]] = []
        for start, path, proportional, anonymous in _MAPPING.findall(_read(pid, "smaps")):
            # A mapping that grows during the walk is listed again, and covers the earlier entries.
            while found and found[-1][0] >= int(start, 16):
                found.pop()
            counted = 0 if path.startswith(self._excluded) else int(proportional)
            found.append((int(start, 16), counted - int(anonymous)))
        return sum(kib for _, kib in found) << 10


def _helps(pid: int, parent: int) -> bool:
    """Tell whether a child works for its parent, and is not a workload that the parent runs."""
    if os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid"):
        return True
    # A replica's guard is a fork of its supervisor, and the first process of the other namespace.
    is_first = re.search(rb"NSpid:.*\t1\n", _read(pid, "status"))
    return bool(is_first) and _read(pid, "cmdline") == _read(parent, "cmdline")


def _stat(pid: int) -> _Stat:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    user, system, *reaped = (int(field) * _TICK for field in fields[11:15])
    return _Stat(int(fields[1]), user, system, sum(reaped))


def _anonymous(pid: int) -> int | None:
    """Return the bytes of a process's resident anonymous memory, or None if it has exited."""
    found = re.search(rb"RssAnon:\s+(\d+)", _read(pid, "status"))
    return int(found[1]) << 10 if found else None


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.readall()
