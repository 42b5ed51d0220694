"""Telling a kill by the kernel's out-of-memory killer from any other SIGKILL.

The kernel counts these kills for each cgroup, just before it sends the signal, but it names the
victim only in its log, which a container can't match to its own pids. Other programs may share the
cgroup. So a kill counts as a replica's if one of its processes dies at the moment that the count
rises.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

from snapfs.restore.linux import memory

log = logging.getLogger(__name__)

FOR_MEMORY = "by the kernel for lack of memory"
WAY_OUT = "Raise the memory limit of its cgroup, or free some memory on this worker."

# The shorter this is, the less likely a `kill -9` is to coincide with another program's kill.
INTERVAL = 0.2
GUARD = 1  # The guard's pid inside the replica.


class Tally(TypedDict):
    """The kills that concern a replica, as its registry entry stores them."""

    counter: str  # The file that counts the kills in the supervisor's cgroup.
    seen: int  # Its count when the supervisor last looked.
    kills: int  # How many of the replica's own processes were killed.
    fatal: bool  # Whether the workload ended of that.


def new_tally(proc: str = "/proc") -> Tally:
    # In version 2, the root and cgroups without the memory controller have no count of their own.
    paths = map(counter_in, memory.own_cgroup(proc).folders)
    counter = next(filter(os.path.exists, paths), f"{proc}/vmstat")
    return Tally(counter=counter, seen=_count(counter), kills=0, fatal=False)


def counter_in(cgroup: str) -> str:
    version_1 = f"{cgroup}/memory.oom_control"
    return version_1 if os.path.exists(version_1) else f"{cgroup}/memory.events"


def has_unseen_kill(tally: Tally) -> bool:
    """Tell whether there was a kill that the supervisor didn't live to see."""
    return _count(tally["counter"]) > tally["seen"]


def with_way_out(reason: str) -> str:
    return f"{reason}. {WAY_OUT}" if reason.endswith(FOR_MEMORY) else reason


def summary(tally: Tally) -> str | None:
    if tally["fatal"]:
        return f"it was killed {FOR_MEMORY}"
    if tally["kills"] > 1:
        return f"{tally['kills']} of its processes were killed {FOR_MEMORY}"
    return f"one of its processes was killed {FOR_MEMORY}" if tally["kills"] else None


class Monitor:
    """Follows the counts on a thread, and logs each kill."""

    def __init__(self, tally: Tally, guard: int, save: Callable[[], None]) -> None:
        self._tally, self._save = tally, save
        self._proc = f"/proc/{guard}/root/proc"  # The replica's own, with the pids used inside.
        self._seen = {tally["counter"]: tally["seen"]}
        self._living = {GUARD}
        self._ignored: set[int] = set()
        self._unclaimed = 0  # Kills that the last look found no victim for.
        self._lock = threading.Lock()
        self._is_closed = False
        self.cgroups: list[str] = []  # Where else the replica's processes may be.
        self._victims: set[int] = set()  # The pids inside that died together with a kill.

    def start(self) -> None:
        def run() -> None:
            while not self._is_closed:
                time.sleep(INTERVAL)
                self.look()

        threading.Thread(target=run, name="oom", daemon=True).start()

    def add(self, pid: int) -> None:
        """Follow a process, by its pid inside, even if it is brief or the supervisor's child."""
        with self._lock:
            self._ignored.discard(pid)
            self._living.add(pid)

    def has_killed(self, pid: int) -> bool:
        """Tell whether a process that has died, by its pid inside, was a victim."""
        self.look()
        return pid in self._victims

    def note_workload_killed(self, pid: int) -> None:
        """Note whether the SIGKILL that has ended the workload's first process was such a kill."""
        self._tally["fatal"] = self.has_killed(pid)

    def summary(self) -> str | None:
        return summary(self._tally)

    def close(self) -> None:
        """Look for the last time, before snapfs itself kills what is left."""
        self.look()
        with self._lock:
            self._is_closed = True

    def look(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            # The listing comes first, so that the count includes the kill of whatever it lacks.
            before, self._living = self._living, self._list()
            earlier, new = self._unclaimed, self._new_kills()
            if not (earlier or new):
                return
            dead = set(filter(self._is_dead, (before | self._living) - self._victims))
            # A look may fall between the count and the signal, so the next one tries again.
            self._unclaimed = 0 if dead else new
            self._victims |= dead
            self._tally["kills"] += min(earlier + new, len(dead))
            with suppress(OSError):  # A full disk is no reason to end a replica.
                self._save()
        if dead:
            log.error("a process of the replica was killed %s. %s", FOR_MEMORY, WAY_OUT)
        elif earlier:
            log.warning(
                "the kernel's out-of-memory killer has ended a process in this replica's cgroup, "
                "which may be another program's. `dmesg` names it."
            )

    def _new_kills(self) -> int:
        new = 0
        for path in {self._tally["counter"], *map(counter_in, self.cgroups)}:
            # The count of a cgroup that has been removed reads as zero.
            rise = max(_count(path) - self._seen.setdefault(path, 0), 0)
            self._seen[path] += rise
            new = max(new, rise)  # In version 2, a parent's count includes its children's.
        self._tally["seen"] = self._seen[self._tally["counter"]]
        return new

    def _list(self) -> set[int]:
        """List the processes inside, but not the supervisor's brief ones, such as ready checks."""
        try:
            pids = {int(name) for name in os.listdir(self._proc) if name.isdigit()}
        except OSError:
            return set()
        self._ignored &= pids
        for pid in pids - self._living - self._ignored:
            # Only a process that was started from outside has no parent in here.
            if memory.counters(f"{self._proc}/{pid}/status").get("PPid") == 0:
                self._ignored.add(pid)
        return pids - self._ignored

    def _is_dead(self, pid: int) -> bool:
        """A victim takes a while to free its memory. SIGKILL stays pending until it is reaped."""
        try:
            with open(f"{self._proc}/{pid}/status", "rb") as file:
                pending = file.read().partition(b"\nShdPnd:")[2].split()
        except OSError:
            return True
        return not pending or bool(int(pending[0], 16) >> (signal.SIGKILL - 1) & 1)


def _count(path: str) -> int:
    return memory.counters(path).get("oom_kill", 0)
