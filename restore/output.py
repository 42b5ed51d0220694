"""A workload's standard streams.

They are pipes, because CRIU can dump a pipe and a restore can attach a new one in its place. The
workload's output goes to the replica's log, and in the foreground to the caller as well.
"""

import os
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from snapfs.restore.linux import syscalls
from snapfs.restore.log import Log

# The wait for the end of a pipe is limited, because a process outside the replica may hold it open
# for ever. Reading the remaining output takes far less time than this.
DRAIN_TIMEOUT = 2.0
_PIPE_SIZE = 64 << 10


class Terminal(NamedTuple):
    """The pid and the standard streams of the process that runs a replica in the foreground."""

    pid: int
    stdin: int
    stdout: int
    stderr: int


class Output:
    def __init__(self, folder: str, terminal: Terminal | None = None) -> None:
        self._terminal = terminal
        self.log = Log(folder)
        self.stdin, self._feed = os.pipe()
        self._from_stdout, self.stdout = os.pipe()
        self._from_stderr, self.stderr = os.pipe()
        for pipe in (self.stdin, self.stdout, self.stderr):
            # The mode lets a workload that isn't root reopen a stream, for example as /dev/stderr.
            os.fchmod(pipe, 0o666)
        self._passing = 0  # How many writes are waiting for the caller to read.
        self._pumps: list[threading.Thread] = []

    def start(self) -> None:
        terminal = self._terminal
        targets = (terminal.stdout, terminal.stderr) if terminal else (None, None)
        for pair in zip((self._from_stdout, self._from_stderr), targets, strict=True):
            pump = threading.Thread(target=self._pump, args=pair, name="output", daemon=True)
            self._pumps.append(pump)
            pump.start()

    def pass_input(self, *, close_if_detached: bool) -> None:
        """Start forwarding the terminal's input to the workload.

        A detached replica has no terminal, and `close_if_detached` closes its input. Without that
        flag it stays open, since a restored workload may be in the middle of reading it.
        """
        if self._terminal:
            threading.Thread(target=self._pump_input, args=[self._terminal], daemon=True).start()
        elif close_if_detached:
            os.close(self._feed)

    def close(self) -> None:
        """Forward the remaining output after the workload ends, however slowly the caller reads."""
        os.close(self.stdout)
        os.close(self.stderr)
        for pump in self._pumps:
            pump.join(DRAIN_TIMEOUT)
            while pump.is_alive() and self._passing:
                pump.join(DRAIN_TIMEOUT)

    def _pump(self, pipe: int, target: int | None) -> None:
        # If the caller's reader goes away, the workload finds its own pipe broken, as in a shell.
        with suppress(OSError), open(pipe, "rb", buffering=0) as source:
            while data := source.read(_PIPE_SIZE):
                self.log.append(data)
                if target is not None:
                    self._passing += 1
                    try:
                        _write_all(target, data)
                    finally:
                        self._passing -= 1

    def _pump_input(self, terminal: Terminal) -> None:
        with suppress(OSError):
            while syscalls.readable([terminal.stdin]):
                if os.isatty(terminal.stdin) and _in_background(terminal.pid):
                    # The caller is a background job, so any typed input belongs to the shell.
                    time.sleep(0.1)
                elif data := os.read(terminal.stdin, _PIPE_SIZE):
                    _write_all(self._feed, data)
                else:
                    break
        os.close(self._feed)


def _write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # The caller's descriptor may be non-blocking.
            time.sleep(0.01)


def _in_background(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as file:
        _, _, group, _, _, foreground = file.read().rpartition(b")")[2].split()[:6]
    return foreground not in (group, b"-1")
