"""Comparing a file on this worker with what a snapshot has noted about it."""

import errno
import fcntl
import os
import signal
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from blake3 import blake3

# These samples are enough to distinguish two models' weights, and reading them takes milliseconds
# however large the file is.
SAMPLES, SAMPLE_SIZE = 64, 16 << 10
# One start hashes at most this much of its data files, which takes about a tenth of a second.
HASHED_BYTES = 256 << 20
BLOCK_SIZE = 8 << 20  # Enough for BLAKE3 to use every core.
_TEXT_SAMPLE = 4096


@contextmanager
def opened(path: str) -> Iterator[int]:
    # Without O_NONBLOCK, a FIFO at that path would hang the open.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


def stamp(status: os.stat_result) -> str:
    """Return a value that changes whenever the file does, since no call can set a ctime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def sample(fd: int, size: int) -> int:
    checksum = 0
    for offset in range(0, size, max(size // SAMPLES, SAMPLE_SIZE)):
        checksum = zlib.crc32(os.pread(fd, SAMPLE_SIZE, offset), checksum)
    return checksum


def digest(fd: int, size: int | None = None) -> str:
    """Hash a file, or its first `size` bytes."""
    size = os.fstat(fd).st_size if size is None else size
    hasher = blake3(max_threads=blake3.AUTO if size > BLOCK_SIZE else 1)
    for offset in range(0, size, BLOCK_SIZE):
        hasher.update(os.pread(fd, min(BLOCK_SIZE, size - offset), offset))
    return hasher.hexdigest(16)


def is_elf(fd: int) -> bool:
    return os.pread(fd, 4, 0) == b"\x7fELF"


def is_text(fd: int) -> bool:
    """Tell whether a file's first and last bytes are those of text. An empty file counts."""
    ends = 0, max(os.fstat(fd).st_size - _TEXT_SAMPLE, 0)
    # A log that was truncated under its writer starts with a hole, and may quote a few zero bytes.
    samples = (os.pread(fd, _TEXT_SAMPLE, offset).lstrip(b"\0") for offset in ends)
    return all(data.count(0) <= 3 + len(data) // 100 for data in samples)


def is_in_use(fd: int) -> bool:
    """Tell whether anything but `fd` has the file open or mapped, in any namespace.

    The kernel grants a write lease only on a file that nobody else has open.
    """
    # An open by another process during the lease sends a signal, and SIGIO would end this one.
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN  # Any other error means that there are no leases.
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
