"""Reading a regular file that must not change meanwhile, from any process."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from snapfs.errors import NotFoundError, SnapfsError
from snapfs.format import limits
from snapfs.text import printable

# Files are read in blocks of this size. That is large enough for few system calls and few chunks
# that span two blocks, and small enough for the allocator to reuse the same memory.
BLOCK = 2 << 20


class DiskFile(NamedTuple):
    """A file as a scan saw it."""

    path: bytes  # It is absolute, since a worker has another working directory.
    size: int
    allocated: int  # The bytes that it takes on its disk.
    version: tuple[int, ...]
    inode: tuple[int, int]  # Its device, and its number there.

    @classmethod
    def of(cls, path: bytes, seen: os.stat_result) -> "DiskFile":
        return cls(
            path, seen.st_size, seen.st_blocks * 512, version(seen), (seen.st_dev, seen.st_ino)
        )

    @property
    def is_sparse(self) -> bool:
        return self.allocated < self.size

    @contextmanager
    def opened(self) -> Iterator[int]:
        with reading(self.path):
            # Without O_NONBLOCK, a FIFO that took the file's place would hang the open.
            fd = os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                yield fd
            finally:
                os.close(fd)

    def blocks(self, at: int, stop: int) -> Iterator[bytes | int]:
        """Yield a range as bytes and lengths of holes. At its end, raise if the file changed."""
        with self.opened() as fd:
            while at < stop:
                start, end = _next_data(fd, at, stop) if self.is_sparse else (at, stop)
                if start > at:
                    yield start - at
                for offset in range(start, end, BLOCK):
                    size = min(BLOCK, end - offset)
                    block = os.pread(fd, size, offset)
                    if len(block) < size:
                        raise changed(self.path)
                    yield block
                at = end
            has_unread_data = not self.size and os.read(fd, 1)
            if version(os.fstat(fd)) != self.version:
                raise changed(self.path)
            if has_unread_data:
                raise SnapfsError(
                    f"{printable(self.path)} has data although its size is 0, as files in /proc "
                    "do, so nothing was published. Put a copy that `cp` has made in its place."
                )

    def skip_hole(self, at: int) -> int:
        """Return the first offset from `at` on where the filesystem may hold data."""
        if not self.is_sparse:
            return at
        with self.opened() as fd:
            return _seek(fd, at, os.SEEK_DATA, self.size, unknown=at)


def _next_data(fd: int, at: int, stop: int) -> tuple[int, int]:
    start = _seek(fd, at, os.SEEK_DATA, stop, unknown=at)
    return start, _seek(fd, start, os.SEEK_HOLE, stop, unknown=stop)


def _seek(fd: int, at: int, whence: int, stop: int, unknown: int) -> int:
    try:
        return min(os.lseek(fd, at, whence), stop)
    except OSError as error:
        if error.errno == errno.EINVAL:  # The filesystem can't tell.
            return unknown
        if error.errno == errno.ENXIO:
            return stop
        raise


def inode_of(path: str) -> tuple[int, int] | None:
    """Return a file's device and its number there, or None if it can't be reached."""
    with suppress(OSError):
        return (status := os.stat(path)).st_dev, status.st_ino
    return None


def version(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@contextmanager
def reading(path: bytes, changing: bool = True) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not changing and error.errno in (errno.ENOENT, errno.ENOTDIR):
            raise NotFoundError(f"there is no {printable(path)}. Check the path.") from error
        raise unreadable(path, error) from error


def unreadable(path: bytes, error: OSError) -> SnapfsError:
    if error.errno in (errno.ENOENT, errno.ESPIPE):  # It is gone, or a FIFO has taken its place.
        return changed(path)
    if error.errno == errno.ENAMETOOLONG:
        why, way = f"its path is over the limit of {limits.PATH} bytes", "Shorten it"
    else:
        why, way = str(error.strerror), "Publish as a user who can read it, or move it away"
    return SnapfsError(f"can't read {printable(path[:300])}: {why}. {way}.")


def changed(path: bytes) -> SnapfsError:
    return SnapfsError(
        f"{printable(path)} changed while it was being read, so nothing was published. "
        "Stop what writes to it, or publish a copy."
    )
