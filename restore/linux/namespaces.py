"""Running code in a replica's PID, mount and network namespaces, from any process.

Each thread has its own namespaces. So one dedicated thread joins the replica's, and runs tasks for
the others. Whatever it opens, mounts or starts is inside the replica's namespaces, while the rest
of the process stays outside.
"""

import errno
import fcntl
import os
import socket
import struct
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal, TypeVar

from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, processes, syscalls

T = TypeVar("T")

_INTERFACE_FLAGS = struct.Struct("=16sh22x")
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1


class Namespaces:
    def __init__(self, guard: int | None = None) -> None:
        """Reach the namespaces of the guard with this pid. With None, stay in our own."""
        self.guard = guard
        self.depth = 0 if guard is None else 1  # How many PID namespaces below ours they lie.
        self._children: list[subprocess.Popen[bytes]] = []
        self._spawning = threading.Lock()
        self._reaped = False
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        if guard is not None:
            threading.Thread(target=self._serve, name="inside", daemon=True).start()
            self.call(partial(_join, guard))

    def call(self, function: Callable[[], T]) -> T:
        """Run a short function inside. It can't start threads, and has no /proc/self."""
        if self.guard is None:
            return function()
        outcome: SimpleQueue[tuple[T] | Exception] = SimpleQueue()

        def task() -> None:
            try:
                outcome.put((function(),))
            except Exception as error:
                outcome.put(error)

        self._tasks.put(task)
        result = outcome.get()
        if isinstance(result, Exception):
            raise result
        return result[0]

    def spawn(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Start a child inside, as `Popen` does. Its `pid` is the host's.

        It gets a session of its own, so that a Ctrl-C meant for snapfs doesn't reach it. With
        the option `own_ipc=True`, it also gets a new IPC namespace.
        """
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
        own_ipc = options.pop("own_ipc", False)

        def start() -> "subprocess.Popen[bytes]":
            with self._spawning:
                if self._reaped:
                    raise ProcessLookupError(errno.ESRCH, "the replica has ended")
                with _new_ipc(ours) if own_ipc else nullcontext():
                    child = subprocess.Popen(command, **options)
                self._children = [*(c for c in self._children if c.returncode is None), child]
                return child

        with ExitStack() as stack:
            if own_ipc:  # This is opened here, because there is no /proc/self inside.
                stack.callback(os.close, ours := os.open("/proc/self/ns/ipc", os.O_RDONLY))
            return self.call(start)

    def reap(self) -> None:
        """Wait for every child, and refuse to start more.

        The guard is the init of its PID namespace, so it can't exit while a zombie remains there.
        """
        with self._spawning:
            self._reaped = True
        for child in self._children:
            deadlines.wait(child, "a killed process of the replica")

    def inner_pid(self, host: int) -> int:
        if names := processes.pids(host):
            return names[self.depth]
        raise RestoreError(f"process {host} has ended.")

    def host_pid(self, inner: int) -> int:
        """Translate a pid from inside, such as one in a runtime's pid file, to the host's.

        The process must be an orphan, which the guard has adopted.
        """
        if self.guard is None:
            return inner
        for child in processes.children(self.guard):
            if processes.pids(child)[1:2] == [inner]:
                return child
        raise RestoreError("the workload ended as soon as it had started.")

    def close(self) -> None:
        self._tasks.put(None)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()


class NetworkOnly(Namespaces):
    """Makes calls in another network namespace, and starts children in our own namespaces."""

    def __init__(self, path: str | None) -> None:
        """With None for `path`, each call gets a new, empty network namespace."""
        super().__init__()
        self._path, self._outside = path, Namespaces()

    def call(self, function: Callable[[], T]) -> T:
        with entered("net", self._path):
            if self._path is None:
                raise_loopback()
            return function()

    def spawn(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        return self._outside.spawn(command, **options)


@contextmanager
def entered(kind: Literal["ipc", "net", "uts"], path: str | None) -> Iterator[None]:
    """Put this thread into the namespace at `path`, or into a new one, while the block runs."""
    flag = getattr(syscalls, f"CLONE_NEW{kind.upper()}")
    with open(f"/proc/thread-self/ns/{kind}", "rb") as previous:
        if path is None:
            syscalls.unshare(flag)
        else:
            with open(path, "rb") as other:
                syscalls.setns(other.fileno(), flag)
        try:
            yield
        finally:
            syscalls.setns(previous.fileno(), flag)


def raise_loopback() -> None:
    """Bring up the loopback interface of this thread's network namespace."""
    with socket.socket(type=socket.SOCK_DGRAM) as any_socket:
        current = fcntl.ioctl(any_socket, _SIOCGIFFLAGS, _INTERFACE_FLAGS.pack(b"lo", 0))
        flags = _INTERFACE_FLAGS.unpack(current)[1] | _IFF_UP
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, _INTERFACE_FLAGS.pack(b"lo", flags))


@contextmanager
def _new_ipc(previous: int) -> Iterator[None]:
    """Put this thread into a new IPC namespace, and afterwards into `previous` again."""
    syscalls.unshare(syscalls.CLONE_NEWIPC)
    try:
        yield
    finally:
        syscalls.setns(previous, syscalls.CLONE_NEWIPC)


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
        # Joining a mount namespace moves a thread to that namespace's root, even out of a chroot.
        # So take on the guard's own root and working directory.
        os.fchdir(fds["root"])
        os.chroot(".")
        os.fchdir(fds["cwd"])
    except OSError as error:
        raise RestoreError(f"can't enter the replica's namespaces: {error.strerror}.") from error
    finally:
        for fd in fds.values():
            os.close(fd)
