"""The guard of a container that a container engine owns, while pages of it are missing.

Such a container must be a child of the engine, so no guard can be the init of its PID namespace.
This one only shares the supervisor's descriptor table, so the supervisor's death closes no
userfaultfd, and it then kills the container. It moves into the container's cgroups, so that killing
every process of the engine's own cgroup doesn't take the supervisor and the guard together.
"""

import gc
import os
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from snapfs.restore.linux import cgroups, syscalls

_LAST_WORDS = (
    b"snapfs: error: the container was ended, because its supervisor was killed before all of its "
    b"memory had arrived.\n"
)


class ContainerGuard:
    def __init__(self, log_fd: int) -> None:
        """Start the guard. No thread may exist yet."""
        self._ours, self._its = socket.socketpair(type=socket.SOCK_SEQPACKET)
        supervisor = syscalls.pidfd_open(os.getpid())
        self.pid = syscalls.clone(syscalls.CLONE_FILES)
        if self.pid == 0:
            _run(self._its, supervisor, log_fd)
        self.pidfd = syscalls.pidfd_open(self.pid)

    def watch(self, pid: int, pidfd: int) -> None:
        """Name the container's first process, which must not have run any of its own code yet."""
        self._ours.send(b"%d" % pidfd)
        for folder in cgroups.of_process(pid):
            # If a cgroup refuses the guard, it still guards against every other death.
            with suppress(OSError), open(f"{folder}/cgroup.procs", "wb", 0) as file:
                file.write(b"%d" % self.pid)

    def dismiss(self) -> None:
        """End the guard, once the container has all of its pages or has exited."""
        with suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(self.pidfd, signal.SIGKILL)
        # In a paused container it dies only later, and then its next parent reaps it.
        if syscalls.readable([self.pidfd], 1.0):
            with suppress(ChildProcessError):
                os.waitid(syscalls.P_PIDFD, self.pidfd, os.WEXITED)


def _run(channel: socket.socket, supervisor: int, log_fd: int) -> NoReturn:
    try:
        gc.disable()  # It could close a descriptor that the supervisor still uses.
        # `runc kill --all` signals everything in the container's cgroup.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if channel.fileno() in syscalls.readable([supervisor, channel.fileno()]):
            container = int(channel.recv(16))
            if container not in syscalls.readable([supervisor, container]):
                with suppress(OSError):
                    syscalls.pidfd_send_signal(container, signal.SIGKILL)
                    os.write(log_fd, _LAST_WORDS)
                # The container's other processes are killed only as its first one exits, so the
                # userfaultfds must stay open until then.
                syscalls.readable([container])
    finally:
        os._exit(0)
