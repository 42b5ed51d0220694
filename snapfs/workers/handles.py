"""The deciding process's handles to the fork server and to each worker process."""

import os
import pickle
import signal
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from snapfs.errors import SnapfsError
from snapfs.restore.linux import deadlines, syscalls
from snapfs.telemetry import trace
from snapfs.version import __version__
from snapfs.workers.job import LINES, Greeting, NoWorker, Order, Reply, Setup

# How long to wait for a killed process to be gone. One that is stuck in the kernel takes longer.
EXIT_SECONDS = 2.0


class Line:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.replies = open(end.fileno(), "rb", closefd=False)  # noqa: SIM115

    def ask(self, order: Order, fds: Sequence[int], on_report: Callable[[Any], None]) -> Reply:
        """Send an order, pass on its reports, and return its last reply.

        The line ends only once every thread of the worker has, so after `NoWorker` nothing can
        still write to the job's part of the arena.
        """
        data = b"\0" + pickle.dumps(order)  # The first byte carries the descriptors.
        try:
            if (sent := _send(self.socket, data, fds)) < len(data):
                self.socket.sendall(memoryview(data)[sent:], socket.MSG_NOSIGNAL)
        except OSError as error:
            raise NoWorker from error
        while True:
            try:
                reply: Reply = pickle.load(self.replies)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                raise NoWorker from error
            for name, amount in reply.counts.items():
                trace.count(name, amount)
            for span in reply.spans:
                for listener in tuple(trace.listeners):
                    listener(span)
            if reply.kind != "report":
                return reply
            on_report(reply.value)

    def close_when_ended(self) -> None:
        """Wait until a killed worker can no longer write to the arena."""
        with self.socket, suppress(OSError):
            self.socket.settimeout(EXIT_SECONDS)
            while self.socket.recv(1 << 16):
                pass


class Worker:
    def __init__(self, number: int, lines: list[Line]) -> None:
        self.number = number
        self.idle = lines  # The pool's lock guards this.
        self._pidfd = -1
        self._killing = threading.Lock()
        self._watchdog: deadlines.Watchdog | None = None

    def await_greeting(self, timeout: float) -> bool:
        """Say whether it has started within that time. Raise if it never will."""
        if not syscalls.readable([self.idle[0].socket.fileno()], timeout):
            return False
        hello: Greeting = pickle.load(self.idle[0].replies)
        if hello.version != __version__:
            raise SnapfsError(f"snapfs was upgraded to {hello.version} while it was running.")
        self._pidfd = syscalls.pidfd_open(hello.pid)
        self._watchdog = deadlines.Watchdog("a worker process", lambda: [hello.pid])
        return True

    def is_alive(self) -> bool:
        """Raise `StalledError` if it has stalled. Call this a few times a second."""
        with self._killing:
            if self._pidfd < 0 or syscalls.readable([self._pidfd], 0):
                return False
        assert self._watchdog
        self._watchdog.check()
        return True

    def close_idle(self) -> None:
        lines, self.idle = self.idle, []
        for line in lines:
            line.socket.close()

    def kill(self) -> None:
        """Kill it, once the pool no longer lists it. A busy line is closed by its caller."""
        with self._killing:
            if self._pidfd >= 0:
                with suppress(ProcessLookupError):
                    syscalls.pidfd_send_signal(self._pidfd, signal.SIGKILL)
                os.close(self._pidfd)
                self._pidfd = -1
            self.close_idle()


class ForkServer:
    def __init__(self, setup: Setup, arena_fd: int) -> None:
        from snapfs.gpu.driver import python  # It loads `subprocess`, which is slow.

        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, open(os.devnull, "wb") as null, ExitStack() as undo:
            undo.enter_context(self._control)
            _send(self._control, pickle.dumps(setup), [arena_fd])
            self._process = python("snapfs.workers.process", stdin=theirs, stdout=null, stderr=null)
            self._exited = syscalls.pidfd_open(self._process.pid)
            undo.pop_all()
        self._has_forked = False

    def fork(self, numbers: Sequence[int], cancelled: threading.Event) -> list[Worker]:
        """Return a running worker for each number, or none if `cancelled` is set first."""
        with ExitStack() as undo:
            workers = [Worker(number, []) for number in numbers]
            for worker in workers:
                undo.callback(worker.kill)
                with ExitStack() as theirs:
                    fds = []
                    for _ in range(LINES):
                        ours, other = socket.socketpair()
                        ours.setblocking(True)  # The program may have set a default timeout.
                        other.setblocking(True)
                        worker.idle.append(Line(ours))
                        fds.append(theirs.enter_context(other).fileno())
                    _send(self._control, b"%d" % worker.number, fds)
            watchdog = deadlines.Watchdog("the fork server", deadlines.trees(self._process.pid))
            for worker in workers:
                while not worker.await_greeting(deadlines.INTERVAL / 20):
                    if cancelled.is_set():
                        return []
                    watchdog.check()
                self._has_forked = True
            undo.pop_all()
        return workers

    def close(self) -> None:
        """End the server and its workers. It reaps them, so it gets a moment to do that itself."""
        with self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # A fork of this process may hold a copy.
        if not (self._has_forked and syscalls.readable([self._exited], EXIT_SECONDS)):
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        if syscalls.readable([self._exited], EXIT_SECONDS):
            self._process.wait()
        else:
            deadlines.abandon(self._process)
        os.close(self._exited)


def _send(channel: socket.socket, data: bytes, fds: Sequence[int]) -> int:
    """Like `socket.send_fds`, which ignores its flags and so could raise SIGPIPE."""
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds)
    return channel.sendmsg([data], [rights] if fds else [], socket.MSG_NOSIGNAL)
