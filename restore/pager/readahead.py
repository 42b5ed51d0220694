"""Predicting from a process's faults which pages it will touch next. This module does no I/O.

Each fault costs a round trip to the store, so it pays to fetch more than one chunk if more will be
needed. `SequentialRuns` detects a process that reads its memory in order. `Density` detects one
that uses most of a region, in any order. Both are for faults that the working set doesn't cover.
"""

import threading
from collections import Counter
from collections.abc import Callable

# A fault in a long run places up to this much beyond its own chunks, which saves faults on a fast
# store. The run's next fault can therefore lie this far past the run's end.
MAX_EXTRA = 2 << 20
# The number of runs that are tracked at once: a few for each of a workload's threads.
MAX_RUNS = 64

# For objects on a heap: scattered faults on a quarter of a block's chunks mean that more will
# follow. A lower threshold would mistake a few hundred random reads in a large heap for heavy use.
BLOCK, SCATTERED_FAULTS = 8 << 20, 8
# A wrong prediction costs less if the memory compresses well, as an interpreter's does. So a fault
# is weighted by its compression ratio, up to this limit, which keeps a single fault from being
# enough to fetch a block.
MAX_WEIGHT = SCATTERED_FAULTS // 2
# For a model's weights: once this share of an area has been used, most of the area will be. At
# least `MIN_USED` bytes must have been used, since any interpreter touches that much.
AREA, SHARE, MIN_USED = 1 << 30, 1 / 6, 64 << 20


class SequentialRuns:
    """The sequential runs among the faults of a process."""

    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}  # Keyed by the offset at which each run ends.
        self._lock = threading.Lock()

    def follow(self, offset: int, end: int, is_near: Callable[[int, int], bool]) -> int:
        """Record a fault at `offset` that will be answered up to `end`.

        Return the length so far of the run that the fault continues, or 0 if it starts a new one.
        `is_near` tells whether almost nothing is missing between a run's end and the fault.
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


class Density:
    """How heavily a process uses each block and each area of its pages file."""

    def __init__(self, lazy_bytes: int) -> None:
        self._threshold = max(min(lazy_bytes, AREA) * SHARE, MIN_USED)
        self._faults: Counter[int] = Counter()
        self._used: Counter[int] = Counter()
        self._lock = threading.Lock()

    def note(
        self, offset: int, size: int, stored: int, *, scattered: bool
    ) -> list[tuple[int, int]]:
        """Count a fault, and return each (offset, size) that has now become worth fetching.

        Its answer is `size` bytes, of which the store holds `stored` after compression. It is
        `scattered` unless it continues a sequential run.
        """
        block, area, worthwhile = offset // BLOCK, offset // AREA, []
        weight = min(max(size // max(stored, 1), 1), MAX_WEIGHT)
        with self._lock:
            if self._faults[block] >= SCATTERED_FAULTS:
                return []  # The whole block has been requested and counted already.
            self._faults[block] += weight if scattered else 0
            if self._faults[block] >= SCATTERED_FAULTS:
                worthwhile.append((block * BLOCK, size := BLOCK))
            self._used[area] += size
            if self._used[area] - size < self._threshold <= self._used[area]:
                worthwhile.append((area * AREA, AREA))
        return worthwhile
