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

# A block is a 64th of its file, within these limits. Larger blocks make larger requests.
BLOCKS, MIN_BLOCK, MAX_BLOCK = 64, 4 << 20, 16 << 20
# A block counts as dense after this many reads. Look-ups in a table of embeddings seldom get there.
DENSE_READS = 3
# The window has this many blocks for each dense one. It must stay in the memory cache until read.
GROWTH, MAX_WINDOW = 2, MEMORY_BYTES // 2
# The threads mostly hand their blocks to the fetcher. More would only compete for the GIL.
THREADS = 16


class DenseReads:
    """Follows the reads of one open file."""

    def __init__(self, file: File, pool: Executor) -> None:
        self._file, self._pool = file, pool
        self._block = min(max(file.size // BLOCKS, MIN_BLOCK), MAX_BLOCK)
        self._reads: Counter[int] = Counter()
        self._dense = 0
        self._loaded: set[int] = set()

    def note(self, offset: int, size: int) -> None:
        """Call this once before each read."""
        number = offset // self._block
        self._reads[number] += 1
        if self._reads[number] != DENSE_READS:
            return
        self._dense += 1
        for ahead in range(number, number + min(self._dense * GROWTH, MAX_WINDOW // self._block)):
            if ahead not in self._loaded and ahead * self._block < self._file.size:
                self._loaded.add(ahead)
                self._pool.submit(self._load, ahead)

    def close(self) -> None:
        """Nothing is held, and the blocks that are under way may serve another opening."""

    def _load(self, number: int) -> None:
        with suppress(SnapfsError):  # The read that needs the block reports the error.
            self._file.load(number * self._block, self._block)
