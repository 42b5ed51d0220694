"""Distinguishing a kill by the kernel's out-of-memory (OOM) killer from any other SIGKILL.

The kernel counts OOM kills for each cgroup, just before it sends the signal. It names the victim
only in its log, with a pid that a container can't match to its own pids. Other programs may share
the cgroup, so a kill is attributed to a replica only if one of its processes dies at the moment
that the count rises.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NotRequired, TypedDict

from snapfs.restore.linux import memory

log = logging.getLogger(__name__)

FOR_MEMORY = "by the kernel for lack of memory"
WAY_OUT = "Raise the memory limit of its cgroup, or free some memory on this worker."

# The seconds between polls. The shorter this is, the less likely it is that a `kill -9` in the
# replica falls into the same interval as the OOM kill of another program.
INTERVAL = 0.2
GUARD = 1  # The guard's pid inside the replica.


class Tally(TypedDict):
    """A replica's OOM kill counts, in the form that its registry entry stores."""

    counter: str  # The file that counts the kills in the supervisor's cgroup.
    seen: int  # The count in that file when the supervisor last read it.
    kills: int  # How many of the replica's own processes were killed.
    fatal: bool  # Whether an OOM kill ended the workload's first process.
    limit: NotRequired[int]  # The value of --memory, if a process was killed for reaching it.


def new_tally(proc: str = "/proc") -> Tally:
    # In cgroup v2, the root cgroup and those without the memory controller have no counter. So the
    # nearest ancestor's is used, or else the machine's.
    paths = map(counter_in, memory.own_cgroup(proc).folders)
    counter = next(filter(os.path.exists, paths), f"{proc}/vmstat")
    return Tally(counter=counter, seen=_count(counter), kills=0, fatal=False)


def counter_in(cgroup: str) -> str:
    version_1 = f"{cgroup}/memory.oom_control"
    return version_1 if os.path.exists(version_1) else f"{cgroup}/memory.events"


def has_unseen_kill(tally: Tally) -> bool:
    """Return whether the count rose after the supervisor last read it, as when it was killed."""
    return _count(tally["counter"]) > tally["seen"]


def with_way_out(reason: str) -> str:
    return f"{reason}. {WAY_OUT}" if reason.endswith(FOR_MEMORY) else reason


def summary(tally: Tally) -> str | None:
    killed = f"killed {_cause(tally)}"
    if tally["fatal"]:
        return f"it was {killed}"
    if tally["kills"] > 1:
        return f"{tally['kills']} of its processes were {killed}"
    return f"one of its processes was {killed}" if tally["kills"] else None


def _cause(tally: Tally) -> str:
    if limit := tally.get("limit"):
        return f"{FOR_MEMORY} at its --memory limit of {limit >> 20} MiB"
    return FOR_MEMORY


class Monitor:
    """Polls the OOM kill counters on a thread, and logs each kill."""

    def __init__(self, tally: Tally, guard: int, save: Callable[[], None]) -> None:
        self._tally, self._save = tally, save
        # This is the replica's own /proc, which lists the pids of its PID namespace.
        self._proc = f"/proc/{guard}/root/proc"
        self._seen = {tally["counter"]: tally["seen"]}
        self._living = {GUARD}
        self._ignored: set[int] = set()
        self._unclaimed = 0  # The number of kills for which the last poll found no victim.
        self._lock = threading.Lock()
        self._is_closed = False
        self.cgroups: list[str] = []  # Other cgroups that may hold the replica's processes.
        self._limit: tuple[str, int] | None = None  # The cgroup for --memory, and that value.
        # The processes, by their pids in the replica, that died just as the count rose.
        self._victims: set[int] = set()

    def start(self) -> None:
        def run() -> None:
            while not self._is_closed:
                time.sleep(INTERVAL)
                self.look()

        threading.Thread(target=run, name="oom", daemon=True).start()

    def follow_limit(self, cgroup: str, limit: int | None) -> None:
        """Count the kills in the replica's own cgroup too. `limit` is the value of --memory."""
        self.cgroups = [cgroup]
        self._limit = (cgroup, limit) if limit else None

    def has_hit_limit(self) -> bool:
        """Return whether a process was killed for reaching --memory."""
        return "limit" in self._tally

    def add(self, pid: int) -> None:
        """Track a process by its pid in the replica, even one that polling would miss or skip."""
        with self._lock:
            self._ignored.discard(pid)
            self._living.add(pid)

    def has_killed(self, pid: int) -> bool:
        """Return whether the OOM killer ended a dead process, given by its pid in the replica."""
        self.look()
        return pid in self._victims

    def note_workload_killed(self, pid: int) -> None:
        """Record whether the SIGKILL that ended the workload's first process was an OOM kill."""
        self._tally["fatal"] = self.has_killed(pid)

    def summary(self) -> str | None:
        return summary(self._tally)

    def close(self) -> None:
        """Poll one last time and stop, before snapfs itself kills the remaining processes."""
        self.look()
        with self._lock:
            self._is_closed = True

    def look(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            # The processes are listed before the count is read. So if an OOM kill has removed a
            # process from the list, the count already includes that kill.
            before, self._living = self._living, self._list()
            earlier, new = self._unclaimed, self._new_kills()
            if not (earlier or new):
                return
            dead = set(filter(self._is_dead, (before | self._living) - self._victims))
            # A poll may fall after the kernel has counted a kill but before it has sent the signal.
            # The next poll then looks for the victim again.
            self._unclaimed = 0 if dead else new
            self._victims |= dead
            self._tally["kills"] += min(earlier + new, len(dead))
            if dead and self._limit and _has_run_out(self._limit[0]):
                self._tally["limit"] = self._limit[1]
            with suppress(OSError):  # A full disk is no reason to end a replica.
                self._save()
        if dead:
            log.error("a process of the replica was killed %s. %s", _cause(self._tally), WAY_OUT)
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
        """List the replica's processes, except those started from outside, like ready checks."""
        try:
            pids = {int(name) for name in os.listdir(self._proc) if name.isdigit()}
        except OSError:
            return set()
        self._ignored &= pids
        for pid in pids - self._living - self._ignored:
            # A parent pid of 0 means that the parent is outside the PID namespace.
            if memory.counters(f"{self._proc}/{pid}/status").get("PPid") == 0:
                self._ignored.add(pid)
        return pids - self._ignored

    def _is_dead(self, pid: int) -> bool:
        """Return whether a process is gone or has been sent SIGKILL.

        A victim takes a while to free its memory, but its SIGKILL shows as pending until it is
        reaped.
        """
        try:
            with open(f"{self._proc}/{pid}/status", "rb") as file:
                pending = file.read().partition(b"\nShdPnd:")[2].split()
        except OSError:
            return True
        return not pending or bool(int(pending[0], 16) >> (signal.SIGKILL - 1) & 1)


def _has_run_out(cgroup: str) -> bool:
    """Tell whether a cgroup has reached its own limit. A kill may also be for the worker's sake."""
    for name in ("memory.failcnt", "memory.memsw.failcnt"):
        with suppress(OSError), open(f"{cgroup}/{name}", "rb") as file:
            if int(file.read()):
                return True
    return bool(memory.counters(f"{cgroup}/memory.events").get("oom"))


def _count(path: str) -> int:
    return memory.counters(path).get("oom_kill", 0)
