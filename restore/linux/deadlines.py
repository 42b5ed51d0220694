"""Waiting for other processes, for as long as they make progress.

A dump or a fill may take an hour, so no fixed timeout fits. Instead, a wait watches the CPU time of
the other process, which the kernel counts in nanoseconds. That time stands still if the process is
stopped, frozen, deadlocked or stuck on a dead disk.

Some of snapfs's own processes can be idle for a long time under another deadline, such as the
store's retry deadline. They run a heartbeat thread, which uses a little CPU time at each beat.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from snapfs.restore.errors import RestoreError, StalledError
from snapfs.restore.linux import processes, syscalls

if TYPE_CHECKING:
    import subprocess

VARIABLE = "SNAPFS_STALL_SECONDS"
# A process has stalled once it has used no CPU time for this long. Even a loaded machine runs every
# process far more often. This must stay under a minute, because an idle Go program, such as a runc
# that waits for a stuck CRIU, wakes up once a minute.
STALL_SECONDS = 30.0
# Several heartbeats must fit into the shortest deadline.
SHORTEST_STALL = 1.0
# The time between two heartbeats, and between two checks of a process's progress.
INTERVAL = 0.2


def stall_seconds() -> float:
    text = os.environ.get(VARIABLE) or str(STALL_SECONDS)
    with suppress(ValueError):
        if SHORTEST_STALL <= (seconds := float(text)) <= 86_400:
            return seconds
    raise RestoreError(f"{VARIABLE} is {text[:40]!r}. Set it to a number from 1 to 86400.")


class Watchdog:
    def __init__(
        self,
        name: str,
        pids: Callable[[], Iterable[int]],
        *,
        progress: Callable[[], object] = bool,
        extra_seconds: float = 0,
    ) -> None:
        """Watch the processes that `pids` returns. `name` is what the error message calls them.

        A change in what `progress` returns counts as their progress too.
        """
        self._name, self._pids, self._progress = name, pids, progress
        self._limit = stall_seconds() + extra_seconds
        self._seen: object = None
        self._last_check = time.monotonic()
        self._stalled = 0.0

    def check(self) -> None:
        """Raise `StalledError` once the deadline has passed. Call this a few times a second."""
        if (elapsed := time.monotonic() - self._last_check) < INTERVAL:
            return
        self._last_check += elapsed
        times = {pid: processes.cpu_time(pid) for pid in self._pids()}
        if (seen := (times, self._progress())) != self._seen:
            self._seen, self._stalled = seen, 0
            return
        # A long gap between checks means that this process was suspended. The others probably were
        # too, so only a little of the gap counts against them.
        self._stalled += min(elapsed, SHORTEST_STALL / 2)
        if self._stalled >= self._limit:
            raise StalledError(
                f"{self._name} has made no progress for {self._limit:g} s{_diagnosis(list(times))}"
            )

    def readable(self, *fds: int) -> list[int]:
        """Wait until some of these descriptors can be read."""
        while not (ready := syscalls.readable(fds, INTERVAL)):
            self.check()
        return ready

    def await_exit(self, pid: int) -> None:
        """Wait until a child has ended, and leave it to be reaped."""
        with suppress(ProcessLookupError):  # Another thread or an ignored SIGCHLD has reaped it.
            pidfd = syscalls.pidfd_open(pid)
            try:
                self.readable(pidfd)
            finally:
                os.close(pidfd)


def trees(*roots: int) -> Callable[[], list[int]]:
    """Return the `pids` for a watchdog on these processes and their descendants."""
    return lambda: [process.host for root in roots for process in processes.tree(root)]


def wait(child: "subprocess.Popen[bytes]", name: str, **options: Any) -> int:
    """Return a child's exit code. If it stalls, kill it and raise. `options` are the watchdog's."""
    if child.returncode is None:
        try:
            Watchdog(name, trees(child.pid), **options).await_exit(child.pid)
        except BaseException:
            child.kill()
            abandon(child)
            raise
    return child.wait()


def reap(pid: int, name: str) -> None:
    """Wait for a child of `os.fork`. If it stalls, kill it and raise."""
    try:
        Watchdog(name, lambda: [pid]).await_exit(pid)
    except StalledError:
        os.kill(pid, signal.SIGKILL)
        raise
    with suppress(ChildProcessError):  # The caller may be ignoring SIGCHLD.
        os.waitpid(pid, 0)


def abandon(child: "subprocess.Popen[bytes]") -> None:
    """Reap a child in the background. One that is stuck in the kernel outlasts even SIGKILL."""
    threading.Thread(target=child.wait, name="reaper", daemon=True).start()


def run(
    command: Sequence[str],
    *,
    spawn: "Callable[..., subprocess.Popen[bytes]] | None" = None,
    wait: "Callable[[subprocess.Popen[bytes], str], int]" = wait,
    **options: Any,
) -> "subprocess.CompletedProcess[str]":
    """Run a command to its end, and capture its output. `options` are those of `Popen`."""
    import subprocess  # It is slow to load, and the caller of a restore doesn't need it.

    with (
        open(syscalls.memfd_create("stdout"), "rb") as stdout,
        open(syscalls.memfd_create("stderr"), "rb") as stderr,
    ):
        child = (spawn or subprocess.Popen)(command, stdout=stdout, stderr=stderr, **options)
        code = wait(child, os.path.basename(command[0]))
        stdout.seek(0)
        stderr.seek(0)
        output, errors = os.fsdecode(stdout.read()), os.fsdecode(stderr.read())
    return subprocess.CompletedProcess(command, code, output, errors)


def start_heartbeat() -> None:
    """Keep this process from counting as stalled, for as long as its threads can run."""

    def beat() -> None:
        while True:
            time.sleep(INTERVAL)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()


def _diagnosis(pids: Sequence[int]) -> str:
    for pid in pids:
        if (job := processes.job(pid)) and job.stopped:
            return f": process {pid} was stopped by a signal. Undo that with `kill -CONT {pid}`."
    where = f" (process {pids[-1]})" if pids else ""
    return (
        f"{where}. Look for a frozen cgroup, a debugger, or a disk or mount that hangs. "
        f"To wait longer, set {VARIABLE}."
    )
