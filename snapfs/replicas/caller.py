"""The supervisor's end of the socket to the process that launched it."""

import logging
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from snapfs import protocol
from snapfs.replicas.messages import DETACH, Event, LogLine

# The thread that logs has to wait for the caller, and it may be one that answers page faults.
LOG_TIMEOUT = 1.0


class Caller(logging.Handler):
    """As a logging handler, this passes the supervisor's log lines on to the caller."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._channel = socket.socket(fileno=fd)
        self._sending = threading.Lock()
        self._is_stalled = False

    def send(self, event: Event) -> None:
        with self._sending, suppress(OSError):
            self._channel.sendall(protocol.encode(event), socket.MSG_NOSIGNAL)

    def emit(self, record: logging.LogRecord) -> None:
        """A caller that has stopped reading misses lines, which the replica's log still has."""
        poller = select.poll()
        poller.register(self._channel, select.POLLOUT)
        self._is_stalled = not poller.poll(0 if self._is_stalled else LOG_TIMEOUT * 1000)
        if not self._is_stalled:
            self.send(LogLine(record.name, record.levelno, self.format(record)))

    def fileno(self) -> int:
        return self._channel.fileno()

    def receive(self) -> int | None:
        """Return a signal's number, `DETACH`, or None if the caller is gone."""
        with suppress(OSError):
            if data := self._channel.recv(1):
                return data[0]
        return None

    def listen(self, on_signal: Callable[[int], None], on_gone: Callable[[], None]) -> None:
        """Follow the caller on a thread, until it detaches or is gone."""

        def run() -> None:
            while (number := self.receive()) is not None:
                if number == DETACH:
                    return
                on_signal(number)
            on_gone()

        threading.Thread(target=run, name="caller", daemon=True).start()
