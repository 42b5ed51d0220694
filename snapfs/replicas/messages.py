"""The messages between a replica's supervisor and other processes, under `snapfs.protocol`.

The caller passes a `Launch` to the new supervisor, and one socket joins the two from then on. The
supervisor sends an `Event` a line. The caller sends single bytes: a signal's number, or `DETACH`.
If the socket closes without `DETACH`, the caller is gone, and the replica is stopped.

A later command can send a `ControlRequest` to the supervisor's socket, and gets an `Outcome`.

A service's process speaks the same protocol, to its own caller and on its own socket.
"""

import logging
import os
import time
from typing import Literal, Self

from msgspec import Struct, field

from snapfs import protocol
from snapfs.errors import SnapfsError
from snapfs.protocol import Outcome
from snapfs.restore.plan import Plan
from snapfs.results import Started
from snapfs.settings import Settings

log = logging.getLogger(__name__)

DETACH = 0


class Launch(Struct, kw_only=True):
    settings: Settings
    plan: Plan
    # When the caller began, on the clock of `time.monotonic`, which all processes share.
    began: float = field(default_factory=time.monotonic)
    caller_pid: int = field(default_factory=os.getpid)


class Hello(Struct, tag=True):
    """The first event. It lets the caller notice a supervisor that makes no progress."""

    pid: int


class Registered(Struct, tag=True):
    """The replica has its folder, where the guard notes why if the supervisor dies."""

    folder: str


class LogLine(Struct, tag=True):
    logger: str
    level: int
    text: str


class Announcement(Struct, tag=True):
    """The replica has started."""

    started: Started
    first_snapshot: str | None  # The id of the snapshot that a cold start has stored.
    reason: str | None = None  # From a service: why its start was cold.


class Ended(Outcome, tag=True):
    """The last event: the replica is gone, or it failed to start."""

    status: int | None = None  # The workload's exit status, as a shell gives it.

    @classmethod
    def after(cls, error: Exception, who: str) -> Self:
        """Report the error that ends a process. One that is no `SnapfsError` is a bug in `who`."""
        log.debug("where it happened:", exc_info=error)
        if not isinstance(error, SnapfsError):
            error = SnapfsError(f"{who} failed: {error!r}. `--log-level debug` shows where.")
        return cls.of(error)


Event = Hello | Registered | LogLine | Announcement | Ended


def receive(line: bytes) -> Event:
    """Decode an event. A log line is logged here, and the error of an end is raised."""
    event: Event = protocol.decode(line, Event)
    if isinstance(event, LogLine):
        logging.getLogger(event.logger).log(event.level, "%s", event.text)
    elif isinstance(event, Ended):
        event.check()
    return event


# "stop" ends the replica, "fill" brings in all of its memory, and "record" ends a recording.
# A service takes "stop", "replace", and "wake", which keeps it awake until the socket closes.
Action = Literal["stop", "fill", "record", "replace", "wake"]


class Arguments(Struct, omit_defaults=True):
    grace: float | None = None  # For "stop": the seconds between SIGTERM and SIGKILL.


class ControlRequest(Struct):
    request: Action
    arguments: Arguments
