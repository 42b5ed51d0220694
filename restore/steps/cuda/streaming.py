"""Streaming a file of weights from the snapshot to video memory.

Each thread takes a slot of the copier's ring, has a worker process read a piece into it, and has
the copier upload it. So the host holds only the ring, however large the file is.
"""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from snapfs.gpu.copier import Copier, Window
from snapfs.restore import parallel
from snapfs.restore.source import SourceExtent, SourceFile

# Extents are listed in spans of this size. Each span may cost a round trip, during which no new
# piece starts.
SPAN = 1 << 30

_MADV_POPULATE_READ = 22


def stream(file: SourceFile, copier: Copier, threads: int, window: Callable[[], Window]) -> None:
    """Upload all but the holes. `window()` may wait, while the first pieces are being read."""

    def move(extents: list[SourceExtent]) -> None:
        piece = extents[0].offset, _end(extents[-1]) - extents[0].offset
        with copier.slot() as slot:
            file.read_into(extents, *piece, _in_ring, copier.ring, slot.offset)
            slot.upload(window(), *piece)

    parallel.each("weights", threads, _pieces(file, copier.slot_size), move, joins=True)


def _pieces(file: SourceFile, limit: int) -> Iterator[list[SourceExtent]]:
    """Yield runs of chunks with no hole between them, of at most `limit` bytes."""
    run: list[SourceExtent] = []
    end = 0
    while end < file.size:
        for extent in file.extents(end, SPAN):
            end = _end(extent)
            if run and (extent.hole or end - run[0].offset > limit):
                yield run
                run = []
            if not extent.hole:
                run.append(extent)
    if run:
        yield run


def _end(extent: SourceExtent) -> int:
    return extent.offset + extent.size


@contextmanager
def _in_ring(size: int, ring: int, offset: int) -> Iterator[memoryview]:
    """A sink that is a slot of the ring."""
    with mmap.mmap(ring, size, offset=offset) as slot, memoryview(slot) as buffer:
        with suppress(OSError):  # This maps many pages with each fault. It needs Linux 5.14.
            slot.madvise(_MADV_POPULATE_READ)
        yield buffer
