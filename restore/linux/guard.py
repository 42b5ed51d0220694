"""The guard: a tiny process that makes sure a workload never outlives its pager.

When the last holder of a userfaultfd closes it, missing pages read as zeros. The guard shares the
supervisor's descriptor table, so the supervisor's death closes nothing, and the guard then kills
the workload before it exits. It is also the init of the replica's PID namespace, so if it dies
itself, the kernel kills the workload while the supervisor still holds the descriptors.
"""

import gc
import logging
import os
import signal
import socket
import struct
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from snapfs.restore.errors import RestoreError, StalledError
from snapfs.restore.linux import deadlines, processes, syscalls
from snapfs.restore.linux.namespaces import Namespaces, raise_loopback

log = logging.getLogger(__name__)

KILLED = "its guard was killed"

_SKIP_PIDS, _WATCH = range(2)
_COMMAND = struct.Struct("=ii")
_MAX_REPLY = 4096
_FDS_PER_MESSAGE = 253  # The kernel passes at most this many descriptors in one message.


class Guard:
    def __init__(
        self, state: str, netns: str | None, log_fd: int, note_loss: Callable[[], str]
    ) -> None:
        """Give this process a mount namespace, and start the guard. No thread may exist yet.

        The folder `state` stays visible inside, wherever it is. If this process dies, the guard
        calls `note_loss`, and writes the reason that it returns to `log_fd`.
        """
        self._ours, self._its = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._skipped = 0
        self._is_closed = False
        supervisor = syscalls.pidfd_open(os.getpid())
        try:
            syscalls.unshare(syscalls.CLONE_NEWNS)
            # Mounts propagate from the host to this process and from here to the replica, but never
            # in the other direction.
            syscalls.mount("", "/", flags=syscalls.MS_REC | syscalls.MS_SLAVE)
            syscalls.mount("", "/", flags=syscalls.MS_REC | syscalls.MS_SHARED)
            self.pid = syscalls.clone(
                syscalls.CLONE_FILES | syscalls.CLONE_NEWPID | syscalls.CLONE_NEWNS
            )
        except OSError as error:
            raise RestoreError(
                f"can't make namespaces for the replica: {error.strerror}. "
                "Run as root, in a container only with --privileged, and not in a bare chroot."
            ) from error
        if self.pid == 0:
            _run(self._its, supervisor, state, netns, log_fd, note_loss)
        self._pidfd = syscalls.pidfd_open(self.pid)
        self._await_reply()

    def fileno(self) -> int:
        """Return a descriptor that becomes readable once the watched process has ended."""
        return self._ours.fileno()

    @property
    def alive(self) -> bool:
        # A dying init leaves its namespaces at once, but becomes a zombie only after all other
        # processes inside are gone. So the namespace shows its death sooner than its state does.
        return processes.namespace(self.pid, "mnt") is not None

    def skip_pids(self, last: int) -> None:
        """Make new pids inside start above `last`, since restored processes need their old pids."""
        if last > self._skipped:
            self._skipped = last
            self._ours.send(_COMMAND.pack(_SKIP_PIDS, last))
            self._await_reply()

    def watch(self, inner_pid: int) -> None:
        """Tell the guard which process is the workload.

        The guard reaps no orphan before this call, so even a workload that has already exited can
        still be found.
        """
        self._ours.send(_COMMAND.pack(_WATCH, inner_pid))

    def status(self) -> int | None:
        """Return the watched process's exit code in `Popen`'s form, or None if it still runs.

        The guard sends the code only once, so later calls return None again.
        """
        try:
            return int(self._ours.recv(_MAX_REPLY, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return None

    def kill(self) -> None:
        """Kill every process in the replica's PID namespace."""
        with suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def close(self) -> None:
        """Kill every process in the namespace, and wait until all are gone.

        The caller must first reap its own children there, or the guard can't finish exiting.
        """
        self.kill()
        if self._is_closed:
            return
        self._is_closed = True
        try:
            deadlines.Watchdog("the killed replica", deadlines.trees(self.pid)).readable(
                self._pidfd
            )
        except StalledError as error:
            # It is safe to go on: with SIGKILL pending, nothing inside can run again.
            log.warning("while cleaning up: %s", error)
            return
        with suppress(ChildProcessError):
            os.waitid(syscalls.P_PIDFD, self._pidfd, os.WEXITED)

    def await_message(self) -> None:
        """Wait until the guard has sent a message or has died."""
        watchdog = deadlines.Watchdog("its guard", lambda: [self.pid])
        while (
            not syscalls.readable([self.fileno(), self._pidfd], deadlines.INTERVAL) and self.alive
        ):
            watchdog.check()

    def _await_reply(self) -> None:
        self.await_message()
        if not syscalls.readable([self.fileno()], 0):
            raise RestoreError(KILLED)
        if (reply := self._ours.recv(_MAX_REPLY)) != b"ok":
            raise RestoreError(os.fsdecode(reply))


class DescriptorHolder:
    """Keeps the userfaultfds open if the supervisor and the guard are killed at the same moment.

    The kernel closes an init's descriptors just before it kills the rest of the namespace, and in
    that gap missing pages would read as zeros. So copies of the userfaultfds are queued, unread, on
    the socket of a process that dies only together with the workload.
    """

    def __init__(self, inside: Namespaces) -> None:
        self._sender, self._receiver = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._messages = 0
        self.sleeper = inside.spawn(
            ["sleep", "2147483647"],
            stdin=self._receiver,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
        )

    def hold(self, fds: Sequence[int]) -> None:
        """Hold `fds` instead of the previous ones. An empty list ends the holding process."""
        stale, self._messages = self._messages, 0
        for at in range(0, len(fds), _FDS_PER_MESSAGE):
            socket.send_fds(self._sender, [b"."], fds[at : at + _FDS_PER_MESSAGE])
            self._messages += 1
        for _ in range(stale):
            # A plain `recv` makes the kernel close the descriptors that the message carries.
            self._receiver.recv(1)
        if not fds:
            self.sleeper.kill()
            deadlines.abandon(self.sleeper)


def _run(
    channel: socket.socket,
    supervisor: int,
    state: str,
    netns: str | None,
    log_fd: int,
    note_loss: Callable[[], str],
) -> NoReturn:
    try:
        # The descriptor table is shared, so garbage collection here could close a descriptor that
        # the supervisor still uses.
        gc.disable()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        try:
            # The path may go through the host's /proc, so it is opened before /proc is replaced.
            if netns:
                _join_network(netns)
            _mount_own(state)
        except (OSError, RestoreError) as error:
            channel.send(os.fsencode(f"can't set up the replica's namespaces: {error}"))
        else:
            _serve(channel, supervisor)
            _kill_all()
            os.write(log_fd, f"snapfs: the replica was ended: {note_loss()}\n".encode())
    finally:
        _kill_all()
        os._exit(1)


def _kill_all() -> None:
    if os.getpid() == 1:  # When an init signals pid -1, it reaches only its own PID namespace.
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)


def _serve(channel: socket.socket, supervisor: int) -> None:
    """Carry out the supervisor's commands and reap orphans, until the supervisor is gone."""
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    channel.send(b"ok")
    watched = None
    while supervisor not in (ready := syscalls.readable([supervisor, channel.fileno(), woken])):
        if woken in ready:
            os.read(woken, 4096)
        if channel.fileno() in ready:
            command, pid = _COMMAND.unpack(channel.recv(_COMMAND.size))
            if command == _WATCH:
                watched = pid
            else:
                # If this fails, CRIU's own message names the pid that it couldn't get.
                with suppress(OSError), open("/proc/sys/kernel/ns_last_pid", "wb", 0) as file:
                    file.write(b"%d" % pid)
                channel.send(b"ok")
        with suppress(ChildProcessError):
            while watched is not None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == watched:
                    channel.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))


def _mount_own(state: str) -> None:
    private = syscalls.MS_NOSUID | syscalls.MS_NODEV
    syscalls.mount("", "/", flags=syscalls.MS_REC | syscalls.MS_SLAVE)
    syscalls.mount("proc", "/proc", "proc", private | syscalls.MS_NOEXEC)
    state = os.path.realpath(state)
    folder = os.open(state, os.O_PATH)
    syscalls.mount("shm", "/dev/shm", "tmpfs", private, "mode=1777")
    if not os.path.exists(state):
        os.makedirs(state)
        syscalls.mount(f"/proc/self/fd/{folder}", state, flags=syscalls.MS_BIND | syscalls.MS_REC)
    os.close(folder)


def _join_network(path: str) -> None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        syscalls.setns(fd, syscalls.CLONE_NEWNET)
    except OSError as error:
        raise RestoreError(
            f"{path} is not a network namespace ({error.strerror}). "
            "Make one with `ip netns add NAME`, and give --netns /run/netns/NAME."
        ) from error
    os.close(fd)
    # CRIU fails while the loopback interface is down, as it is in a new namespace.
    raise_loopback()
