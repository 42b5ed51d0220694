"""Holding a process's threads for the length of a round, so that each makes at most one call.

A thread that has changed a mapping waits in the kernel until its event is read. If the pager seizes
and interrupts it with ptrace before that, it stops on its way out of the system call, without a
signal that the program could see. Threads in an interruptible sleep are left alone, since their
system calls could fail with EINTR. The kernel releases all held threads when their tracer exits.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, TypeVar

from snapfs.restore.addresses import PAGE
from snapfs.restore.linux import mappings, processes, ptrace
from snapfs.restore.pager.changes import Mremap

T = TypeVar("T")

# The numbers of system calls. Other architectures use the generic table, which has no `fork`.
_MREMAP, _CLONE, _FORK = {"x86_64": (25, 56, 57), "ppc64le": (163, 120, 2)}.get(
    os.uname().machine, (216, 220, None)
)
_CLONE3, _CLONE_VM = 435, 0x100
# A thread that waits for its event shows as blocked. Reading any event wakes all such threads for
# a moment, so after the first event those that show as running are held too.
_BLOCKED, _RUNNING, _STOPPED, _DEAD = b"D", b"R", b"t", b"Z"
_PRESENT_OR_SWAPPED = 3 << 62  # Bits of an entry in /proc/PID/pagemap.
_MAX_PAGES_CHECKED = 4096
# Once its event has been read, a held thread stops within microseconds of getting a core.
STOP_TIMEOUT = 5.0
PAUSE = 0.00005
# How often a long round checks for held threads that have died.
REAP_INTERVAL = 0.02


class _Syscall(NamedTuple):
    pid: int
    tid: int
    number: int
    arguments: list[int]  # The first four.

    def is_fork(self) -> bool:
        """Tell whether this call copies the address space. A new thread or a vfork shares it."""
        flags = self.arguments[0]
        if self.number == _CLONE3:  # Its argument points to a structure that starts with the flags.
            with suppress(OSError), open(f"/proc/{self.tid}/mem", "rb", buffering=0) as memory:
                return (
                    not int.from_bytes(os.pread(memory.fileno(), 8, flags), sys.byteorder)
                    & _CLONE_VM
                )
        return self.number == _FORK or (self.number == _CLONE and not flags & _CLONE_VM)


class Owner:
    """The process that a userfaultfd belongs to.

    The kernel doesn't report the pid of a forked child. So at first, the owner of a fork's
    userfaultfd may be any of the replica's processes. Each event on that descriptor then rules out
    the processes in which no thread was blocked at the time.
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
        """No thread is traced unless `allowed`, which is False until CRIU has finished tracing."""
        self._owner, self._allowed = owner, allowed
        self._held: dict[int, int] = {}  # The pid of each held thread, keyed by its tid.
        # The processes in which the last `extend` found a thread that may be waiting for its event.
        self._blocked: set[int] = set()
        self._calls: dict[int, _Syscall | None] = {}  # The last call of each stopped thread.
        self._has_event = False
        self.is_complete = True  # Whether every event has come from a thread that was held.
        self.is_alone = True  # Whether there was only ever one thread.
        # The mappings of each process in which the last `extend` failed to hold a thread that may
        # be forking.
        self.unheld: list[list[mappings.RegisteredMapping]] = []

    def during(self, job: Callable[[], T]) -> T:
        """Run a job on a new thread. Return once that has exited, which releases held threads."""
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
        """The pid of the userfaultfd's owner, or all candidates while that is unknown."""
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
            elif ptrace.state(pid, tid) in states:
                self._blocked.add(pid)
                if self._allowed and ptrace.seize(tid):
                    self._held[tid] = pid
                elif ptrace.state(pid, tid) in (_BLOCKED, _RUNNING):
                    self.is_complete = False  # A debugger may be tracing it.
                    if (call := _syscall(pid, tid)) is None or call.is_fork():
                        self.unheld.append(mappings.registered(pid))

    def note_event(self) -> None:
        """Call this after reading each event other than a fault."""
        if self._has_event:
            return
        self._has_event = True
        # Rule out processes that use no userfaultfd: they have called exec, or have all pages.
        if len(self._blocked) > 1:
            self._blocked = set(filter(mappings.registered, self._blocked))
        self._owner.narrow(self._blocked)
        if self._blocked:
            self.pids = list(self._blocked)
        else:  # A signal cancelled the fault that we meant to read, and this event took its place.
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
                count = min(size // PAGE, _MAX_PAGES_CHECKED)
                entries = os.pread(file.fileno(), 8 * count, 8 * (address // PAGE))
                return any(entry & _PRESENT_OR_SWAPPED for entry in memoryview(entries).cast("Q"))
        return False

    def forkers(self, count: int) -> list[tuple[int, int]]:
        """Wait for the `count` held threads that have forked, and return each (pid, tid)."""
        found: list[tuple[int, int]] = []
        deadline = time.monotonic() + STOP_TIMEOUT
        while count and self.is_complete and self._is_alive() and time.monotonic() < deadline:
            # Don't wait for all held threads. One that faults inside a system call spins until the
            # round ends, so it would never stop.
            found = [(call.pid, call.tid) for call in self._ended_calls(0) if call.is_fork()]
            if len(found) >= count:
                # These must be the owner: a fork in another candidate couldn't have returned,
                # because its event hasn't been read.
                self.pids = list({pid for pid, _ in found})
                self._owner.narrow(self.pids)
                break
            time.sleep(PAUSE)
        return found

    def _is_alive(self) -> bool:
        return any(ptrace.state(pid, tid) not in (b"", _DEAD) for tid, pid in self._held.items())

    def _ended_calls(self, timeout: float) -> Iterator[_Syscall]:
        """Yield each stopped thread's call, waiting up to `timeout` for threads that still run."""
        deadline = time.monotonic() + timeout
        for tid, pid in self._held.items():
            while pid in self.pids and tid not in self._calls:
                if (state := ptrace.state(pid, tid)) == _STOPPED:
                    self._calls[tid] = _syscall(pid, tid)
                elif state != _RUNNING or time.monotonic() >= deadline:
                    break
                else:
                    time.sleep(PAUSE)
            if call := self._calls.get(tid):
                yield call

    def _reap(self) -> None:
        """Reap held threads that have died, which prevents a deadlock.

        An `execve` waits until the process's other threads are reaped, and `seize` waits for the
        `execve`.
        """
        for tid, pid in self._held.copy().items():
            # Only dead ones: waiting for a stopped thread would consume its pending signal.
            if tid != pid and ptrace.state(pid, tid) == _DEAD:
                with suppress(ChildProcessError):
                    os.waitid(os.P_PID, tid, os.WEXITED | os.WNOHANG)


def _syscall(pid: int, tid: int) -> _Syscall | None:
    """Return the system call that a thread sleeps in or has just ended. None if it is running."""
    words = processes.read(f"/proc/{pid}/task/{tid}/syscall").split()
    if len(words) < 5:
        return None
    return _Syscall(pid, tid, int(words[0]), [int(word, 16) for word in words[1:5]])
