"""What finished requests show about the link to the store. This has no I/O, threads or clock."""

from typing import NamedTuple

# A shorter stream says too little about the rate.
MIN_SAMPLE = 512 << 10
# A link is full if it slows a connection to this share of the best rate seen. But a connection that
# still moves 1 MiB in 10 ms delays no fault by much.
FULL_SHARE = 2 / 3
FAST_ENOUGH = 100e6
# The best rate seen fades by this factor with each sample, so that one burst isn't kept for good.
FADING = 0.9998
# Until a stream has been measured, a connection is taken to be as fast as one to S3.
USUAL_RATE = 80e6


class Sample(NamedTuple):
    first_chunk: float = 0  # Seconds until the first chunk had arrived, or 0 without a request.
    size: int = 0  # The bytes that followed it, and the seconds that those took.
    seconds: float = 0


class Link:
    def __init__(self, most_connections: int) -> None:
        self._most = most_connections
        self._best_rate = 0.0
        self._shortest_wait = 0.0
        self.usual_wait = 0.0  # The moving average of `Sample.first_chunk`.
        # How many requests can be under way before they slow each other down.
        self.connections = max(most_connections // 6, 2)

    @property
    def bytes_per_round_trip(self) -> int:
        """The bytes that a connection moves in the time that a request's first byte takes."""
        return int(self._shortest_wait * (self._best_rate or USUAL_RATE))

    def note(self, sample: Sample) -> None:
        if not sample.first_chunk:
            return
        self.usual_wait += (sample.first_chunk - self.usual_wait) / 8
        self._shortest_wait = min(
            self._shortest_wait / FADING or sample.first_chunk, sample.first_chunk
        )
        if sample.size < MIN_SAMPLE or not sample.seconds:
            return
        rate = sample.size / sample.seconds
        self._best_rate = max(self._best_rate * FADING, rate)
        is_full = rate < min(self._best_rate * FULL_SHARE, FAST_ENOUGH)
        self.connections = min(max(self.connections + (-1 if is_full else 1), 2), self._most)
