"""One pages file, and the address spaces that draw on it: a restored process and its forks.

All loading goes by offsets in the file. Those stay true however a process moves its memory while
the bytes are on their way.

A page that is placed in a fork is that fork's own, where an ordinary child would share it with its
parent. So a fork gets only the pages that it touches.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from snapfs.restore.addresses import PAGE, joined, whole_pages
from snapfs.restore.criu.images import Memory
from snapfs.restore.errors import RestoreError
from snapfs.restore.pager.density import Density
from snapfs.restore.pager.space import Space
from snapfs.restore.source import SourceFile, Urgency

# Missing runs this close together are read as one: they mostly share their chunks anyway.
JOIN_GAP = 64 << 10
# A guess goes across a gap like this: what is in place is in the cache, and isn't fetched again.
PREFETCH_GAP = 1 << 20
# Read-ahead is half as long as the sequential run behind it, so a short run wastes little.
# At this length it keeps a link busy that is 30 ms away.
MAX_AHEAD = 32 << 20
# A long run also has this much more placed at each fault, which saves faults on a fast store.
MAX_EXTRA = 2 << 20
# Runs that are followed at once: a few for each of a workload's threads.
MAX_RUNS = 64
# Placing a batch from the cache takes less. Past this it waits for the store, and a fault must not.
PROMISE_WAIT = 0.05


class Runs:
    """The sequential runs among the faults of a process."""

    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}  # By where each run ends.
        self._lock = threading.Lock()

    def follow(self, offset: int, end: int, is_near: Callable[[int, int], bool]) -> int:
        """Note a fault that will be answered up to `end`. Return the length of the run before.

        `is_near` tells whether next to nothing is missing between a run's end and the fault.
        """
        with self._lock:
            last = max((at for at in self._lengths if at <= offset <= at + MAX_EXTRA), default=None)
            if last is None or not is_near(last, offset):
                last, run = offset, 0
            else:
                run = self._lengths.pop(last)
            self._lengths[end] = run + end - last
            if len(self._lengths) > MAX_RUNS:
                del self._lengths[next(iter(self._lengths))]
            return run


class Pages:
    def __init__(self, file: SourceFile, memory: Memory) -> None:
        self.file = file
        self.memory = memory
        self.lazy_bytes = sum(part.size for part in memory.lazy)
        # Those that get every page. The tuple is replaced as a whole, so readers need no lock.
        self.spaces: tuple[Space, ...] = ()
        self.hot: list[tuple[int, int]] = []  # The working set's (offset, size), sorted.
        self._density = Density(self.lazy_bytes)
        self._runs = Runs()
        self._promised: dict[tuple[int, int], threading.Event] = {}

    @property
    def missing_bytes(self) -> int:
        return max((space.missing_bytes for space in self.spaces), default=0)

    def answer(self, offset: int, *, guess: bool) -> list[tuple[int, int]]:
        """Place the page at `offset`, and every whole page of the chunks that it touches.

        Return each (offset, size) that will likely be used too, and is now on its way.
        """
        for (start, size), kept in self._promised.copy().items():
            if start <= offset < start + size and not kept.is_set() and kept.wait(PROMISE_WAIT):
                return []
        extents = self.file.extents(offset, PAGE)
        start, size = whole_pages(extents[0].offset, extents[-1].offset + extents[-1].size)
        # What follows a page of the working set is known, and is on its way.
        if not guess or self._is_hot(offset):
            self.load(start, size, "demand")
            return []
        run = self._runs.follow(offset, start + size, self._is_near)
        size += min(run // 8 // PAGE * PAGE, MAX_EXTRA)
        self._prefetch(start + size, min(run // 2, MAX_AHEAD), "ahead")
        self.load(start, size, "demand")
        stored = sum(extent.stored for extent in extents)
        likely = self._density.note(start, size, stored, scattered=not run)
        for span in likely:
            self._prefetch(*span, "hot")
        return likely

    def answer_fork(self, fork: Space, offset: int, runs: Runs) -> None:
        """Place the page at `offset` in a fork alone, and more only within a sequential run."""
        run = runs.follow(
            offset, offset + PAGE, lambda last, at: not fork.stored_at(last, at - last)
        )
        size = PAGE + min(run // 2 // PAGE * PAGE, MAX_EXTRA)
        if run >= MAX_EXTRA:
            self._prefetch(offset + size, min(run // 2, MAX_AHEAD), "ahead", [fork])
        self.load(offset, size, "demand", [fork])

    @contextmanager
    def promising(self, offset: int, size: int) -> Iterator[threading.Event]:
        """Make faults in a range wait for the caller's `load`, and not read the same bytes."""
        kept = self._promised[offset, size] = threading.Event()
        try:
            yield kept
        finally:
            self._promised.pop((offset, size), None)
            kept.set()

    def load(
        self, offset: int, size: int, urgency: Urgency, spaces: Sequence[Space] | None = None
    ) -> None:
        """Place whatever is missing of a page-aligned range of the file."""
        spaces = spaces or self.spaces
        for run in _missing(spaces, offset, size):
            for extent in self.file.extents(*run):
                if extent.hole:
                    for space in spaces:
                        space.skip(*whole_pages(extent.offset, extent.offset + extent.size))
        runs = _missing(spaces, offset, size)
        for run in runs[1:]:
            self.file.prefetch(*run, urgency)
        for start, length in runs:
            data = self.file.read(start, length, urgency)
            if len(data) != length:
                raise RestoreError(f"{self.memory.name} ends too early.")
            for space in spaces:
                space.place(start, data)

    def next_missing(self, offset: int) -> int | None:
        parts = (space.next_stored(offset, self.memory.size) for space in self.spaces)
        return min((part.offset for part in parts if part), default=None)

    def _prefetch(
        self, offset: int, size: int, urgency: Urgency, spaces: Sequence[Space] | None = None
    ) -> None:
        with suppress(Exception):  # It is a guess. A fault that needs these pages will say why.
            wanted = _missing(spaces or self.spaces, offset, size) if size else ()
            for run in joined(wanted, PREFETCH_GAP):
                self.file.prefetch(*run, urgency)

    def _is_hot(self, offset: int) -> bool:
        index = bisect_right(self.hot, offset, key=lambda span: span[0])
        return index > 0 and offset < sum(self.hot[index - 1])

    def _is_near(self, last: int, offset: int) -> bool:
        return sum(size for _, size in _missing(self.spaces, last, offset - last)) <= JOIN_GAP


def _missing(spaces: Sequence[Space], offset: int, size: int) -> list[tuple[int, int]]:
    parts = (part for space in spaces for part in space.stored_at(offset, size))
    return joined(sorted((part.offset, part.size) for part in parts), JOIN_GAP)
