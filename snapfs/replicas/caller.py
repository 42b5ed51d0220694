"""The supervisor's side of the talk with whoever launched it. `launch` describes the messages."""

import json
import logging
import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from snapfs.errors import SnapfsError
from snapfs.replicas.launch import KEEP

# Whichever thread logs has to wait, and that may be one that answers page faults.
LOG_TIMEOUT = 1.0


class Caller(logging.Handler):
    """As a handler, it shows the caller what the supervisor logs."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        os.set_inheritable(fd, False)
        self._channel = socket.socket(fileno=fd)
        self._sending = threading.Lock()
        self._is_stalled = False

    def send(self, **message: object) -> None:
        with self._sending, suppress(OSError):
            self._channel.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def fail(self, error: SnapfsError) -> None:
        self.send(error=str(error), kind=type(error).__name__)

    def emit(self, record: logging.LogRecord) -> None:
        """A caller that has stopped reading misses messages, which the replica's log still has."""
        poller = select.poll()
        poller.register(self._channel, select.POLLOUT)
        self._is_stalled = not poller.poll(0 if self._is_stalled else LOG_TIMEOUT * 1000)
        if not self._is_stalled:
            self.send(log=self.format(record), logger=record.name, level=record.levelno)

    def listen(self, signal: Callable[[int], None], gone: Callable[[], None]) -> None:
        def run() -> None:
            with suppress(OSError):
                while data := self._channel.recv(1):
                    if data[0] == KEEP:
                        return
                    signal(data[0])
            gone()

        threading.Thread(target=run, name="caller", daemon=True).start()
