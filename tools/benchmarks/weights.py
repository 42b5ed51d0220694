"""A file of normally distributed bf16 weights, which compresses about as well as a model's does."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from blake3 import blake3

from tools.benchmarks.lab import expect

BLOCK = 8 << 20
DEVIATION = 0.02  # That of a transformer's weights when they are initialized.
SAMPLED_BLOCKS = 4


class Weights:
    def __init__(self, path: Path, size: int) -> None:
        """Write the file, which is seeded. `size` is a multiple of `BLOCK`."""
        self.path, self.size = path, size

        def write(index: int) -> bytes:
            values = numpy.random.default_rng(index).standard_normal(BLOCK // 2, numpy.float32)
            values *= DEVIATION
            block = values.view(numpy.uint16)[1::2].tobytes()  # The upper half of each float32.
            expect(os.pwrite(file.fileno(), block, index * BLOCK), BLOCK)
            return blake3(block).digest()

        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file, _threads() as pool:
            self._hashes = list(pool.map(write, range(size // BLOCK)))

    def check(self, copy: Path, sample: bool = False) -> None:
        """Compare a copy's size and hashes: of every block, or with `sample` of a few."""
        indexes = range(len(self._hashes))

        def is_wrong(index: int) -> bool:
            block = os.pread(file.fileno(), BLOCK, index * BLOCK)
            return blake3(block).digest() != self._hashes[index]

        expect(copy.stat().st_size, self.size)
        with copy.open("rb") as file, _threads() as pool:
            if sample:  # One at a time, because seeks from several threads can stall a peer.
                wrong = sum(map(is_wrong, indexes[:: max(1, len(indexes) // SAMPLED_BLOCKS)]))
            else:
                wrong = sum(pool.map(is_wrong, indexes))
        if wrong:
            raise AssertionError(f"{wrong} blocks of {copy} are wrong")


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)))
