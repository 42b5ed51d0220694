"""Streaming a file of weights from the snapshot to video memory.

Each thread takes a slot of the copier's ring, has a worker process read a piece into it, and has
the copier upload it. So the host holds only the ring, however large the file is.
"""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from snapfs.gpu.copier import SLOT, Copier, Window
from snapfs.restore import parallel
from snapfs.restore.source import SourceFile

# Extents are listed in spans of this size. Each span may cost a round trip, during which no new
# piece starts.
SPAN = 1 << 30

_MADV_POPULATE_READ = 22


def stream(file: SourceFile, copier: Copier, threads: int, window: Callable[[], Window]) -> None:
    """Upload all but the holes. `window()` may wait, while the first pieces are being read."""

    def move(piece: tuple[int, int]) -> None:
        with copier.slot() as slot:
            file.read_into(*piece, _in_ring, copier.ring, slot.offset)
            slot.upload(window(), *piece)

    parallel.each("weights", threads, _pieces(file), move, joins=True)


def _pieces(file: SourceFile) -> Iterator[tuple[int, int]]:
    """Yield the (offset, size) of runs of whole chunks that fit a slot."""
    start = end = listed = 0
    while listed < file.size:
        for extent in file.extents(listed, SPAN):
            listed = extent.offset + extent.size
            if extent.hole:
                continue
            if extent.offset > end or listed - start > SLOT:
                yield from [(start, end - start)] if start < end else ()
                start = extent.offset
            end = listed
    yield from [(start, end - start)] if start < end else ()


@contextmanager
def _in_ring(size: int, ring: int, offset: int) -> Iterator[memoryview]:
    """A sink that is a slot of the ring."""
    with mmap.mmap(ring, size, offset=offset) as slot, memoryview(slot) as buffer:
        with suppress(OSError):  # This maps many pages with each fault. It needs Linux 5.14.
            slot.madvise(_MADV_POPULATE_READ)
        yield buffer
