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

# The lower bound of the deadline. However short `retry_deadline` is, the program may need to start
# an interpreter and call STS itself.
LEAST_SECONDS = 10.0
# The deadline at a terminal, where the program may be waiting for a person to find an MFA code or
# to sign in.
TERMINAL_SECONDS = 300.0
# After the program times out, further runs fail at once for this long. Otherwise each request that
# was queued behind it would wait for the whole deadline again.
SHARED_FAILURE_SECONDS = 1.0
# The upper bound of the deadline. `poll` takes its timeout as a C int of milliseconds, which a long
# `retry_deadline` would overflow.
MAX_SECONDS = 86_400.0


class Finished(NamedTuple):
    """Stands in for a finished `Popen`, with only the members that botocore uses."""

    returncode: int
    output: tuple[bytes, bytes]

    def communicate(self) -> tuple[bytes, bytes]:
        return self.output


class CredentialProcess:
    def __init__(self, retry_deadline: float | None) -> None:
        self._deadline = deadline(retry_deadline)
        self._failure, self._failed_until = "", 0.0

    def run(self, command: list[str], **options: Any) -> Finished:
        """Run the program to its end.

        If it is overdue, kill it and its descendants, and raise `UnavailableError`.
        """
        if time.monotonic() < self._failed_until:
            raise UnavailableError(self._failure)
        with terminal() as has_terminal, subprocess.Popen(command, **options) as process:
            try:
                output = self._wait(process, has_terminal)
            finally:
                if process.poll() is None:
                    kill_tree(process.pid)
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


def deadline(retry_deadline: float | None) -> float:
    """Return how many seconds a program gets that has no terminal."""
    seconds = DEADLINE if retry_deadline is None else retry_deadline
    return min(max(seconds, LEAST_SECONDS), MAX_SECONDS)


@contextmanager
def terminal() -> Iterator[bool]:
    """Yield whether there is a terminal. If the block raises, restore the terminal's modes."""
    with ExitStack() as stack:
        try:
            tty = stack.enter_context(open("/dev/tty", "rb", buffering=0))
            modes = termios.tcgetattr(tty)
        except (OSError, termios.error):
            tty = None
        try:
            yield tty is not None or os.isatty(0)
        except BaseException:
            # A program that is killed at a password prompt leaves the terminal's echo off.
            with suppress(OSError, termios.error):
                if tty and os.tcgetpgrp(tty.fileno()) == os.getpgrp():
                    termios.tcsetattr(tty, termios.TCSANOW, modes)
            raise


def kill_tree(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        # Stop it first, so that it can't start a new child while its children are being killed.
        os.kill(pid, signal.SIGSTOP)
        with suppress(OSError):
            for child in processes.children(pid):
                kill_tree(child)
        os.kill(pid, signal.SIGKILL)
