"""Bringing GPU state back into a replica's memory, as fast as the driver reads it.

The driver needs every byte, and reads faster than one process can place pages. It doesn't move this
memory meanwhile. So the pager lends these ranges out, and worker processes copy what they decode
straight into the replica, through its userfaultfd. Zeros take no memory, whether the checkpoint has
dropped them or they are holes in the pages file.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from snapfs.restore import parallel
from snapfs.restore.addresses import AddressMap, Range, blocks, joined
from snapfs.restore.errors import RestoreError
from snapfs.restore.pager import userfaultfd
from snapfs.restore.pager.space import Space
from snapfs.restore.source import SourceExtent, SourceFile

# A chunk that spans two pieces may be decoded twice, which adds 3% at this size.
PIECE = 8 << 20


class Loan(NamedTuple):
    """The missing pages of one mapping. Faults on them wait for whoever holds the loan."""

    file: SourceFile
    fd: int  # The process's userfaultfd.
    missing: AddressMap


@contextmanager
def lent(file: SourceFile, space: Space, start: int, end: int) -> Iterator[Loan]:
    """Borrow a range. If the block exits without an exception, its pages count as placed."""
    ranges, fd, placed = space.lend(start, end - start), space.duplicate_fd(), False
    try:
        space.settle_zeros(start, end - start)
        yield Loan(file, fd, AddressMap(ranges))
        if space.disturbed:
            raise RestoreError("the process moved memory that was still being placed.")
        placed = True
    finally:
        space.take_back(start, end - start, placed=placed)
        if fd >= 0:
            os.close(fd)


def place(loans: Sequence[Loan], threads: int) -> None:
    """Place the state from start to end, which is the order in which the driver reads it."""
    pieces = (
        (loan, *piece)
        for loan in loans
        for span in joined(sorted((part.offset, part.size) for part in loan.missing))
        for piece in blocks(*span, PIECE)
    )
    # The descriptors are closed next, so no thread may still be at work, even after a failure.
    parallel.each("gpu", threads, pieces, lambda piece: _place_piece(*piece), joins=True)


def hole_bytes(file: SourceFile, spans: Iterable[tuple[int, int]]) -> int:
    """Return how much of these (offset, size) of a pages file `place` maps to the zero page."""
    pieces = (piece for span in spans for piece in blocks(*span, PIECE))
    return sum(size for offset, size in pieces if _is_hole(file.extents(offset, size)))


def _is_hole(extents: Sequence[SourceExtent]) -> bool:
    return all(extent.hole for extent in extents)


def _place_piece(loan: Loan, offset: int, size: int) -> None:
    file, fd, missing = loan
    parts = [part._replace(offset=part.offset - offset) for part in missing.stored_at(offset, size)]
    if _is_hole(extents := file.extents(offset, size)):
        for part in parts:
            # The call stops early if a page is in place or has moved. `copy_all` handles both.
            if (done := max(userfaultfd.zero(fd, part.address, part.size), 0)) < part.size:
                userfaultfd.copy_all(fd, part.address + done, bytes(part.size - done))
    else:
        file.read_into(extents, offset, size, _placing, fd, parts)


@contextmanager
def _placing(size: int, fd: int, parts: Sequence[Range]) -> Iterator[memoryview]:
    """A sink that copies each part from its offset in the buffer to its address."""
    if any(part.offset + part.size > size for part in parts):
        raise RestoreError("the file of its pages ends too early.")
    yield (buffer := memoryview(bytearray(size)))
    for part in parts:
        userfaultfd.copy_all(fd, part.address, buffer[part.offset :][: part.size])
