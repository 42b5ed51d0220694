"""When a silent request gets a twin. No threads and no clock, like the queue."""

from snapfs.reader.queue import Queue

# A request is a straggler when it has been silent this many times as long as a first byte
# usually takes. The floor is above what sharing a full link explains.
FACTOR = 5
FLOOR = 0.25
# On a link that is simply full, every request looks late and twins only add to the load. So each
# twin is paid for by this many finished requests, with a few in hand.
REQUESTS_PER_HEDGE = 20
MAX_SAVED_HEDGES = 3

CHECK_INTERVAL = FLOOR / 4


class Stragglers:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._first_byte = 0.0
        self._budget = float(MAX_SAVED_HEDGES)

    def note_first_byte(self, seconds: float) -> None:
        self._first_byte += (seconds - self._first_byte) / 8

    def note_finished(self) -> None:
        self._budget = min(self._budget + 1 / REQUESTS_PER_HEDGE, MAX_SAVED_HEDGES)

    def hedge(self, now: float) -> int:
        """Queue a twin for each straggler that can be paid for, and return how many."""
        silent = self._queue.stragglers(now - max(FLOOR, FACTOR * self._first_byte))
        chosen = silent[: int(self._budget)]
        for request in chosen:
            self._queue.add_hedge(request)
        self._budget -= len(chosen)
        return len(chosen)
