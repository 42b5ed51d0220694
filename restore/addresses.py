"""The address map: which pages of a process are still missing, and where each lies in its file.

The pager updates the map as the process moves and drops memory. A page that is not listed is either
in place already or must read as zeros. There is no I/O and no locking here.
"""

import os
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

PAGE = os.sysconf("SC_PAGESIZE")


class Range(NamedTuple):
    address: int
    size: int
    offset: int  # Where the range starts in the pages file.


class Move(NamedTuple):
    source: int
    target: int
    size: int


_Key = Callable[[Range], int]
_address: _Key = itemgetter(0)
_offset: _Key = itemgetter(2)


class AddressMap:
    """Ranges that overlap neither in memory nor in the file.

    They are sorted both by address and by offset, because a fault is looked up by its address, and
    fetched bytes by their offset.
    """

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._by_address = sorted(ranges, key=_address)
        self._by_offset = sorted(self._by_address, key=_offset)
        self.size = sum(item.size for item in self._by_address)

    def __iter__(self) -> Iterator[Range]:
        return iter(self._by_address)

    def at(self, address: int, size: int) -> Iterator[Range]:
        """Yield the missing ranges within a range of addresses, clipped to it and in order."""
        return _within(self._by_address, _address, address, size)

    def stored_at(self, offset: int, size: int) -> Iterator[Range]:
        """Yield the missing ranges within a range of the file, clipped to it and in order."""
        return _within(self._by_offset, _offset, offset, size)

    def remove(self, address: int, size: int) -> None:
        for part in list(self.at(address, size)):
            whole = self._by_address.pop(
                bisect_right(self._by_address, part.address, key=_address) - 1
            )
            del self._by_offset[bisect_left(self._by_offset, whole.offset, key=_offset)]
            self.size -= whole.size
            before = part.address - whole.address
            self._add(_cut(whole, 0, before))
            self._add(_cut(whole, before + part.size, whole.size))

    def remove_stored(self, offset: int, size: int) -> None:
        for part in list(self.stored_at(offset, size)):
            self.remove(part.address, part.size)

    def change(self, moved: Iterable[Move], dropped: Iterable[tuple[int, int]]) -> None:
        """Apply several moves at once, and remove the pages in each (address, size) of `dropped`.

        Pages that are moved out of a dropped range are kept. A move replaces any pages that would
        otherwise remain at its target.
        """
        moves = list(moved)
        lifted = [
            part._replace(address=part.address - source + target)
            for source, target, size in moves
            for part in self.at(source, size)
        ]
        for span in (*dropped, *((at, size) for *ends, size in moves for at in ends)):
            self.remove(*span)
        for part in lifted:
            # In a program with a race, two moves may have the same target.
            self.remove(part.address, part.size)
            self._add(part)

    def _add(self, item: Range) -> None:
        if item.size:
            insort(self._by_address, item, key=_address)
            insort(self._by_offset, item, key=_offset)
            self.size += item.size


def _within(ranges: list[Range], key: _Key, start: int, size: int) -> Iterator[Range]:
    for index in range(max(bisect_right(ranges, start, key=key) - 1, 0), len(ranges)):
        item = ranges[index]
        first, last = max(start - key(item), 0), min(start + size - key(item), item.size)
        if last <= 0:
            return
        if first < last:
            yield _cut(item, first, last)


def _cut(item: Range, first: int, last: int) -> Range:
    return Range(item.address + first, last - first, item.offset + first)


def whole_pages(start: int, end: int) -> tuple[int, int]:
    """Return the (start, size) of the pages that lie wholly between two offsets."""
    start += -start % PAGE
    return start, max(end - end % PAGE - start, 0)


def joined(spans: Iterable[tuple[int, int]], gap: int = 0) -> list[tuple[int, int]]:
    """Merge each (start, size) into the previous one if at most `gap` bytes separate them."""
    runs: list[tuple[int, int]] = []
    for start, size in spans:
        if runs and runs[-1][0] <= start <= sum(runs[-1]) + gap:
            first, length = runs[-1]
            runs[-1] = first, max(length, start + size - first)
        else:
            runs.append((start, size))
    return runs


def blocks(start: int, size: int, limit: int) -> Iterator[tuple[int, int]]:
    """Cut a range into (start, size) pieces of at most `limit` bytes."""
    return ((at, min(limit, start + size - at)) for at in range(start, start + size, limit))
