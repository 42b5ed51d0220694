"""What restoring needs from a snapshot. Nothing in this package knows where the bytes live.

Every method is safe to call from many threads, and returns only bytes whose checksum matched. When
a read fails permanently, it raises an exception whose text can be shown to users.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

# The urgencies are listed from highest to lowest. "ahead" is read-ahead: data that will probably be
# demanded next.
Urgency = Literal["demand", "ahead", "hot", "gpu", "fill"]

# `with sink(size, fd, argument) as buffer` gives room for the bytes of a read. If the block ends
# without an exception, the buffer is full and checked. A sink must be a top-level function, and
# safe to repeat.
Sink = Callable[[int, int, Any], AbstractContextManager[memoryview]]


class SourceExtent(Protocol):
    """One chunk of a file, or one hole: the unit in which bytes arrive."""

    @property
    def offset(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def stored(self) -> int:
        """The number of bytes that must be downloaded to get this extent."""

    @property
    def id(self) -> bytes | None:
        """An id that is equal for extents with equal content, or None for a hole."""

    @property
    def hole(self) -> bool: ...


class SourceFile(Protocol):
    @property
    def size(self) -> int: ...

    def extents(self, offset: int, size: int) -> Sequence[SourceExtent]:
        """Return the whole extents that overlap a range, in order. Fetches metadata only."""

    def read(self, offset: int, size: int, urgency: Urgency = "demand") -> bytes | memoryview:
        """Read a range in as few requests as possible. It is short only at the end of the file."""

    def read_parts(self, offset: int, size: int, urgency: Urgency) -> Sequence[bytes | memoryview]:
        """Like `read`, but without the copy that would join the parts."""

    def read_into(
        self, extents: Sequence[Any], offset: int, size: int, sink: Sink, fd: int, argument: object
    ) -> None:
        """Read a range of GPU memory, given its extents, in another process if one is free."""

    def prefetch(self, offset: int, size: int, urgency: Urgency) -> None:
        """Start fetching a range, and don't wait for it."""


class Source(Protocol):
    @property
    def id(self) -> str: ...

    is_damaged: bool  # This becomes True once a read has found damaged data.

    @property
    def connections(self) -> int:
        """How many reads of several MiB it takes at once to keep the network and the cores busy."""

    @property
    def gpu_threads(self) -> int:
        """How many calls of `read_into` it takes at once to do the same."""

    @property
    def bytes_per_round_trip(self) -> int:
        """How many bytes a connection moves in the time that a read waits for its first."""

    def names(self, path: bytes) -> Sequence[bytes]:
        """List a directory, such as `b"memory"`."""

    def open(self, path: bytes) -> SourceFile:
        """Open a regular file, such as `b"memory/pages-1.img"`."""

    def hot_ranges(self) -> Sequence[tuple[bytes, int, int]]:
        """Return the working set as (path, offset, size), in the order of first touch.

        Its chunks are already being fetched. The list is empty if the snapshot has no working set,
        or while one is being recorded.
        """

    def stream_working_set(self) -> None:
        """Start to fetch the working set.

        For most snapshots the fetch starts when they are opened. One with GPU state waits for this
        call, so that nothing is downloaded before the worker's GPUs have been checked.
        """

    def usage(self) -> Mapping[str, int]:
        """Return this process's counters, such as the numbers of requests and fetched bytes."""

    def expect(self, size: int) -> None:
        """Get ready to read this many bytes in bulk. This downloads nothing."""
