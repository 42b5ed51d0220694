"""Memory that the deciding process shares with its workers.

Only the deciding process allocates. A lease is an ordinary `memoryview`, and its range is free
again once that view and all slices of it are gone. So bytes can't change under anyone who still
holds them. The lowest free range is always taken, which keeps reusing pages that are mapped.
"""

import ctypes
import mmap
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Iterable

from snapfs.chunker.ids import Bytes
from snapfs.restore.linux import syscalls

UNIT = 128 << 10
MAX_LEASE = 1 << 30

_FREE, _TAKEN = b"\0", b"\1"


class _Lease(ctypes.Array[ctypes.c_char]):
    """The object behind a lease's views. They cover only the leased part of its nominal length."""

    _type_, _length_ = ctypes.c_char, MAX_LEASE
    arena: "Arena"
    first: int
    units: int

    def __del__(self) -> None:
        # This may run at any point of any thread, so it must not take a lock.
        self.arena.returned.append((self.first, self.units))


class Arena:
    def __init__(self, size: int) -> None:
        """Reserve addresses. A page takes memory only from its first use."""
        self._units = bytearray(size // UNIT)
        self.fd = syscalls.memfd_create("snapfs-arena")
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.ftruncate(self.fd, len(self._units) * UNIT)
        self._mapping = mmap.mmap(self.fd, 0)
        self.memory = memoryview(self._mapping)
        self._address = _address(self.memory)
        self._lock = threading.Lock()
        self.returned: deque[tuple[int, int]] = deque()

    def lease(self, size: int) -> memoryview | None:
        """Return `size` writable bytes with any old content, or None if there is no room."""
        units = max(-(-size // UNIT), 1)
        with self._lock:
            self._take_back()
            if size > MAX_LEASE or (first := self._units.find(_FREE * units)) < 0:
                return None
            self._units[first : first + units] = _TAKEN * units
        lease = _Lease.from_address(self._address + first * UNIT)
        lease.arena, lease.first, lease.units = self, first, units
        return memoryview(lease).cast("B")[:size]

    def offset(self, data: Bytes) -> int | None:
        """Return where a lease, or a slice of one, starts in `memory`. Other bytes give None."""
        owner = data.obj if isinstance(data, memoryview) else None
        if data and isinstance(owner, _Lease) and owner.arena is self:
            return _address(memoryview(data)) - self._address
        return None

    def share(self, data: Bytes) -> memoryview | None:
        """Return these bytes as a view of the arena, after a copy if they lie elsewhere."""
        if isinstance(data, memoryview) and self.offset(data) is not None:
            return data
        if (lease := self.lease(len(data))) is not None:
            lease[:] = data
        return lease

    def trim(self) -> None:
        """Give the pages of all free ranges back to the kernel."""
        with self._lock:
            self._take_back()
            for free in re.finditer(_FREE + b"+", self._units):
                self._mapping.madvise(mmap.MADV_REMOVE, free.start() * UNIT, len(free[0]) * UNIT)

    def _take_back(self) -> None:
        while self.returned:
            first, units = self.returned.popleft()
            self._units[first : first + units] = _FREE * units


def merged(parts: Iterable[Bytes]) -> list[Bytes]:
    """Return the same bytes, with each run of neighbours in one lease as a single view."""
    runs: list[Bytes] = []
    owner: object = None
    whole, start, end = memoryview(b""), 0, 0
    for part in filter(None, parts):
        if not (isinstance(part, memoryview) and isinstance(part.obj, _Lease)):
            runs.append(part)
            owner = None
            continue
        at = _address(part) - ctypes.addressof(part.obj)
        if part.obj is owner and at == end:
            runs.pop()
        else:
            owner, whole, start = part.obj, memoryview(part.obj).cast("B"), at
        runs.append(whole[start : (end := at + len(part))])
    return runs


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
