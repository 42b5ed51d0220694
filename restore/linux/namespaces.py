"""A way into a replica's PID, mount and network namespaces, from any process.

Namespaces belong to threads. So one thread joins them and does the errands: what it opens, mounts
or starts is inside, while the rest of the process stays where it was.
"""

import errno
import os
import subprocess
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, processes, syscalls

T = TypeVar("T")


class Namespaces:
    def __init__(self, guard: int | None = None) -> None:
        """Reach the namespaces of the guard with this pid. With None, stay in our own."""
        self.guard = guard
        self.depth = 0 if guard is None else 1  # In PID namespaces below ours.
        self._children: list[subprocess.Popen[bytes]] = []
        self._spawning = threading.Lock()
        self._reaped = False
        self._errands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        if guard is not None:
            threading.Thread(target=self._serve, name="inside", daemon=True).start()
            self.call(partial(_join, guard))

    def call(self, function: Callable[[], T]) -> T:
        """Run a short function inside. It can't start threads, and has no /proc/self."""
        if self.guard is None:
            return function()
        outcome: SimpleQueue[tuple[T] | Exception] = SimpleQueue()

        def errand() -> None:
            try:
                outcome.put((function(),))
            except Exception as error:
                outcome.put(error)

        self._errands.put(errand)
        result = outcome.get()
        if isinstance(result, Exception):
            raise result
        return result[0]

    def spawn(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Start a child inside, as `Popen` does. Its `pid` is the host's.

        It gets a session of its own, so that a Ctrl-C meant for snapfs doesn't reach it.
        """
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}

        def start() -> "subprocess.Popen[bytes]":
            with self._spawning:
                if self._reaped:
                    raise ProcessLookupError(errno.ESRCH, "the replica has ended")
                child = subprocess.Popen(command, **options)
                self._children = [*(c for c in self._children if c.returncode is None), child]
                return child

        return self.call(start)

    def reap(self) -> None:
        """Wait for every child, and start no more: one zombie would keep the guard from ending."""
        with self._spawning:
            self._reaped = True
        for child in self._children:
            deadlines.wait(child, "a killed process of the replica")

    def inner_pid(self, host: int) -> int:
        if names := processes.pids(host):
            return names[self.depth]
        raise RestoreError(f"process {host} has ended.")

    def host_pid(self, inner: int) -> int:
        """Translate the pid of an orphan, such as a runtime leaves in its pid file."""
        if self.guard is None:
            return inner
        for child in processes.children(self.guard):
            if processes.pids(child)[1:2] == [inner]:
                return child
        raise RestoreError("the workload ended as soon as it had started.")

    def close(self) -> None:
        self._errands.put(None)

    def _serve(self) -> None:
        while errand := self._errands.get():
            errand()


def _join(pid: int) -> None:
    kinds = {
        "ns/net": syscalls.CLONE_NEWNET,
        "ns/pid": syscalls.CLONE_NEWPID,
        "ns/mnt": syscalls.CLONE_NEWNS,
    }
    fds = {}
    try:
        for name in (*kinds, "root", "cwd"):
            fds[name] = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        syscalls.unshare(syscalls.CLONE_FS)
        for name, kind in kinds.items():
            syscalls.setns(fds[name], kind)
        # Joining a mount namespace moves a thread to its very root, even out of a chroot.
        os.fchdir(fds["root"])
        os.chroot(".")
        os.fchdir(fds["cwd"])
    except OSError as error:
        raise RestoreError(f"can't enter the replica's namespaces: {error.strerror}.") from error
    finally:
        for fd in fds.values():
            os.close(fd)
