"""Making room in the cache, so that its limit holds across processes.

A data file gets its full length when it is created, and counts with that length from then on. One
small file, the ledger, has the sum of the lengths, and says how far the files that are being filled
are taken. A lost ledger is counted again. An eviction removes whole files, the least recently used
first.

All writers share the ledger's lock, so nothing that waits for another write may be done under it.
That includes changing the length of a file that is in use.
"""

import fcntl
import os
import struct
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from typing import Any, NamedTuple

from snapfs.cache.folder import Folder, data_file
from snapfs.chunker.ids import ID_SIZE, chunk_id

# A full cache has about this many data files, so an eviction has few to look at, and drops little.
FILES = 512
MAX_FILE = 1 << 30
# An eviction frees this share of the limit beyond what is needed, so that few writes make one.
SLACK = 1 / 32
# A filesystem runs the writes to one file in turn. So this many files are filled at once.
LANES = 16
# Seconds to wait for the lock. An eviction takes less, so a holder that takes longer is stopped.
LOCK_WAIT = 5.0
USUAL_WAIT = 0.1
BLOCK = 4096

_LEDGER = struct.Struct("<Q" + "8sQ" * LANES)


class Reservation(NamedTuple):
    file: bytes
    fd: int
    offset: int
    items: int  # How many of the items fit.


class Ledger:
    def __init__(self, folder: Folder, limit: int, lane: int) -> None:
        self._folder, self._limit, self._lane = folder, limit, lane % LANES
        self._is_stuck = False

    def reserve(
        self, sizes: Sequence[int], index_size: int, stack: ExitStack, on_delay: Callable[[], None]
    ) -> Reservation:
        """Return room for at least the first of some items, given what the index will take up.

        `stack` closes the files. That includes evicted ones, so the slow freeing of their blocks
        happens outside the lock.
        """
        ends, at = list(accumulate(sizes)), 1 + 2 * self._lane
        with self._opened() as ledger:
            self._lock(ledger, on_delay)
            fields, is_whole = _load(ledger)
            used, (file, offset), count = fields[0], fields[at : at + 2], 0
            most = self._room(index_size)
            with suppress(OSError):
                if used <= most:
                    stack.callback(os.close, fd := self._folder.open(data_file(file), os.O_RDWR))
                    count = bisect_right(ends, os.fstat(fd).st_size - offset)
            if not count:
                length = on_disk(max(min(self._limit // FILES, MAX_FILE), ends[-1]))
                if not is_whole or used + length > most:
                    used = self._evict(most - length, stack)
                file, offset, count, used = os.urandom(8), 0, len(ends), used + length
            fields[0], fields[at : at + 2] = used, (file, offset + ends[count - 1])
            _save(ledger, fields)
            if not offset:
                stack.callback(os.close, fd := self._folder.create(data_file(file)))
                os.ftruncate(fd, length)
            return Reservation(file, fd, offset, count)

    def trim(self, index_size: int, stack: ExitStack, on_delay: Callable[[], None]) -> None:
        """Evict if the index has grown into the room of the data files.

        A reservation allows only for its own keys, and other writers add theirs at the same time.
        So each writer calls this after its own, and the last of them sees the index's true size.
        """
        most = self._room(index_size)
        with self._opened() as ledger:
            if _load(ledger)[0][0] > most:
                self._lock(ledger, on_delay)
                fields, _ = _load(ledger)
                _save(ledger, [self._evict(most, stack), *fields[1:]])

    def _room(self, index_size: int) -> int:
        """Return what the limit leaves for the data files, after the index and the ledger."""
        return self._limit - index_size - BLOCK

    @contextmanager
    def _opened(self) -> Iterator[int]:
        ledger = self._folder.create("ledger")
        try:
            yield ledger
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # A forked child may share the descriptor.
            os.close(ledger)

    def _lock(self, ledger: int, on_delay: Callable[[], None]) -> None:
        began, pause = time.monotonic(), 0.0001
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._is_stuck = False
                return
            if self._is_stuck or (waited := time.monotonic() - began) > LOCK_WAIT:
                self._is_stuck = True
                raise TimeoutError("another process holds its lock, and seems to be stopped")
            if waited > USUAL_WAIT:
                on_delay()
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
            # More would only be needed after a change of the limit.
            if count < 2 * FILES * SLACK:
                with suppress(OSError):
                    stack.callback(os.close, self._folder.open(name))
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(self._folder.path(name))
            used -= size
            if used <= most - self._limit * SLACK:
                break
        return used


def _load(ledger: int) -> tuple[list[Any], bool]:
    """Return the ledger's fields, and whether it is whole. If it isn't, they are all zero."""
    text = os.pread(ledger, _LEDGER.size + ID_SIZE, 0)
    is_whole = chunk_id(text[: _LEDGER.size]) == text[_LEDGER.size :]
    return list(_LEDGER.unpack_from(text if is_whole else bytes(_LEDGER.size))), is_whole


def _save(ledger: int, fields: list[Any]) -> None:
    text = _LEDGER.pack(*fields)
    os.pwrite(ledger, text + chunk_id(text), 0)


def on_disk(size: int) -> int:
    return size + -size % BLOCK
