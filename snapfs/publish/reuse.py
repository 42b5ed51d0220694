"""Deciding whether to point at an old chunk or to store it again. This does no I/O.

Pointing at a run of old chunks saves its bytes once, and costs a request at every restore. Long
runs are always worth that. Short ones draw on a budget that grows with the data, so a snapshot
needs a bounded number of requests for each byte however many generations came before it.
"""

from collections.abc import Iterator
from typing import Generic, TypeVar

from snapfs.format.pack import Chunk
from snapfs.reader.queue import MAX_GAP

T = TypeVar("T")

# A run of this many stored bytes counts as long. In requests of this size, a dozen connections
# move 280 MB/s from a store that is 30 ms away.
LONG_RUN = 1 << 20

# Every snapshot may reuse this many short runs, and one more for each so many plain bytes.
FREE_SHORT_RUNS = 128
BYTES_FOR_SHORT_RUN = 2 << 20

# A run also counts as long at this many plain bytes. Its chunks wait in memory until it is decided,
# and a well-compressed run takes far more memory than its stored size.
MAX_WAITING = 8 << 20


class Reuse(Generic[T]):
    """Takes a snapshot's chunks in order, and gives each back with its old place or with None."""

    def __init__(self) -> None:
        self._budget = float(FREE_SHORT_RUNS)
        self._ends: dict[str, int] = {}  # Where the last reuse of each pack ended.
        self._run: list[tuple[T, Chunk]] = []
        self._waiting = 0

    def feed(self, item: T, size: int, places: list[Chunk]) -> Iterator[tuple[T, Chunk | None]]:
        self._budget += size / BYTES_FOR_SHORT_RUN
        if self._run:
            last = self._run[-1][1]
            for place in places:
                if place.pack == last.pack and _follows(place, last.end):
                    yield from self._extend(item, place)
                    return
            yield from self.flush()
        for place in places:
            # This continues a range that is already reused. A reader fetches both in one request,
            # whatever lies between them in the file, so it costs nothing.
            if _follows(place, self._ends.get(place.pack)):
                self._ends[place.pack] = place.end
                yield item, place
                return
        if places:
            yield from self._extend(item, places[0])
        else:
            yield item, None

    def flush(self) -> Iterator[tuple[T, Chunk | None]]:
        """End the open run. It is short, so it is reused only if the budget allows."""
        if self._run and self._budget >= 1:
            self._budget -= 1
            yield from self._accept()
        run, self._run, self._waiting = self._run, [], 0
        for item, _ in run:
            yield item, None

    def _extend(self, item: T, place: Chunk) -> Iterator[tuple[T, Chunk | None]]:
        self._run.append((item, place))
        self._waiting += place.size
        if place.end - self._run[0][1].offset >= LONG_RUN or self._waiting >= MAX_WAITING:
            yield from self._accept()

    def _accept(self) -> list[tuple[T, Chunk]]:
        run, self._run, self._waiting = self._run, [], 0
        self._ends[run[-1][1].pack] = run[-1][1].end
        return run


def _follows(place: Chunk, end: int | None) -> bool:
    return end is not None and 0 <= place.offset - end <= MAX_GAP
