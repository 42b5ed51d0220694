"""Holding a process's threads for the length of a round, so that each makes at most one call.

A thread that has changed a mapping waits in the kernel until its event is read. If it is traced and
interrupted before that, it stops on its way out of the system call, without a signal that the
program could see. Threads that sleep are left alone, since their system calls could fail with
EINTR. The kernel lets go of all of them when the tracing thread ends.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, TypeVar

from snapfs.restore.addresses import PAGE
from snapfs.restore.linux import mappings, processes, syscalls
from snapfs.restore.pager.changes import Mremap

T = TypeVar("T")

_SEIZE, _INTERRUPT = 0x4206, 0x4207
# The numbers of system calls. Other machines have no `fork`.
_MREMAP, _CLONE, _FORK = {"x86_64": (25, 56, 57), "ppc64le": (163, 120, 2)}.get(
    os.uname().machine, (216, 220, None)
)
_CLONE3, _CLONE_VM = 435, 0x100
# A thread that waits for its event shows as blocked. Reading any event wakes all such threads for
# a moment, so after the first event those that show as running are held too.
_BLOCKED, _RUNNING, _STOPPED, _DEAD = b"D", b"R", b"t", b"Z"
_PRESENT_OR_SWAPPED, _MAX_PAGES_ASKED = 3 << 62, 4096
# A thread that has been let out of its call stops within microseconds of getting a core.
STOP_TIMEOUT = 5.0
PAUSE = 0.00005
# How often a round that goes on looks for held threads that have died.
REAP_INTERVAL = 0.02


class _Call(NamedTuple):
    pid: int
    tid: int
    number: int
    arguments: list[int]  # The first four.

    def is_fork(self) -> bool:
        """Tell a fork from other calls, such as one that starts a thread or spawns a program."""
        flags = self.arguments[0]
        if self.number == _CLONE3:  # It takes their address.
            with suppress(OSError), open(f"/proc/{self.tid}/mem", "rb", buffering=0) as memory:
                return (
                    not int.from_bytes(os.pread(memory.fileno(), 8, flags), sys.byteorder)
                    & _CLONE_VM
                )
        return self.number == _FORK or (self.number == _CLONE and not flags & _CLONE_VM)


class Owner:
    """The process that a userfaultfd belongs to.

    No event names a forked child. It may be any of the replica's processes at first, and each of
    its events rules out those in which no thread was blocked.
    """

    def __init__(self, roots: list[processes.Identity], pids: Iterable[int] = ()) -> None:
        """Every process of the replica is one of `roots`, or descends from one."""
        self._roots = roots
        self.narrow(pids)

    def child(self) -> "Owner":
        return Owner(self._roots)

    def candidates(self) -> list[int]:
        if known := [pid for pid, _ in filter(processes.still_runs, self._known)]:
            return known
        found: set[int] = set()
        for root, _ in filter(processes.still_runs, self._roots):
            if root not in found:
                found.update(process.host for process in processes.tree(root))
        return list(found)

    def narrow(self, pids: Iterable[int]) -> None:
        self._known = list(map(processes.identify, pids))


class Hold:
    """The threads that are held in one round. Use it only within `during`."""

    def __init__(self, owner: Owner, *, allowed: bool) -> None:
        """`allowed` is False while CRIU itself still has to trace the process."""
        self._owner, self._allowed = owner, allowed
        self._held: dict[int, int] = {}  # The process of each thread.
        self._blocked: set[int] = set()  # The processes in which the last look saw such a thread.
        self._calls: dict[int, _Call | None] = {}  # Of the threads that have stopped.
        self._has_event = False
        self.is_complete = True  # Whether every event has come from a thread that was held.
        self.is_alone = True  # Whether there was only ever one thread.
        # The mappings of each process in which the last look saw an unheld thread that may fork.
        self.unheld: list[list[mappings.Mapping]] = []

    def during(self, job: Callable[[], T]) -> T:
        """Run a job on a new thread, and return once the kernel has let go of all it held."""
        outcome: list[tuple[T] | Exception] = []

        def run() -> None:
            try:
                outcome.append((job(),))
            except Exception as error:
                outcome.append(error)

        thread = threading.Thread(target=run, name="round", daemon=True)
        thread.start()
        thread.join(REAP_INTERVAL)
        while thread.is_alive():
            self._reap()
            thread.join(REAP_INTERVAL)
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):
            time.sleep(PAUSE)
        if isinstance(result := outcome[0], Exception):
            raise result
        return result[0]

    @cached_property
    def pids(self) -> list[int]:
        """The process, or all that it may be."""
        return self._owner.candidates()

    def extend(self) -> None:
        """Hold every thread whose event may be the next one."""
        states = (_BLOCKED, _RUNNING) if self._has_event else (_BLOCKED,)
        threads = [(p, int(t)) for p in self.pids for t in processes.listing(f"/proc/{p}/task")]
        self.is_alone &= len(threads) == 1
        self._blocked.clear()
        self.unheld = []
        for pid, tid in threads:
            if tid in self._held:
                self._blocked.add(pid)
            elif _state(pid, tid) in states:
                self._blocked.add(pid)
                if self._allowed and _seize(tid):
                    self._held[tid] = pid
                elif _state(pid, tid) in (_BLOCKED, _RUNNING):  # Such as under a debugger.
                    self.is_complete = False
                    if (call := _call(pid, tid)) is None or call.is_fork():
                        self.unheld.append(mappings.registered(pid))

    def note_event(self) -> None:
        """Call this after reading each event that is no fault."""
        if self._has_event:
            return
        self._has_event = True
        if len(self._blocked) > 1:  # Some may have run another program, or have all their pages.
            self._blocked = set(filter(mappings.registered, self._blocked))
        self._owner.narrow(self._blocked)
        if self._blocked:
            self.pids = list(self._blocked)
        else:  # The event came just as a signal took away the fault that was to be read.
            self.is_complete = False

    def mremaps(self) -> list[Mremap]:
        """Return the `mremap` calls that the held threads have just made."""
        return [
            Mremap(address, old + -old % PAGE, new + -new % PAGE, flags)
            for _, _, number, (address, old, new, flags) in self._ended_calls(STOP_TIMEOUT)
            if number == _MREMAP
        ]

    def has_pages(self, address: int, size: int) -> bool:
        """Tell whether the process is known to have a page in place near the start of a range."""
        for pid in self.pids if len(self.pids) == 1 else ():
            with suppress(OSError), open(f"/proc/{pid}/pagemap", "rb", buffering=0) as file:
                count = min(size // PAGE, _MAX_PAGES_ASKED)
                entries = os.pread(file.fileno(), 8 * count, 8 * (address // PAGE))
                return any(entry & _PRESENT_OR_SWAPPED for entry in memoryview(entries).cast("Q"))
        return False

    def forkers(self, count: int) -> list[tuple[int, int]]:
        """Wait for the `count` held threads that have forked, and return each (pid, tid)."""
        found: list[tuple[int, int]] = []
        deadline = time.monotonic() + STOP_TIMEOUT
        while count and self.is_complete and self._is_alive() and time.monotonic() < deadline:
            # The others may never stop: a fault inside a system call spins until the round ends.
            found = [(call.pid, call.tid) for call in self._ended_calls(0) if call.is_fork()]
            if len(found) >= count:
                # In the other candidates, a thread that forks still waits for its event to be read.
                self.pids = list({pid for pid, _ in found})
                self._owner.narrow(self.pids)
                break
            time.sleep(PAUSE)
        return found

    def _is_alive(self) -> bool:
        return any(_state(pid, tid) not in (b"", _DEAD) for tid, pid in self._held.items())

    def _ended_calls(self, patience: float) -> Iterator[_Call]:
        """Yield each stopped thread's call, and wait this long for the threads that still run."""
        deadline = time.monotonic() + patience
        for tid, pid in self._held.items():
            while pid in self.pids and tid not in self._calls:
                if (state := _state(pid, tid)) == _STOPPED:
                    self._calls[tid] = _call(pid, tid)
                elif state != _RUNNING or time.monotonic() >= deadline:
                    break
                else:
                    time.sleep(PAUSE)
            if call := self._calls.get(tid):
                yield call

    def _reap(self) -> None:
        """Collect held threads that have died. An `execve` waits for that, and `_seize` for it."""
        for tid, pid in self._held.copy().items():
            # Waiting for a stopped one would take away the signal that it is about to get.
            if tid != pid and _state(pid, tid) == _DEAD:
                with suppress(ChildProcessError):
                    os.waitid(os.P_PID, tid, os.WEXITED | os.WNOHANG)


def _call(pid: int, tid: int) -> _Call | None:
    """Return the system call that a thread sleeps in or has just ended, unless it runs."""
    words = processes.read(f"/proc/{pid}/task/{tid}/syscall").split()
    if len(words) < 5:
        return None
    return _Call(pid, tid, int(words[0]), [int(word, 16) for word in words[1:5]])


def _seize(tid: int) -> bool:
    return all(
        syscalls.libc.ptrace(*map(ctypes.c_long, (request, tid, 0, 0))) == 0
        for request in (_SEIZE, _INTERRUPT)
    )


def _state(pid: int, tid: int) -> bytes:
    return processes.read(f"/proc/{pid}/task/{tid}/stat").rpartition(b") ")[2][:1]
