"""Reading from one of CRIU's pages files, for the process that it belongs to and for its forks.

For a fault, `PagesFile.answer` decides how much to read. `PagesFile.load` then reads that with
`SourceFile.read_parts`, and passes the bytes to `Space.place`.

Everything here is addressed by offset in the file. Unlike an address, an offset stays valid if the
process moves its memory while the bytes are being fetched.

A page that the pager places in a fork is a private copy, whereas an ordinary child would share it
with its parent. To save memory, the background fill therefore leaves forks out, until a checkpoint
needs all of their pages.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from snapfs.restore.addresses import PAGE, joined, whole_pages
from snapfs.restore.criu.images import Memory
from snapfs.restore.errors import RestoreError
from snapfs.restore.pager.readahead import MAX_EXTRA, Density, SequentialRuns
from snapfs.restore.pager.space import Space
from snapfs.restore.parallel import Turns
from snapfs.restore.source import Source, Urgency

# Missing runs this close together are read as one: they mostly share their chunks anyway.
JOIN_GAP = 64 << 10
# A prefetch spans gaps up to this size. The pages in a gap have been placed, so their chunks are in
# the cache and aren't fetched again.
PREFETCH_GAP = 1 << 20
# Read-ahead is half as long as the sequential run behind it, so a short run wastes little.
# This limit is enough to keep the network busy with a store that is 30 ms away.
MAX_AHEAD = 32 << 20
# A fault has to wait for a round trip anyway. So what follows its chunks is fetched too, as far as
# that adds half a round trip, and up to this limit.
MAX_BESIDE = 4 << 20
# What has been fetched ahead is remembered in granules of this size.
GRANULE = 256 << 10
# The background fill moves to the end of a sequential run that is this long.
FOCUS_RUN = 4 << 20
# This many threads copy faster than any link delivers. More would compete for the GIL, and a fault
# can't be read until all of their copies have ended.
BULK_COPIES = 6
# Parts of a read that are smaller than this are joined, which costs less than placing each.
MIN_PART = 512 << 10
# How long a fault waits for another thread that has claimed its page. Placing a batch from the
# cache takes less. A slower batch is waiting for the store, so the fault then makes its own read.
CLAIM_TIMEOUT = 0.05


class PagesFile:
    def __init__(self, source: Source, memory: Memory) -> None:
        self._source = source
        self.file = source.open(memory.path)
        self.memory = memory
        self.lazy_bytes = sum(part.size for part in memory.lazy)
        # The address spaces that get every page that is loaded: the restored process, and its forks
        # once they are to be filled too. The tuple is replaced as a whole, so readers need no lock.
        self.spaces: tuple[Space, ...] = ()
        self.hot: list[tuple[int, int]] = []  # The working set's ranges as (offset, size), sorted.
        self.focus: int | None = None  # Where the background fill should go on, if it matters.
        self.unforeseen_faults = 0  # Those that the working set doesn't cover.
        self._asked: set[int] = set()  # The granules that have been fetched ahead.
        self._bulk_copies = Turns(BULK_COPIES)
        self._density = Density(self.lazy_bytes)
        self._runs = SequentialRuns()
        self._claims: dict[tuple[int, int], threading.Event] = {}

    @property
    def missing_bytes(self) -> int:
        return max((space.missing_bytes for space in self.spaces), default=0)

    def answer(self, offset: int, *, place_ahead: bool) -> list[tuple[int, int]]:
        """Place the page at `offset`, and every whole page of the chunks that it touches.

        Return the (offset, size) of further ranges that will probably be used. They are being
        fetched, and the caller should have them placed. The caller must also wake the faulting
        thread, because the page may be a hole, or another thread may have failed to place it.
        Without `place_ahead`, further pages are only fetched, so that they still fault.
        """
        for (start, size), released in self._claims.copy().items():
            if (
                start <= offset < start + size
                and not released.is_set()
                and released.wait(CLAIM_TIMEOUT)
            ):
                return []
        extents = self.file.extents(offset, PAGE)
        start, size = whole_pages(extents[0].offset, extents[-1].offset + extents[-1].size)
        # Within the working set there is nothing to predict: the next pages are being fetched.
        if self._is_hot(offset):
            self.load(start, size, "demand")
            return []
        self.unforeseen_faults += 1
        stored = sum(extent.stored for extent in extents)
        run = self._runs.follow(offset, start + size, self._is_near)
        ahead = min(run // 2, MAX_AHEAD)
        beside = min(self._source.bytes_per_round_trip // 2 * size // max(stored, 1), MAX_BESIDE)
        if stored and (not run or run > beside):
            ahead = max(ahead, beside)
        if place_ahead:
            # The longer the run, the more is placed with this fault: an eighth of the run's length.
            size += min(run // 8 // PAGE * PAGE, MAX_EXTRA)
        else:
            start, size = self._with_edges(start, size)
        if run >= FOCUS_RUN:
            self.focus = start + size
        self._prefetch(start + size, ahead, "ahead")
        self.load(start, size, "demand")
        predicted = self._density.note(start, size, stored, scattered=not run)
        for span in predicted:
            self._prefetch(*span, "hot")
        return predicted if place_ahead else []

    def load(
        self, offset: int, size: int, urgency: Urgency, spaces: Sequence[Space] | None = None
    ) -> None:
        """Place whatever is missing of a page-aligned range of the file."""
        spaces = spaces or self.spaces
        # A hole in the file needs no copy: a page that isn't listed as missing reads as zeros.
        for run in _missing(spaces, offset, size):
            for extent in self.file.extents(*run):
                if extent.hole:
                    for space in spaces:
                        space.skip(*whole_pages(extent.offset, extent.offset + extent.size))
        runs = _missing(spaces, offset, size)
        for run in runs[1:]:  # Request the later runs now, so that they arrive in parallel.
            self.file.prefetch(*run, urgency)
        for start, length in runs:
            parts = self.file.read_parts(start, length, urgency)
            if sum(map(len, parts)) != length:
                raise RestoreError(f"{self.memory.name} ends too early.")
            with (
                self.claim(start, length) if urgency == "fill" else nullcontext(),
                nullcontext() if urgency == "demand" else self._bulk_copies,
            ):
                for data in _in_whole_pages(parts):
                    for space in spaces:
                        space.place(start, data)
                    start += len(data)

    def answer_fork(self, fork: Space, offset: int, runs: SequentialRuns) -> None:
        """Place the page at `offset` in a fork alone, and more only within a sequential run."""
        run = runs.follow(
            offset, offset + PAGE, lambda last, at: not fork.missing_in(last, at - last)
        )
        size = PAGE + min(run // 2 // PAGE * PAGE, MAX_EXTRA)
        if run >= MAX_EXTRA:
            self._prefetch(offset + size, min(run // 2, MAX_AHEAD), "ahead", [fork])
        self.load(offset, size, "demand", [fork])

    @contextmanager
    def claim(self, offset: int, size: int) -> Iterator[threading.Event]:
        """Announce that the caller will `load` a range, so that faults don't read it a second time.

        They wait until the yielded event is set, the block ends, or `CLAIM_TIMEOUT` has passed.
        """
        released = self._claims[offset, size] = threading.Event()
        try:
            yield released
        finally:
            self._claims.pop((offset, size), None)
            released.set()

    def next_missing(self, offset: int) -> int | None:
        """Return the offset of the first missing page at or after `offset`."""
        parts = (space.next_missing(offset, self.memory.size) for space in self.spaces)
        return min((part.offset for part in parts if part), default=None)

    def _prefetch(
        self, offset: int, size: int, urgency: Urgency, spaces: Sequence[Space] | None = None
    ) -> None:
        end = offset + size
        granules = range(offset // GRANULE, -(-end // GRANULE))
        first = next((number for number in granules if number not in self._asked), granules.stop)
        offset = max(offset, first * GRANULE)
        if end - offset <= size // 4:  # A window moves in large steps, which make large requests.
            return
        self._asked.update(range(first, end // GRANULE))
        with suppress(Exception):  # If these pages are ever needed, their fault reports the error.
            for run in joined(_missing(spaces or self.spaces, offset, end - offset), PREFETCH_GAP):
                self.file.prefetch(*run, urgency)

    def _with_edges(self, start: int, size: int) -> tuple[int, int]:
        """Add each page that some chunks share with a neighbour, if that has been placed."""
        end = start + size
        if start >= 2 * PAGE and not _missing(self.spaces, start - 2 * PAGE, PAGE):
            start -= PAGE
        if not _missing(self.spaces, end + PAGE, PAGE):
            end += PAGE
        return start, end - start

    def _is_hot(self, offset: int) -> bool:
        index = bisect_right(self.hot, offset, key=lambda span: span[0])
        return index > 0 and offset < sum(self.hot[index - 1])

    def _is_near(self, last: int, offset: int) -> bool:
        return sum(size for _, size in _missing(self.spaces, last, offset - last)) <= JOIN_GAP


def _missing(spaces: Sequence[Space], offset: int, size: int) -> list[tuple[int, int]]:
    """Return the (offset, size) of the runs within a range that any of these spaces lacks."""
    parts = (part for space in spaces for part in space.missing_in(offset, size))
    return joined(sorted((part.offset, part.size) for part in parts), JOIN_GAP)


def _in_whole_pages(parts: Sequence[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Yield the same bytes cut at page boundaries. Of a large part, only the ends are copied."""
    small: list[bytes | memoryview] = []
    for part in (memoryview(data) for data in parts):
        if len(part) < MIN_PART and len(parts) > 1:
            small.append(part)
            continue
        start = -sum(map(len, small)) % PAGE
        end = len(part) - (len(part) - start) % PAGE
        if before := b"".join([*small, part[:start]]):
            yield before
        yield part[start:end]
        small = [part[end:]]
    if rest := b"".join(small):
        yield rest
