"""The types that the API shares with the layers below it: results, and the progress callback."""

from collections.abc import Callable
from typing import TypedDict

# Called now and then with the bytes done so far, and the total where it is known.
Progress = Callable[[int, int | None], None]


class Published(TypedDict):
    ref: str
    id: str
    entries: int
    bytes: int  # Of all regular files.
    new_bytes: int  # Of those, how many had to be stored.
    uploaded_bytes: int  # What was sent: compressed, and with the metadata.


class Started(TypedDict):
    replica: str
    pid: int  # Of the workload's first process, as the host sees it.
    restored: bool  # False after a cold start.
    ref: str
    id: str | None  # Of the snapshot that it was started from.
    supervisor_pid: int
    seconds: float  # From the call until it ran and was ready.
    phases: dict[str, float]  # Where those seconds went.
    fetched_bytes: int  # From the store, until then.
    status: int | None  # Its exit status, once it has ended in the foreground.


class Running(Started):
    """From `run` and `serve`. After a cold start, `id` is of the snapshot it stored, if any."""

    reason: str | None  # Why the start was cold.
    replaced: str | None  # The id of the service with the same name that this one has replaced.
