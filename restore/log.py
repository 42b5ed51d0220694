"""A replica's log file. A service and all of its replicas write to the same one."""

import fcntl
import os
import threading
from contextlib import suppress

# The log is rotated at this size and one older part is kept, so a replica can't fill the disk.
MAX_SIZE = 32 << 20
# An error shows this much of the log, which fits the traceback of a workload that died at its
# start.
TAIL_SIZE = 4096


def paths(folder: str) -> tuple[str, str]:
    """Return the older and the current part of a replica's log."""
    return os.path.join(folder, "log.1"), os.path.join(folder, "log")


class Log:
    """With `write` and `flush`, this can stand in for a text stream."""

    def __init__(self, folder: str) -> None:
        self._older, self._path = paths(folder)
        self.fd = self._open()
        self._start = os.fstat(self.fd).st_size  # What lies before is from earlier replicas.
        self._writing = threading.Lock()

    def append(self, data: bytes) -> None:
        with self._writing, suppress(OSError):  # A full disk must not stop the workload.
            if os.fstat(self.fd).st_size > MAX_SIZE:
                self._rotate()
            os.write(self.fd, data)

    def write(self, text: str) -> None:
        self.append(text.encode(errors="backslashreplace"))

    def flush(self) -> None:
        """Nothing is buffered."""

    def tail(self) -> str:
        """Return the last lines that were written since the log was opened."""
        start = max(os.fstat(self.fd).st_size - TAIL_SIZE, self._start)
        text = os.pread(self.fd, TAIL_SIZE, start).decode(errors="replace")
        return (text.partition("\n")[2] if start > self._start else text).rstrip()

    def _rotate(self) -> None:
        # Each writer finds the file full in turn, and only the first may rename it.
        fcntl.lockf(self.fd, fcntl.LOCK_EX)
        try:
            if os.path.samestat(os.fstat(self.fd), os.stat(self._path)):
                os.replace(self._path, self._older)
            fresh = self._open()
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)
        # The descriptor keeps its number, because the guard writes to that number too.
        os.dup2(fresh, self.fd, inheritable=False)
        os.close(fresh)
        self._start = 0

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
