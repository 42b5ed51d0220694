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
from typing import NamedTuple, Self, TextIO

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


def take_counters() -> dict[str, int]:
    """Return the totals and reset them, in a worker process that passes them on."""
    with _counting:
        taken = dict(_counters)
        _counters.clear()
        return taken


@contextmanager
def span(category: str, name: str, **details: object) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        for listener in tuple(listeners):
            listener(Span(category, name, start, time.monotonic(), details))


class Timeline:
    """Collects spans from now on, for a file in the Trace Event format, which Perfetto opens.

    Without a `path` it does nothing.
    """

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._events: list[dict[str, object]] = []
        self._threads: dict[int, str] = {}
        self._reads: dict[int, float] = {}  # When the latest read in each row ended.
        self._pid = os.getpid()
        self._file: TextIO | None = None
        if path is None:
            return
        try:
            self._file = open(path, "w", encoding="ascii")  # noqa: SIM115 - `close` closes it
        except OSError as error:
            raise SnapfsError(
                f"can't write the trace to {path}: {error.strerror}. Give --trace another path."
            ) from error
        listeners.append(self._note)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(self) -> None:
        """Write the spans so far."""
        if self._file:
            self._write(self._file)

    def close(self) -> None:
        """Write the spans, and collect no more. A second call does nothing."""
        file, self._file = self._file, None
        if file:
            listeners.remove(self._note)
            with file:
                self._write(file)

    def _note(self, span: Span) -> None:
        if len(self._events) >= MAX_TIMELINE_SPANS:
            return
        tid, name = threading.get_native_id(), threading.current_thread().name
        if span.category == "read":
            # One thread has many reads under way, and Perfetto drops spans that overlap within a
            # row. So each read goes in the first row that is free.
            row = next((n for n, end in self._reads.items() if end <= span.start), len(self._reads))
            self._reads[row] = span.end
            tid, name = _ABOVE_ANY_TID + row, f"reads {row}"
        self._threads[tid] = name
        where = {"ph": "X", "pid": self._pid, "tid": tid, "cat": span.category, "name": span.name}
        when = {"ts": span.start * 1e6, "dur": (span.end - span.start) * 1e6}
        self._events.append({**where, **when, "args": span.details})

    def _write(self, file: TextIO) -> None:
        names = [
            {"ph": "M", "pid": self._pid, "tid": tid, "name": "thread_name", "args": {"name": name}}
            for tid, name in list(self._threads.items())
        ]
        text = json.dumps({"traceEvents": [*names, *self._events]}, default=str)
        if file.seekable():
            file.seek(0)  # The text only grows, so the file needs no truncating.
        file.write(text + "\n")
        file.flush()
