"""Claims, by which the processes of a worker fetch each chunk once between them.

A process claims the chunks that it is about to fetch, and releases them once they are in the cache.
A claim is a lock on a range of an empty file, so it dies with its holder. The range is the chunk's
place in its pack, so that neighbours take a single lock.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from snapfs.cache import locks
from snapfs.cache.folder import Folder
from snapfs.format.pack import Chunk


class Claims:
    """The claims of one request. If locks don't work here, every claim succeeds."""

    def __init__(self, folder: Folder) -> None:
        self._fd = -1
        with suppress(OSError):
            self._fd = folder.create("claims")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._fd >= 0:
            self.release()
            os.close(self._fd)

    def take(self, neighbours: Sequence[Chunk]) -> list[Chunk]:
        """Claim all of these chunks of one pack that nobody else has, and return those."""
        if self._lock(neighbours[0], neighbours[-1]):
            return list(neighbours)
        return [chunk for chunk in neighbours if self._lock(chunk, chunk)]

    def is_taken(self, chunk: Chunk) -> bool:
        return locks.is_locked(self._fd, *_range(chunk, chunk))

    def release(self) -> None:
        with suppress(OSError):
            locks.unlock(self._fd)

    def _lock(self, first: Chunk, last: Chunk) -> bool:
        with suppress(OSError):
            return self._fd < 0 or locks.try_lock(self._fd, *_range(first, last))
        return True


def _range(first: Chunk, last: Chunk) -> tuple[int, int]:
    """Give each pack 4 GiB of the file's offsets. Two that collide only wait for each other."""
    return (int(first.pack[-7:], 16) << 32) + first.offset % (1 << 32), last.end - first.offset
