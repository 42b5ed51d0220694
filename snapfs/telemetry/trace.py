"""Spans and counters: what a process reports about its own work.

Listeners turn them into a timeline or into metrics. With no listener a span costs two clock reads.
"""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from snapfs.errors import SnapfsError

# This many spans make about 100 MB of JSON, which Perfetto can still open. Without a limit, the
# timeline of a long-lived mount would grow without bound.
MAX_TIMELINE_SPANS = 500_000

_ABOVE_ANY_TID = 1 << 23


class Span(NamedTuple):
    category: str  # "phase", "request", "fault" or "read".
    name: str
    start: float  # On the clock of `time.monotonic`, which all processes share.
    end: float
    details: dict[str, object]


listeners: list[Callable[[Span], None]] = []
_counters: Counter[str] = Counter()
_counting = threading.Lock()


def count(name: str, amount: int = 1) -> None:
    with _counting:
        _counters[name] += amount


def counters() -> Counter[str]:
    """Return this process's totals so far."""
    with _counting:
        return _counters.copy()


@contextmanager
def span(category: str, name: str, **details: object) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        for listener in tuple(listeners):
            listener(Span(category, name, start, time.monotonic(), details))


@contextmanager
def timeline(path: str | os.PathLike[str] | None) -> Iterator[Callable[[], None]]:
    """Write the spans of this block to `path` in the Trace Event format, which Perfetto opens.

    This yields a function that writes the spans so far.
    """
    if path is None:
        yield lambda: None
        return
    events: list[dict[str, object]] = []
    threads: dict[int, str] = {}
    reads: dict[int, float] = {}  # When the latest read in each row ended.
    pid = os.getpid()

    def note(span: Span) -> None:
        if len(events) < MAX_TIMELINE_SPANS:
            tid, name = threading.get_native_id(), threading.current_thread().name
            if span.category == "read":
                # One thread has many reads under way, and Perfetto drops spans that overlap within
                # a row. So each read goes in the first row that is free.
                row = next((n for n, end in reads.items() if end <= span.start), len(reads))
                reads[row] = span.end
                tid, name = _ABOVE_ANY_TID + row, f"reads {row}"
            threads[tid] = name
            where = {"ph": "X", "pid": pid, "tid": tid, "cat": span.category, "name": span.name}
            when = {"ts": span.start * 1e6, "dur": (span.end - span.start) * 1e6}
            events.append({**where, **when, "args": span.details})

    try:
        file = open(path, "w", encoding="ascii")  # noqa: SIM115 - closed below, after the block
    except OSError as error:
        raise SnapfsError(
            f"can't write the trace to {path}: {error.strerror}. Give --trace another path."
        ) from error

    def save() -> None:
        names = [
            {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}}
            for tid, name in list(threads.items())
        ]
        text = json.dumps({"traceEvents": [*names, *events]}, default=str)
        if file.seekable():
            file.seek(0)  # The text only grows, so the file needs no truncating.
        file.write(text + "\n")
        file.flush()

    listeners.append(note)
    try:
        yield save
    finally:
        listeners.remove(note)
        with file:
            save()
