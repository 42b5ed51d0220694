"""Read-ahead across small files.

Each small file would cost a round trip of its own, although neighbours in the tree are neighbours
in a pack. So when two files close together both miss the cache, the small files around the second
are fetched as well.
"""

import stat
from collections import deque
from contextlib import suppress

from snapfs.errors import SnapfsError
from snapfs.format.pack import Chunk
from snapfs.reader import Node, NotReady, Snapshot
from snapfs.reader.queue import AHEAD

# Larger files are worth their own request, and have their own read-ahead.
SMALL = 256 << 10
# How many entries before and after a miss are fetched. Programs go through a folder in any order,
# and archivers carry on into the next folders.
BEHIND, BEYOND = 32, 96
# The most that one miss fetches. One connection delivers this in less time than a round trip.
MAX_BYTES = 2 << 20
# A Python import comes back to a package after visiting dozens of others.
REMEMBERED_MISSES = 64


class Nearby:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._misses: deque[int] = deque(maxlen=REMEMBERED_MISSES)
        self._hot: set[bytes] | None = None

    def missed(self, node: Node) -> None:
        """Note a read that has to wait. This never fails, since the read itself reports errors."""
        if node.entry.size > SMALL or node.ino in self._misses:
            return
        if self._hot is None:
            self._hot = {path for path, _, _ in self._snapshot.hot_ranges()}
        if node.entry.path in self._hot:  # The working set already fetches what comes next.
            return
        if any(abs(node.ino - other) <= BEYOND + BEHIND for other in self._misses):
            with suppress(NotReady, SnapfsError):
                self._snapshot.reader.fetcher.prefetch(self._around(node), AHEAD)
        self._misses.append(node.ino)

    def _around(self, node: Node) -> list[Chunk]:
        block, size = node.block, 0
        found: list[Chunk] = []
        after = range(node.row + 1, min(node.row + BEYOND, len(block.rows)))
        for row in (*after, *range(node.row - 1, max(node.row - BEHIND, -1), -1)):
            if stat.S_ISREG(block.rows[row].mode) and not block.rows[row].level:
                table = block.table(row)
                if table.weight <= SMALL and size + table.weight <= MAX_BYTES:
                    size += table.weight
                    found += filter(None, map(table.chunk, range(len(table.items))))
        return found
