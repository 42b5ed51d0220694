"""Starting a replica's supervisor, and the caller's side of the talk with it.

The supervisor is nobody's child and has a session of its own, so a detached replica outlives its
caller. One socket joins the two. The supervisor sends lines of JSON: its pid and its folder, log
records, then the start or a failure, then the end. The caller sends signal numbers, and `KEEP` to
detach. If the socket closes without `KEEP`, the caller is gone, and the replica is stopped.
"""

import fcntl
import json
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn, Self

from snapfs import errors
from snapfs.errors import SnapfsError, UsageError
from snapfs.forking import may_fork
from snapfs.replicas.failures import explained, require_root
from snapfs.restore import records
from snapfs.restore.errors import RestoreError, StalledError
from snapfs.restore.linux import deadlines, oom, syscalls
from snapfs.restore.plan import Plan
from snapfs.restore.records import Record
from snapfs.results import Started
from snapfs.settings import Settings

KEEP = 0
PASSED_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2),
)

# How long a caller that gives up waits for the supervisor to clean up: past the grace of a stop.
CLEAN_UP_TIMEOUT = 30.0

_BLOCK = 1 << 16
_SPAWNED = (
    "import pickle, sys; sys.path[:], call = pickle.load(open(int(sys.argv[1]), 'rb'));"
    "from snapfs.replicas.supervise import main; main(*pickle.loads(call))"
)


class Launched:
    """A replica that has started. Leaving the block stops it, unless it is detached."""

    started: Started
    record: Record

    def __init__(self, channel: socket.socket, detach: bool) -> None:
        self._channel = channel
        self._unread = b""
        self._supervisor: list[int] = []  # Its pid, once it has told that.
        self._folder: str | None = None
        self._detach = detach
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        with suppress(OSError), self._channel:
            if self._detach and failure is None:
                self._send(KEEP)
                return
            self._channel.shutdown(socket.SHUT_WR)
            self._channel.settimeout(CLEAN_UP_TIMEOUT)
            while failure is not StalledError and self._channel.recv(_BLOCK):
                pass

    def wait(self) -> int:
        """Return the workload's status, as a shell gives it, once it has ended."""
        status: int = self._receive()["status"]
        return status

    def await_start(self) -> None:
        watchdog = deadlines.Watchdog("the replica's supervisor", lambda: self._supervisor)
        message = self._receive(watchdog)
        self.started, self.record = message["started"], message["record"]

    def _receive(self, watchdog: deadlines.Watchdog | None = None) -> dict[str, Any]:
        while line := self._read_line(watchdog):
            message: dict[str, Any] = json.loads(line)
            if "error" in message:
                raise getattr(errors, message["kind"], SnapfsError)(message["error"])
            if "supervisor" in message:
                self._supervisor = [message["supervisor"]]
            elif "folder" in message:
                self._folder = message["folder"]
            elif "log" in message:
                logging.getLogger(message["logger"]).log(message["level"], "%s", message["log"])
            else:
                return message
        reason = records.why_lost(self._folder) if self._folder else records.SUPERVISOR_KILLED
        raise SnapfsError(f"the replica was ended: {oom.with_way_out(reason)}")

    def _read_line(self, watchdog: deadlines.Watchdog | None) -> bytes:
        while b"\n" not in self._unread:
            if watchdog:
                watchdog.readable(self._channel.fileno())
            try:
                data = self._channel.recv(_BLOCK)
            except ConnectionResetError:  # It died with a signal of ours still unread.
                return b""
            if not data:
                return b""
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def pass_signals(self) -> None:
        """From now until the block ends, this process's signals are the workload's."""
        with suppress(ValueError):  # Only the main thread gets signals.
            for number in PASSED_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under nohup.
                    self._handlers.setdefault(number, signal.signal(number, self._send))

    def _send(self, number: int, _: object = None) -> None:
        with suppress(OSError):
            self._channel.send(bytes([number]), socket.MSG_NOSIGNAL)


def launch(settings: Settings, plan: Plan) -> Launched:
    """Return once the replica has started. After a failure nothing of it is left."""
    _check(plan)
    require_root("starting a replica")
    began = time.monotonic()
    with explained():
        deadlines.stall_seconds()  # A bad value is refused while there is nothing to clean up.
        ours, its = socket.socketpair()
        launched = Launched(ours, plan.detach)
        try:
            with its:
                _start(settings, plan, its, began)
            # A cold start runs, and takes signals, long before it counts as started.
            if plan.command is not None and not plan.detach:
                launched.pass_signals()
            launched.await_start()
            if not plan.detach:
                launched.pass_signals()
        except BaseException as error:
            launched.__exit__(type(error))
            raise
    return launched


def _check(plan: Plan) -> None:
    if any(not name or "=" in name or "\0" in name + value for name, value in plan.env.items()):
        raise UsageError("a variable needs a name without '=', and can't hold a NUL character.")
    if plan.ready is not None:
        from snapfs.restore import ready

        try:
            ready.parse(plan.ready)
        except RestoreError as error:
            raise UsageError(str(error)) from None


def _start(settings: Settings, plan: Plan, channel: socket.socket, began: float) -> None:
    fds = [_above_standard(fd) for fd in (channel.fileno(), *(() if plan.detach else range(3)))]
    arguments = settings, plan, began, os.getpid(), fds
    try:
        if not may_fork():
            _spawn(arguments, fds)
        elif child := os.fork():
            deadlines.reap(child, "the replica's supervisor")
        else:
            _forked(arguments)
    finally:
        for fd in fds:
            os.close(fd)


def _above_standard(fd: int) -> int:
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    except OSError:  # A standard stream that is closed.
        with open(os.devnull, "r+b") as null:
            return fcntl.fcntl(null, fcntl.F_DUPFD_CLOEXEC, 3)


def _forked(arguments: tuple[Any, ...]) -> NoReturn:
    try:
        from snapfs.replicas.supervise import main

        main(*arguments)
    finally:
        os._exit(1)


def _spawn(arguments: tuple[Any, ...], fds: list[int]) -> None:
    import pickle
    import subprocess

    with open(syscalls.memfd_create("plan"), "w+b") as file:
        pickle.dump((sys.path, pickle.dumps(arguments)), file)
        file.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _SPAWNED, str(file.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[file.fileno(), *fds],
        )
        deadlines.wait(child, "the replica's supervisor")
