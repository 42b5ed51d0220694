"""A job is a top-level function that takes a `Context`, and then arguments that can be pickled.

A job must be safe to repeat from its start: if its worker dies or it raises, the deciding process
runs it again. `Greeting` shows that both ends are the same release, so their messages are pickles.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from snapfs.repository import Repository
from snapfs.settings import Settings
from snapfs.telemetry.trace import Span

# Each worker has this many threads, and each thread has a socket of its own, called a line. Most of
# them wait for the store at any moment.
LINES = 8


class NoWorker(Exception):
    """No worker has finished the job, and none still runs it. One may have done a part of it."""


class Context(NamedTuple):
    repository: Repository  # A worker's has the credentials and keys of the deciding process.
    memory: memoryview  # The whole arena. A job may touch only the ranges that it was given.
    fds: Sequence[int]  # Descriptors that came with the job. The job must not close them.
    report: Callable[[Any], None]  # Passes an early result to the caller's `on_report`.
    number: int  # The worker's number from 1, or 0 in the deciding process.


class Setup(NamedTuple):
    """What the fork server is told once."""

    settings: Settings
    modules: Sequence[str]  # These are imported before the forks, which then share them.


class Greeting(NamedTuple):
    """A new worker's first message, on its first line."""

    pid: int
    version: str


class Order(NamedTuple):
    job: Callable[..., object]
    arguments: tuple[object, ...]
    grant: object  # From `Repository.grant`.
    wants_spans: bool


class Reply(NamedTuple):
    # Any number of reports come first. "unavailable" and "failed" carry the error's text.
    kind: Literal["report", "result", "unavailable", "failed"]
    value: Any
    counts: dict[str, int]  # What the worker has counted since its last reply on any line.
    spans: list[Span]
