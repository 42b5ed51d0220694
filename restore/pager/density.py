"""Telling a workload that uses a little of its memory from one that uses most of it. No I/O.

Each fault costs a round trip, so the second kind is better off with whole stretches of its memory
than with one chunk at a time. This is only for faults that no working set foresaw.
"""

import threading
from collections import Counter

# Objects on a heap: separate faults on a quarter of a block's chunks mean that more will follow.
# Fewer would take a few hundred random reads in a large heap for heavy use.
BLOCK, SCATTERED_FAULTS = 8 << 20, 8
# Memory that compresses, as an interpreter's does, is that much cheaper to guess wrongly at. So a
# fault on it counts for more, though never enough to bring a block alone.
MAX_WEIGHT = SCATTERED_FAULTS // 2
# A model's weights: once this share of an area has been asked for, most of it will be. Less than
# `LEAST` says nothing, since any interpreter touches that much.
AREA, SHARE, LEAST = 1 << 30, 1 / 6, 64 << 20


class Density:
    def __init__(self, lazy_bytes: int) -> None:
        self._enough = max(min(lazy_bytes, AREA) * SHARE, LEAST)
        self._faults: Counter[int] = Counter()
        self._asked: Counter[int] = Counter()
        self._lock = threading.Lock()

    def note(
        self, offset: int, size: int, stored: int, *, scattered: bool
    ) -> list[tuple[int, int]]:
        """Count a fault, and return each (offset, size) that has now become worth fetching."""
        block, area, worthwhile = offset // BLOCK, offset // AREA, []
        weight = min(max(size // max(stored, 1), 1), MAX_WEIGHT)
        with self._lock:
            if self._faults[block] >= SCATTERED_FAULTS:
                return []  # Counted with its block.
            self._faults[block] += weight if scattered else 0
            if self._faults[block] >= SCATTERED_FAULTS:
                worthwhile.append((block * BLOCK, size := BLOCK))
            self._asked[area] += size
            if self._asked[area] - size < self._enough <= self._asked[area]:
                worthwhile.append((area * AREA, AREA))
        return worthwhile
