"""The report that a filler sends to the supervisor when it finishes."""

from msgspec import Struct


class Report(Struct, kw_only=True):
    error: str | None = None
    is_damaged: bool = False  # Whether the error was caused by damaged data in the snapshot.
    usage: dict[str, int] = {}  # The filler's counters, from `Source.usage`.
    times: dict[str, float] = {}  # Timings in seconds, which go into the trace.
