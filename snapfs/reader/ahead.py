"""Read-ahead that grows on sequential reads and stays off for random ones."""

from contextlib import suppress

from snapfs.errors import SnapfsError
from snapfs.reader.fetcher import NotReady
from snapfs.reader.snapshot import File

# The kernel sends its own read-ahead in parallel, so sequential reads arrive a little out of order.
SLACK = 512 << 10

# Read-ahead starts after this many sequential bytes. One large read or page fault has fewer.
SEQUENTIAL = 384 << 10

# The read-ahead window is this many times the sequential run so far. Its maximum is enough to keep
# a dozen connections busy.
GROWTH = 4
MAX_WINDOW = 64 << 20


class ReadAhead:
    """Follows the reads of one open file."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._next = 0
        self.run = 0  # The bytes that have been read in sequence.
        self._fetched_to = 0

    def note(self, offset: int, size: int) -> None:
        """Call this before each read. It never fails, since the read itself reports any error."""
        if abs(offset - self._next) > SLACK:
            self._next, self.run, self._fetched_to = offset, 0, 0
        self.run += min(size, max(offset + size - self._next, 0))
        self._next = max(self._next, offset + size)
        if self.run < SEQUENTIAL:
            return
        window = min(self.run * GROWTH, MAX_WINDOW)
        start, end = max(self._fetched_to, offset), self._next + window
        # Extend the window only in large steps, so that the requests are large.
        if end - start >= window // 4 and start < self._file.size:
            with suppress(NotReady, SnapfsError):
                self._file.prefetch(start, end - start, "ahead")
                self._fetched_to = end
