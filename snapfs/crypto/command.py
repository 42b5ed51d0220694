"""Running `key_command`. No message shows the command or its stdout: either may hold a secret."""

import os
import subprocess
import time

from snapfs.errors import LockedError
from snapfs.restore.linux import syscalls
from snapfs.store import program
from snapfs.telemetry.logs import redact
from snapfs.text import printable

# A key has about a hundred bytes.
MAX_OUTPUT = 64 << 10
# How much of the end of the command's stderr is shown.
SHOWN = 300
# How often to look whether the command has ended, since a child may keep its pipes open.
POLL_SECONDS = 0.02

_TRY = "Run it by hand to see why."


def output(command: str, retry_deadline: float | None) -> str:
    """Return what the command prints. It can prompt at /dev/tty, but doesn't get our stdin."""
    pipes = subprocess.PIPE
    try:
        with (
            program.terminal() as has_terminal,
            subprocess.Popen(
                ["/bin/sh", "-c", command], stdin=subprocess.DEVNULL, stdout=pipes, stderr=pipes
            ) as process,
        ):
            seconds = program.deadline(retry_deadline)
            try:
                out, errors = _read(process, max(seconds, has_terminal * program.TERMINAL_SECONDS))
            finally:
                if process.poll() is None:
                    program.kill_tree(process.pid)
    except OSError as error:
        raise LockedError(f"can't run key_command: {error.strerror}. {_TRY}") from None
    if status := process.returncode:
        ended = f"failed with status {status}" if status > 0 else f"was killed by signal {-status}"
        raise LockedError(f"key_command {ended}{_stderr_tail(errors)}. {_TRY}")
    return out.decode(errors="replace")


def _stderr_tail(errors: bytes) -> str:
    text = " ".join(redact(errors.decode(errors="replace")).split())
    return f" ({printable(text[-SHOWN:])})" if text else ""


def _read(process: subprocess.Popen[bytes], seconds: float) -> list[bytes]:
    """Wait for the process to end, and return its stdout and its stderr."""
    texts = {pipe.fileno(): b"" for pipe in (process.stdout, process.stderr) if pipe}
    open_pipes, deadline = set(texts), time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if not open_pipes:
            try:
                process.wait(left)
            except subprocess.TimeoutExpired:
                break
        has_ended = process.poll() is not None
        ready = syscalls.readable(open_pipes, 0 if has_ended else POLL_SECONDS)
        if has_ended and not ready:
            return list(texts.values())
        for fd in ready:
            texts[fd] += (data := os.read(fd, MAX_OUTPUT))
            if not data:
                open_pipes.remove(fd)
            if len(texts[fd]) > MAX_OUTPUT:
                raise LockedError("key_command printed over 64 KiB. It must print only the key.")
    _, errors = texts.values()
    raise LockedError(
        f"key_command didn't finish in {seconds:g} s{_stderr_tail(errors)}. Run it by hand to see "
        "why, or wait longer with SNAPFS_RETRY_DEADLINE."
    )
