"""snapfs's lines in a container's log."""

import logging
import os

from snapfs.node import starts
from snapfs.settings import Settings
from snapfs.telemetry import logs

# This logger tells how the container started, so it is heard at every log level.
events = logging.getLogger("snapfs.container")


def configure(settings: Settings | None, fd: int) -> None:
    """Send this process's log to `fd`, which no child of ours inherits."""
    logs.configure(settings or Settings("", "", 0, ""))
    (handler,) = logging.getLogger().handlers
    assert isinstance(handler, logging.StreamHandler)
    handler.setStream(open(fd, "w", 1, errors="backslashreplace", closefd=False))  # noqa: SIM115
    handler.setLevel(logging.NOTSET)
    events.setLevel(logging.INFO)
    logging.raiseExceptions = False  # The engine may have closed the log.


def not_stored(settings: Settings, message: str, reason: str = "snapfs") -> None:
    """Say why a container leaves no snapshot, and count it, so that the log and metric agree."""
    events.warning("%s", message)
    starts.count(settings, "not-stored", reason)


def release(*fds: int) -> None:
    """Let go of a container's streams. The engine waits for their end once the container exits.

    They are replaced rather than closed, since other threads may still write to these numbers.
    """
    with open(os.devnull, "r+b") as null:
        for fd in fds:
            os.dup2(null.fileno(), fd, inheritable=False)
