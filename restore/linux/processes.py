"""Processes as /proc shows them: their trees, their pids in each namespace, and their state."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# A pid and a start time. The time distinguishes a process from a later one with the same pid.
Identity = tuple[int, int | None]

DELETED = " (deleted)"  # A path in /proc ends with this once the file has lost that name.
TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")

# Indexes into the result of `_stat`. Each is the field's number in proc_pid_stat(5), minus three.
_STATE, _PPID, _PGRP, _SESSION = 0, 1, 2, 3
_NUM_THREADS, _STARTTIME, _STARTCODE, _STARTSTACK = 17, 19, 23, 25


class Process(NamedTuple):
    """The pid of one process, in three PID namespaces."""

    host: int  # As we see it.
    inside: int  # As a child started in the replica's namespaces sees it.
    own: int  # As it sees itself, and as CRIU's images and the pager name it.


class Job(NamedTuple):
    """A process's state under job control."""

    session: int  # The session leader's pid. 0 if there never was one, or not in our PID namespace.
    stopped: bool


class Origin(NamedTuple):
    """The facts that show which other processes a process may descend from."""

    parent: int
    group: int
    session: int
    started: int
    layout: tuple[int, int] | None  # Where its code and its stack start. A fork keeps both.


def pids(pid: int | str) -> list[int]:
    """Return a process's pid in each PID namespace, from ours inwards. Empty if it is gone."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            fields = dict(line.split(b":", 1) for line in file)
    except (FileNotFoundError, ProcessLookupError):
        return []
    return [int(word) for word in fields.get(b"NSpid", fields[b"Pid"]).split()]


def children(pid: int) -> list[int]:
    return [int(child) for text in of_threads(pid, "children") for child in text.split()]


def tree(pid: int, depth: int = 0) -> list[Process]:
    """Return a process and its living descendants, parents first.

    `depth` selects the PID namespace for `Process.inside`: 0 is ours, and 1 is a child of ours.
    """
    found, queue = [], [pid]
    for host in queue:
        if started(host) is not None and (names := pids(host)):
            found.append(Process(host, names[depth], names[-1]))
            queue += children(host)
    return found


def group(leader: int) -> list[int]:
    """Return the living members of a process group."""
    every = (int(name) for name in listing("/proc") if name.isdigit())
    return [pid for pid in every if (found := origin(pid)) and found.group == leader]


def started(pid: int) -> int | None:
    """Return when a process started, in clock ticks since boot, or None if it has ended."""
    if not (fields := _stat(pid)):
        return None
    # A process whose main thread has exited shows as a zombie, even while other threads remain.
    gone = fields[_STATE] in (b"Z", b"X") and int(fields[_NUM_THREADS]) <= 1
    return None if gone else int(fields[_STARTTIME])


def wall_time_ns(ticks: int = 0) -> int:
    """Turn clock ticks since boot into nanoseconds since 1970. The default gives the boot."""
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + ticks * TICK_NS


def job(pid: int) -> Job | None:
    fields = _stat(pid)
    return Job(int(fields[_SESSION]), fields[_STATE] == b"T") if fields else None


def origin(pid: int) -> Origin | None:
    if (start := started(pid)) is None or not (fields := _stat(pid)):
        return None
    layout = int(fields[_STARTCODE]), int(fields[_STARTSTACK])
    parent, group, session = int(fields[_PPID]), int(fields[_PGRP]), int(fields[_SESSION])
    return Origin(parent, group, session, start, layout if all(layout) else None)


def name(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", encoding="ascii", errors="replace") as file:
            return "".join(filter(str.isprintable, file.read()))
    except (FileNotFoundError, ProcessLookupError):
        return "ended"


def cpu_time(pid: int) -> int | None:
    """Return the nanoseconds for which a process's threads have run, or None if it is gone."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # The clock that clock_getcpuclockid(3) gives.
    except OSError:
        return None


def namespace(pid: int | str, kind: str) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/ns/{kind}").st_ino
    except (FileNotFoundError, ProcessLookupError):
        return None


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
        return file.read().strip()


def listing(folder: str) -> list[str]:
    """List a folder that may vanish at any time."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, ProcessLookupError):
        return []


def read(path: str) -> bytes:
    """Read a file under /proc/PID. It is empty if the process is gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError):
        return b""


def descriptors(pid: int) -> dict[int, str]:
    """Return what each descriptor of a process links to, such as a path or "socket:[INODE]"."""
    found = {}
    for name in listing(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError, ProcessLookupError):
            found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def held_files(pid: int) -> Iterator[str]:
    """Yield the links in /proc to the files that a process has open or mapped."""
    for folder in (f"/proc/{pid}/fd", f"/proc/{pid}/map_files"):
        yield from (f"{folder}/{name}" for name in listing(folder))


def former_path(pid: int, target: str) -> str | None:
    """If a link in /proc has a `target` that was deleted, return the path that this had."""
    # A file's real name may end in that word too.
    if not target.endswith(DELETED) or os.path.lexists(f"/proc/{pid}/root{target}"):
        return None
    return target.removesuffix(DELETED)


def of_threads(pid: int, name: str) -> Iterator[bytes]:
    """Read the file of this name for each of a process's threads."""
    return (read(f"/proc/{pid}/task/{tid}/{name}") for tid in listing(f"/proc/{pid}/task"))


def _stat(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat from the state on. Empty if the process is gone."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def identify(pid: int) -> Identity:
    return pid, started(pid)


def still_runs(who: Identity) -> bool:
    """Tell whether a process that was identified since this boot is still alive."""
    pid, start_time = who
    return start_time is not None and started(pid) == start_time
