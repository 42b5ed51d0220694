"""What restoring needs from a snapshot. Nothing in this package knows where the bytes live.

Every method is safe to call from many threads, returns only bytes that passed their check, and
raises an exception whose text is fit for users once a read has failed for good.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

# In the order in which they are served. "ahead" is a guess at what will be demanded next.
Urgency = Literal["demand", "ahead", "hot", "gpu", "fill"]


class SourceExtent(Protocol):
    """One chunk of a file, or one hole: the unit in which bytes arrive."""

    @property
    def offset(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def stored(self) -> int:
        """The bytes that it takes to fetch it."""

    @property
    def id(self) -> bytes | None:
        """The same for extents with the same bytes, and None for a hole."""

    @property
    def hole(self) -> bool: ...


class SourceFile(Protocol):
    @property
    def size(self) -> int: ...

    def extents(self, offset: int, size: int) -> Sequence[SourceExtent]:
        """Return the whole extents that overlap a range, in order. Fetches metadata only."""

    def read(self, offset: int, size: int, urgency: Urgency = "demand") -> bytes | memoryview:
        """Return a range, in as few requests as it takes. Short only at the end of the file."""

    def prefetch(self, offset: int, size: int, urgency: Urgency) -> None:
        """Start fetching a range, and don't wait for it."""


class Source(Protocol):
    @property
    def id(self) -> str: ...

    # True once a read has found damaged data, here or in a process that reads for this one.
    is_damaged: bool

    def names(self, path: bytes) -> Sequence[bytes]:
        """List a directory, such as `b"memory"`."""

    def open(self, path: bytes) -> SourceFile:
        """Open a regular file, such as `b"memory/pages-1.img"`."""

    def hot_ranges(self) -> Sequence[tuple[bytes, int, int]]:
        """Return the working set as (path, offset, size), in the order of first touch.

        Its chunks are already on their way. Empty without a working set, and while recording.
        """

    def stream_working_set(self) -> None:
        """Start to fetch the working set.

        Other snapshots start by themselves, but one with GPU state waits for this call, so that
        nothing is downloaded before the worker's GPUs have been checked.
        """

    def usage(self) -> Mapping[str, int]:
        """Return what this process has counted, such as requests and bytes."""

    def add_usage(self, usage: Mapping[str, int]) -> None:
        """Add the counts of a process that has read on behalf of this one."""

    def reopener(self) -> Callable[[], "Source"]:
        """Return a picklable call that opens this snapshot in another process, with no request."""
