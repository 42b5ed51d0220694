"""Deciding when a straggler, a request that has gone silent, gets a hedged request.

A hedged request asks for the same bytes on another connection, and whichever delivers first wins.
Like the queue, this has no threads and no clock.
"""

from snapfs.reader.link import Link
from snapfs.reader.queue import Queue

# A request is a straggler when it has been silent this many times as long as a first byte usually
# takes, and for at least `FLOOR` seconds, which is longer than the delays of a busy link.
FACTOR = 5
FLOOR = 0.25
# On a saturated link every request looks late, and hedging only adds to the load. So hedged
# requests have a budget: this many finished requests earn one, and only a few can be saved up.
REQUESTS_PER_HEDGE = 20
MAX_SAVED_HEDGES = 3

CHECK_INTERVAL = FLOOR / 4


class Stragglers:
    def __init__(self, queue: Queue, link: Link) -> None:
        self._queue, self._link = queue, link
        self._budget = float(MAX_SAVED_HEDGES)

    def note_finished(self) -> None:
        self._budget = min(self._budget + 1 / REQUESTS_PER_HEDGE, MAX_SAVED_HEDGES)

    def hedge(self, now: float) -> int:
        """Queue a hedged request for each straggler that the budget covers, and return how many."""
        silent = self._queue.stragglers(now - max(FLOOR, FACTOR * self._link.usual_wait))
        chosen = silent[: int(self._budget)]
        for request in chosen:
            self._queue.add_hedge(request)
        self._budget -= len(chosen)
        return len(chosen)
