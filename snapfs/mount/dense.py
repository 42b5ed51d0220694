"""Read-ahead for a mapped file that many threads read at once.

Their page faults are not sequential, since each thread works on its own rows of a tensor. So this
counts the reads in each block. A block that is read densely is loaded whole, with a window of the
blocks after it that grows with the number of such blocks. Threads load them into the memory cache,
so that the server's one thread has only the copying left.

The blocks are not pushed into the page cache, as a `ReadStream`'s are. A push that waits for a page
can't be killed, and a replica's mount has no keeper that would answer for that page.
"""

from collections import Counter
from concurrent.futures import Executor
from contextlib import suppress

from snapfs.errors import SnapfsError
from snapfs.reader import File
from snapfs.reader.fetcher import MEMORY_BYTES

BLOCK = 4 << 20
# A block counts as dense after this many reads. Look-ups in a table of embeddings seldom get there.
DENSE_READS = 3
# The window has this many blocks for each dense one. It must fit the memory cache several times.
GROWTH, MAX_WINDOW = 2, MEMORY_BYTES // 3 // BLOCK


class DenseReads:
    """Follows the reads of one open file."""

    def __init__(self, file: File, pool: Executor) -> None:
        self._file, self._pool = file, pool
        self._reads: Counter[int] = Counter()
        self._dense = 0
        self._loaded: set[int] = set()

    def note(self, offset: int, size: int) -> None:
        """Call this once before each read."""
        number = offset // BLOCK
        self._reads[number] += 1
        if self._reads[number] != DENSE_READS:
            return
        self._dense += 1
        end = min(number + min(self._dense * GROWTH, MAX_WINDOW), -(-self._file.size // BLOCK))
        for ahead in range(number, end):
            if ahead not in self._loaded:
                self._loaded.add(ahead)
                self._pool.submit(self._load, ahead)

    def close(self) -> None:
        """Nothing is held, and the blocks that are under way may serve another opening."""

    def _load(self, number: int) -> None:
        with suppress(SnapfsError):  # The read that needs the block reports the error.
            self._file.load(number * BLOCK, BLOCK)
