"""What a filler tells the supervisor once it has ended."""

from msgspec import Struct


class Report(Struct, kw_only=True):
    error: str | None = None
    is_damaged: bool = False  # Whether the error is that the snapshot's data failed its check.
    usage: dict[str, int] = {}  # As `Source.usage` counts it.
    times: dict[str, float] = {}  # In seconds, for the trace.
