"""Streaming a file of weights from the snapshot to video memory.

Each thread takes a slot of the copier's ring, has a worker process read a piece into it, and has
the copier upload it. So the host holds only the ring, however large the file is.
"""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from snapfs.gpu.copier import Copier, Window
from snapfs.restore import parallel
from snapfs.restore.source import SourceExtent, SourceFile

# Extents are listed in spans of this size. Each span may cost a round trip.
SPAN = 1 << 30

_MADV_POPULATE_READ = 22

# The rings that this process has mapped, by inode. Mapping a slot for each piece would take a tenth
# of a worker's time. A copier empties its ring when it is closed, so these then hold no memory.
_rings: dict[int, mmap.mmap] = {}


def stream(
    file: SourceFile,
    copier: Copier,
    threads: int,
    window: Callable[[], Window],
    on_failure: Callable[[Exception], None],
) -> None:
    """Upload all but the holes. `window()` may wait, while the first pieces are being read.

    `on_failure` is told at once. This raises only when no other piece uses the ring any more, which
    can take several retry deadlines.
    """

    def move(extents: list[SourceExtent]) -> None:
        piece = extents[0].offset, _end(extents[-1]) - extents[0].offset
        try:
            with copier.slot() as slot:
                file.read_into(extents, *piece, _in_ring, copier.ring, slot.offset)
                slot.upload(window(), *piece)
        except Exception as error:
            on_failure(error)
            raise

    parallel.each("weights", threads, _pieces(file, copier.slot_size), move, joins=True)


def _pieces(file: SourceFile, limit: int) -> Iterator[list[SourceExtent]]:
    """Yield runs of chunks with no hole between them, of at most `limit` bytes."""
    run: list[SourceExtent] = []
    for extent in _extents(file):
        if run and (extent.hole or _end(extent) - run[0].offset > limit):
            yield run
            run = []
        if not extent.hole:
            run.append(extent)
    if run:
        yield run


def _extents(file: SourceFile) -> Iterator[SourceExtent]:
    """Yield all extents. The next span is listed meanwhile, so that no thread waits for it."""
    span = file.extents(0, SPAN)
    while span:
        following = parallel.background("weights", partial(file.extents, _end(span[-1]), SPAN))
        yield from span
        span = following.result()


def _end(extent: SourceExtent) -> int:
    return extent.offset + extent.size


@contextmanager
def _in_ring(size: int, ring: int, offset: int) -> Iterator[memoryview]:
    """A sink that is a slot of the ring."""
    if (inode := os.fstat(ring).st_ino) not in _rings:
        _rings[inode] = mmap.mmap(ring, 0)
    with suppress(OSError):  # This maps many pages with each fault. It needs Linux 5.14.
        _rings[inode].madvise(_MADV_POPULATE_READ, offset, size)
    yield memoryview(_rings[inode])[offset : offset + size]
