"""Where the memory of `weights` and `scratch` blocks lies.

torch asks for segments. A region lays those of one kind and one device end to end, in addresses
that it has reserved, and backs them with slabs. Slabs are fewer and larger than segments, because
each one crosses between processes in a checkpoint and in a restore.
"""

from collections.abc import Iterable, Iterator

from snapfs.app import _cuda
from snapfs.app._cuda import Slab

# The driver maps memory in multiples of this size.
GRANULE = 2 << 20
# Slabs grow with their region up to this size, which bounds the unused end of the last one. Only a
# segment that needs more gets a larger slab.
SLAB = 256 << 20
# Addresses are reserved in steps of this size. They cost no memory, but CRIU has to scan them.
RESERVATION = 32 << 30


class Region:
    def __init__(self, kind: str, device: int) -> None:
        self.kind, self.device = kind, device  # The kind is "weights", "shared" or "scratch".
        self.slabs: list[Slab] = []
        self._segments: dict[int, int] = {}  # The size of the segment at each address.
        # The next segment's address, and the ends of the last slab and of the reservation.
        self._next = self._mapped = self._reserved = 0

    @property
    def size(self) -> int:
        return sum(slab.size for slab in self.slabs)

    def allocate(self, size: int) -> int:
        size = _round_up(size)
        if self._next + size > self._reserved:
            reservation = max(size, RESERVATION)
            self._next = self._mapped = _cuda.reserve(reservation)
            self._reserved = self._mapped + reservation
        if (missing := self._next + size - self._mapped) > 0:
            usual = min(_round_up(self.size // 2), SLAB, self._reserved - self._mapped)
            try:
                (slab := Slab(self.device, self._mapped, max(missing, usual))).create()
            except _cuda.CudaError:  # The GPU may still have room for the segment alone.
                (slab := Slab(self.device, self._mapped, missing)).create()
            self.slabs.append(slab)
            self._mapped += slab.size
        address, self._next = self._next, self._next + size
        self._segments[address] = size
        return address

    def free(self, address: int) -> None:
        """Forget a segment, and release the slabs that no other segment lies in."""
        del self._segments[address]
        for slab in [slab for slab in self.slabs if not any(_clip(self._segments.items(), slab))]:
            for call in (*_cuda.synchronize(self.device), *slab.release()):
                call()
            self.slabs.remove(slab)
            if slab.address + slab.size == self._mapped:
                self.seal()

    def seal(self) -> None:
        """Put no further segment into the slabs that exist."""
        self._next = self._mapped

    def offsets(self, ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """Yield where each (address, size) lies if the slabs are laid end to end."""
        start = 0
        for slab in self.slabs:
            for address, size in _clip(ranges, slab):
                yield start + address - slab.address, size
            start += slab.size


def _clip(ranges: Iterable[tuple[int, int]], slab: Slab) -> Iterator[tuple[int, int]]:
    first, last = slab.address, slab.address + slab.size
    for address, size in ranges:
        if address < last and first < address + size:
            yield (start := max(address, first)), min(address + size, last) - start


def _round_up(size: int) -> int:
    return -(-size // GRANULE) * GRANULE
