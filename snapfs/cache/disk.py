"""The disk cache: one file of plain bytes for each chunk, shared by all processes on a worker.

Nothing in it is trusted or needed. Files are written in place, with no rename and no sync,
because whoever reads one checks it. Any failure here is a miss.

One small file counts the bytes in use, so that the size limit holds across processes. While it
holds that file's lock, a writer adds what it is about to write and creates its files at their full
length. So an eviction's scan also counts the writes that are in progress.
"""

import fcntl
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress

from snapfs.chunker.ids import Bytes, chunk_id

log = logging.getLogger(__name__)

# An eviction has to scan every file. To make that rare, it frees all but this share of the limit.
EVICT_TO = 0.8

# Seconds to wait for the lock. An eviction takes less, so a holder that takes longer is stopped.
LOCK_WAIT = 5.0

_BLOCK = 4096
_SMALL = 1 << 20  # Allocating this much for a read costs less than asking for the size.


class DiskCache:
    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._files = os.path.join(folder, "chunks")
        self._limit = limit
        self._warned = False
        self._stuck = False

    def has(self, id: bytes) -> bool:
        """Say cheaply whether a chunk seems to be here."""
        return os.access(self._path(id), os.R_OK)

    def chunk(self, id: bytes, size: int) -> bytes | None:
        """Return a chunk that matches its id, or None."""
        data = self.read(id, size)
        if data is None or chunk_id(data) == id:
            return data
        with suppress(OSError):
            os.unlink(self._path(id))
        return None

    def read(self, key: bytes, limit: int) -> bytes | None:
        """Return what is under a key, unchecked."""
        try:
            fd = os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK)
            try:
                data = os.read(fd, limit if limit <= _SMALL else min(limit, os.fstat(fd).st_size))
                os.utime(fd)  # An eviction removes the files with the oldest times first.
                return data
            finally:
                os.close(fd)
        except OSError:
            return None

    def tally(self, sizes: Mapping[bytes, int]) -> tuple[int, int]:
        """Return the room that these keys need, and how much of it is for those that aren't here.

        This also marks each key as recently used, in the given order.
        """
        missing = (size for key, size in sizes.items() if self.read(key, 1) is None)
        return sum(map(_on_disk, sizes.values())), sum(map(_on_disk, missing))

    def write(self, items: Sequence[tuple[bytes, Bytes]]) -> None:
        """Keep each (key, data), as far as the limit and the disk allow."""
        needed = sum(_on_disk(len(data)) for _, data in items)
        if not items or needed > self._limit:
            return
        try:
            with ExitStack() as stack:
                files = self._reserve(items, needed, stack)
                for fd, (_, data) in zip(files, items, strict=True):
                    if os.write(fd, data) < len(data):
                        raise OSError("the disk is full")
        except OSError as error:
            for key, _ in items:
                with suppress(OSError):
                    os.unlink(self._path(key))
            if not self._warned:
                self._warned = True
                log.warning("can't write to the cache in %s, so reads go on without it: %s",
                            self._folder, error.strerror or error)  # fmt: skip

    def _reserve(
        self, items: Sequence[tuple[bytes, Bytes]], needed: int, stack: ExitStack
    ) -> list[int]:
        # The counter lies inside the folder that it counts, so deleting the folder resets it.
        usage = self._create(os.path.join(self._files, "usage"))
        try:
            self._lock(usage)
            text = os.pread(usage, 21, 0)
            used = int(text) if len(text) == 20 and text.isdigit() else None
            if used is None or used + needed > self._limit:
                used = self._evict(needed)
                os.ftruncate(usage, 20)
            os.pwrite(usage, b"%020d" % (used + needed), 0)
            files = []
            for key, data in items:
                files.append(self._create(self._path(key)))
                stack.callback(os.close, files[-1])
                os.ftruncate(files[-1], len(data))
            return files
        finally:
            fcntl.flock(usage, fcntl.LOCK_UN)  # A forked child may share the descriptor.
            os.close(usage)

    def _lock(self, usage: int) -> None:
        deadline, pause = time.monotonic() + LOCK_WAIT, 0.0002
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(usage, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._stuck = False
                return
            if self._stuck or time.monotonic() > deadline:
                self._stuck = True
                raise TimeoutError("another process holds its lock, and seems to be stopped")
            time.sleep(pause := min(pause * 2, 0.01))

    def _evict(self, needed: int) -> int:
        """Make room, and return the bytes still in use."""
        files = sorted(self._scan())
        used = sum(size for _, size, _ in files)
        if used + needed > self._limit:
            for _, size, path in files:
                with suppress(FileNotFoundError):
                    os.unlink(path)
                used -= size
                if used + needed <= self._limit * EVICT_TO:
                    break
        return used

    def _scan(self) -> Iterator[tuple[int, int, str]]:
        """Yield the cache's own files. The folder may also hold files that snapfs didn't create."""
        own = re.compile(re.escape(self._files) + r"/([0-9a-f])/\1[0-9a-f]{63}")
        for folder, _, names in os.walk(self._files):
            for path in filter(own.fullmatch, (f"{folder}/{name}" for name in names)):
                with suppress(FileNotFoundError):
                    found = os.lstat(path)
                    yield found.st_mtime_ns, _on_disk(found.st_size), path

    def _create(self, path: str) -> int:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            return os.open(path, flags, 0o600)
        except FileNotFoundError:
            for folder in (self._folder, self._files, os.path.dirname(path)):
                os.makedirs(folder, 0o700, exist_ok=True)
            return os.open(path, flags, 0o600)

    def _path(self, key: bytes) -> str:
        name = key.hex()
        return f"{self._files}/{name[0]}/{name}"


def object_key(key: str) -> bytes:
    """Return the cache's key for a copy of the store's object with this key."""
    return chunk_id(key.encode())


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
