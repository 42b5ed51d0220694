"""The caller's side of a start: launch a supervisor, and follow its events."""

import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from snapfs import launcher
from snapfs.crypto.secrets import obtain_key, refuse_shared
from snapfs.errors import FilteredExitError, SnapfsError, StoppedError, UsageError
from snapfs.replicas import main, messages
from snapfs.replicas.failures import explained, require_root
from snapfs.replicas.messages import Announcement, Ended, Launch
from snapfs.restore import registry
from snapfs.restore.errors import RestoreError, StalledError
from snapfs.restore.linux import deadlines, oom
from snapfs.restore.plan import Plan
from snapfs.results import Started
from snapfs.settings import Settings

if TYPE_CHECKING:
    from snapfs.replicas.replay import Replay

PASSED_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2),
)

# How long a caller that gives up waits for the supervisor to clean up. It exceeds a stop's grace.
CLEAN_UP_TIMEOUT = 30.0

_NAME = "the replica's supervisor"
_BLOCK = 1 << 16

AnyLaunch = TypeVar("AnyLaunch", bound=Launch)


def launch(settings: Settings, plan: Plan) -> "Launched":
    """Return once the replica has started. After a failure nothing of it is left."""
    return launch_with(main.supervise, Launch(settings=settings, plan=plan))


def launch_with(
    supervise: Callable[[AnyLaunch, list[int]], None],
    request: AnyLaunch,
    replay: "Replay | None" = None,
    more_fds: Sequence[int] = (),
) -> "Launched":
    """Do as `launch`, with a function that adds steps of its own and calls `main.supervise`.

    With `replay`, a workload in the foreground gets its input from there. `supervise` gets
    `more_fds` after the usual descriptors.
    """
    plan = request.plan
    _check(plan)
    require_root("starting a replica")
    refuse_shared(request.settings, (volume.source for volume in plan.volumes))
    if plan.source:
        obtain_key(request.settings)
    with explained():
        deadlines.stall_seconds()  # A bad value is refused while there is nothing to clean up.
        ours, its = socket.socketpair()
        launched = Launched(ours, plan.detach)
        try:
            with its:
                streams = () if plan.detach else (replay.open() if replay else 0, 1, 2)
                launcher.launch(supervise, request, [its.fileno(), *streams, *more_fds], _NAME)
            if replay:
                replay.forward()
            # A cold start runs, and takes signals, long before it counts as started.
            if not plan.is_restore and not plan.detach:
                launched.pass_signals()
            launched.await_start()
            if not plan.detach:
                launched.pass_signals()
        except BaseException as error:
            launched.__exit__(type(error))
            raise
    return launched


def working_directory() -> str:
    """Return this process's working directory for a plan."""
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted and has no name, but a child inherits it.
        return os.curdir


def _check(plan: Plan) -> None:
    if plan.ready is not None:
        from snapfs.restore import ready

        try:
            ready.parse(plan.ready)
        except RestoreError as error:
            raise UsageError(str(error)) from None


class Launched:
    """A replica that has started. Leaving the block stops it, unless it is detached."""

    started: Started
    first_snapshot: str | None  # The id of the snapshot that a cold start has stored.
    reason: str | None  # Why a service's start was cold.

    def __init__(self, channel: socket.socket, detach: bool) -> None:
        self._channel = channel
        self._unread = b""
        self._supervisor: list[int] = []  # Its pid, once it has sent that.
        self._folder: str | None = None
        self._detach = detach
        self._has_signalled = False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        with suppress(OSError), self._channel:
            if self._detach and failure is None:
                self._send(messages.DETACH)
                return
            self._channel.shutdown(socket.SHUT_WR)
            self._channel.settimeout(CLEAN_UP_TIMEOUT)
            while failure is not StalledError and self._channel.recv(_BLOCK):
                pass

    def await_start(self) -> None:
        try:
            event = self._receive(deadlines.Watchdog(_NAME, lambda: self._supervisor))
        except FilteredExitError as error:
            if self._has_signalled:  # The signal came too late for the supervisor to know of it.
                raise StoppedError(str(error)) from None
            raise
        assert isinstance(event, Announcement)
        self.started, self.first_snapshot = event.started, event.first_snapshot
        self.reason = event.reason

    def wait(self) -> int | None:
        """Return the workload's status, as a shell gives it, once it has ended."""
        event = self._receive()
        assert isinstance(event, Ended)
        return event.status

    def pass_signals(self) -> None:
        """From now until the block ends, pass this process's signals on to the workload."""
        with suppress(ValueError):  # Only the main thread can set handlers.
            for number in PASSED_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under nohup.
                    self._handlers.setdefault(number, signal.signal(number, self._send))

    def _receive(self, watchdog: deadlines.Watchdog | None = None) -> Announcement | Ended:
        """Handle events up to the replica's start or end. Raise the error that it ended with."""
        while line := self._read_line(watchdog):
            match event := messages.receive(line):
                case messages.Hello():
                    self._supervisor = [event.pid]
                case messages.Registered():
                    self._folder = event.folder
                case Announcement() | Ended():
                    return event
        reason = registry.why_lost(self._folder) if self._folder else registry.SUPERVISOR_KILLED
        raise SnapfsError(f"the replica was ended: {oom.with_way_out(reason)}")

    def _read_line(self, watchdog: deadlines.Watchdog | None) -> bytes:
        while b"\n" not in self._unread:
            if watchdog:
                watchdog.readable(self._channel.fileno())
            try:
                data = self._channel.recv(_BLOCK)
            except ConnectionResetError:  # The supervisor died before it read one of our signals.
                return b""
            if not data:
                return b""
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def _send(self, number: int, _: object = None) -> None:
        self._has_signalled |= number != messages.DETACH
        with suppress(OSError):
            self._channel.send(bytes([number]), socket.MSG_NOSIGNAL)
