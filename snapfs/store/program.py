"""Runs a profile's `credential_process` under a deadline, which botocore doesn't give it.

The program stays in snapfs's process group, since only there can it prompt at the terminal.
"""

import logging
import os
import signal
import subprocess
import termios
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from snapfs.errors import UnavailableError
from snapfs.restore.linux import processes
from snapfs.store.retry import DEADLINE

log = logging.getLogger(__name__)

# A program may start an interpreter and call STS itself, however short `retry_deadline` is.
LEAST_SECONDS = 10.0
# At a terminal, the program may be waiting for a person to find an MFA code or to sign in.
TERMINAL_SECONDS = 300.0
# Requests that queued behind an overdue program fail with it, or each would wait as long again.
SHARED_FAILURE_SECONDS = 1.0
# `poll` takes its timeout as a C int of milliseconds, and `retry_deadline` may be longer.
MOST_SECONDS = 86_400.0


class Finished(NamedTuple):
    """As much of a `Popen` as botocore uses."""

    returncode: int
    output: tuple[bytes, bytes]

    def communicate(self) -> tuple[bytes, bytes]:
        return self.output


class Program:
    def __init__(self, retry_deadline: float | None) -> None:
        seconds = DEADLINE if retry_deadline is None else retry_deadline
        self._deadline = min(max(seconds, LEAST_SECONDS), MOST_SECONDS)
        self._failure, self._failed_until = "", 0.0

    def run(self, command: list[str], **options: Any) -> Finished:
        """Raise `UnavailableError` if the program is overdue, and kill it with its descendants."""
        if time.monotonic() < self._failed_until:
            raise UnavailableError(self._failure)
        with _terminal() as has_terminal, subprocess.Popen(command, **options) as process:
            try:
                output = self._wait(process, has_terminal)
            finally:
                if process.poll() is None:
                    _kill_tree(process.pid)
        return Finished(process.returncode, output)

    def _wait(self, process: subprocess.Popen[bytes], has_terminal: bool) -> tuple[bytes, bytes]:
        seconds = self._deadline
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=seconds)
        if has_terminal and seconds < TERMINAL_SECONDS:
            log.warning("still waiting for the AWS profile's credential_process")
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=TERMINAL_SECONDS - seconds)
            seconds = TERMINAL_SECONDS
        self._failure = (
            "can't get AWS credentials: the profile's credential_process didn't finish in "
            f"{seconds:g} s. Run it by hand to see why, or wait longer with SNAPFS_RETRY_DEADLINE."
        )
        self._failed_until = time.monotonic() + SHARED_FAILURE_SECONDS
        raise UnavailableError(self._failure)


@contextmanager
def _terminal() -> Iterator[bool]:
    """Tell whether there is a terminal. If the block fails, put the terminal's modes back."""
    with ExitStack() as stack:
        try:
            terminal = stack.enter_context(open("/dev/tty", "rb", buffering=0))
            modes = termios.tcgetattr(terminal)
        except (OSError, termios.error):
            terminal = None
        try:
            yield terminal is not None or os.isatty(0)
        except BaseException:
            # A program that is killed at its prompt leaves the echo off.
            with suppress(OSError, termios.error):
                if terminal and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                    termios.tcsetattr(terminal, termios.TCSANOW, modes)
            raise


def _kill_tree(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGSTOP)  # It must start no child while its children are killed.
        with suppress(OSError):
            for child in processes.children(pid):
                _kill_tree(child)
        os.kill(pid, signal.SIGKILL)
