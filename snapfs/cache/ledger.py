"""Making room in the cache, so that its limit holds across processes.

One small file, the ledger, counts the bytes of the data files and names those that are being
filled. While it holds the ledger's lock, a writer lengthens one of those by what it is about to
write. So the files' lengths include the writes that are in progress, and a lost ledger can be
counted again. An eviction removes whole files, the least recently used first.
"""

import fcntl
import os
import struct
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

from snapfs.cache.folder import Folder, data_file
from snapfs.chunker.ids import ID_SIZE, chunk_id

# A full cache has about this many data files, so an eviction has few to look at, and drops little.
FILES = 256
MAX_FILE = 1 << 30
# An eviction frees this share of the limit beyond what is needed, so that few writes make one.
SLACK = 1 / 32
# A filesystem runs the writes to one file in turn. So this many files are filled at once.
LANES = 16
# Seconds to wait for the lock. An eviction takes less, so a holder that takes longer is stopped.
LOCK_WAIT = 5.0
BLOCK = 4096

_LEDGER = struct.Struct("<Q" + "8s" * LANES)


class Reservation(NamedTuple):
    file: bytes
    fd: int
    offset: int


class Ledger:
    def __init__(self, folder: Folder, limit: int, lane: int) -> None:
        self._folder, self._limit, self._lane = folder, limit, lane % LANES
        self._is_stuck = False

    def reserve(self, size: int, index_size: int, stack: ExitStack) -> Reservation:
        """Return room for `size` bytes, given that the index will take up `index_size`.

        `stack` closes the files. That includes evicted ones, so the slow freeing of their blocks
        happens outside the lock.
        """
        ledger = self._folder.create("ledger")
        try:
            self._lock(ledger)
            text = os.pread(ledger, _LEDGER.size + ID_SIZE, 0)
            is_whole = chunk_id(text[: _LEDGER.size]) == text[_LEDGER.size :]
            used, *lanes = _LEDGER.unpack_from(text if is_whole else bytes(_LEDGER.size))
            most = self._limit - size - index_size - BLOCK
            if not is_whole or used > most:
                used = self._evict(most, stack)
            reserved = self._open(lanes[self._lane], stack)
            lanes[self._lane] = reserved.file
            text = _LEDGER.pack(used + size, *lanes)
            os.pwrite(ledger, text + chunk_id(text), 0)
            os.ftruncate(reserved.fd, reserved.offset + size)
            return reserved
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # A forked child may share the descriptor.
            os.close(ledger)

    def _open(self, file: bytes, stack: ExitStack) -> Reservation:
        """Return the end of a lane's file, or the start of a new one if that is full or gone."""
        with suppress(OSError):
            stack.callback(os.close, fd := self._folder.open(data_file(file), os.O_RDWR))
            if (end := os.fstat(fd).st_size) < min(self._limit // FILES, MAX_FILE):
                return Reservation(file, fd, end)
        stack.callback(os.close, fd := self._folder.create(data_file(file := os.urandom(8))))
        return Reservation(file, fd, 0)

    def _lock(self, ledger: int) -> None:
        deadline, pause = time.monotonic() + LOCK_WAIT, 0.0001
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._is_stuck = False
                return
            if self._is_stuck or time.monotonic() > deadline:
                self._is_stuck = True
                raise TimeoutError("another process holds its lock, and seems to be stopped")
            time.sleep(pause := min(pause * 2, 0.005))

    def _evict(self, most: int, stack: ExitStack) -> int:
        """Remove data files until they take up at most `most` bytes, and return what they take."""
        files = []
        for name in map(data_file, self._folder.data_files()):
            with suppress(FileNotFoundError):
                found = os.lstat(self._folder.path(name))
                files.append((found.st_mtime_ns, on_disk(found.st_size), name))
        used = sum(size for _, size, _ in files)
        if used <= most:
            return used
        for count, (_, size, name) in enumerate(sorted(files)):
            with suppress(OSError):
                if count < FILES // 16:  # More would only be needed after a change of the limit.
                    stack.callback(os.close, self._folder.open(name))
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(self._folder.path(name))
            used -= size
            if used <= most - self._limit * SLACK:
                break
        return used


def on_disk(size: int) -> int:
    return size + -size % BLOCK
