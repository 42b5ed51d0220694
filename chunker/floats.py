"""Splits floating-point data into byte planes. A plane holds the same byte of every number.

In trained weights only a number's top byte, which holds the sign and most of the exponent, is
predictable. Compressing that plane alone is faster than compressing whole numbers, and gives a
smaller result. Planes are separated and joined with integer shifts and casts, which numpy
vectorises, whereas a strided copy would go byte by byte.
"""

from typing import NamedTuple

import numpy as np

from snapfs.chunker.ids import Bytes

# Thresholds of entropy, in bits per byte, as measured over the sample. There, random bytes measure
# 7.8, the low byte of bf16 nearly as much, the top byte of bf16 and fp32 about 3, and the top byte
# of fp16 about 5.5.
NOISE = 7.5
_MANTISSA = 7.0
_EXPONENT = 6.5

_SAMPLE_WORDS = 1024
_PLANE_BINS = np.arange(4, dtype=np.intp) * 256


class FloatLayout(NamedTuple):
    width: int  # Bytes in a number: 2 or 4.
    skip: int  # Bytes before the first whole number, since chunks are cut anywhere.

    def count(self, size: int) -> int:
        return (size - self.skip) // self.width


def entropies(data: Bytes) -> list[float]:
    """Estimate the entropy of the bytes at each offset modulo 4."""
    words = np.frombuffer(data, np.uint8, len(data) // 4 * 4).reshape(-1, 4)
    # The step is odd so that it doesn't line up with the length of a tensor's rows.
    sample = words[:: len(words) // _SAMPLE_WORDS | 1]
    counts = np.bincount((sample + _PLANE_BINS).ravel(), minlength=1024).reshape(4, 256)
    bits = np.log2(len(sample)) - (counts * np.log2(np.maximum(counts, 1))).sum(1) / len(sample)
    return [float(value) for value in bits]


def layout(bits: list[float]) -> FloatLayout | None:
    """Return the width and alignment of the numbers, if these entropies are typical of floats."""
    tops = [offset for offset in range(4) if bits[offset] < _EXPONENT]
    if sum(value > _MANTISSA for value in bits) + len(tops) < 4:
        return None
    if len(tops) == 1:
        return FloatLayout(4, (tops[0] + 1) % 4)
    if tops in ([0, 2], [1, 3]):
        return FloatLayout(2, (tops[0] + 1) % 2)
    return None


def split(data: Bytes, layout: FloatLayout) -> tuple[list[Bytes], Bytes]:
    """Return what stays raw (the low planes, then the bytes at both ends) and the top plane."""
    count = layout.count(len(data))
    ends = [data[: layout.skip], data[layout.skip + count * layout.width :]]
    numbers = np.frombuffer(data, f"<u{layout.width}", count, layout.skip)
    low: list[Bytes] = []
    if layout.width == 4:
        low.append(numbers.astype("<u2").data.cast("B"))
        numbers = (numbers >> 16).astype("<u2")
    low.append(numbers.astype(np.uint8).data)
    return [*low, *ends], (numbers >> 8).astype(np.uint8).data


def join(rest: Bytes, top: Bytes, layout: FloatLayout) -> Bytes:
    """Undo `split`."""
    count, (width, skip) = len(top), layout
    ends = rest[count * (width - 1) :]
    # Shift the chunk within its buffer so that the numbers are aligned, or numpy would copy them.
    pad = -skip % width
    plain = np.empty(pad + len(rest) + count, np.uint8).data[pad:]
    plain[:skip] = ends[:skip]
    plain[skip + count * width :] = ends[skip:]
    numbers = np.frombuffer(plain, f"<u{width}", count, skip)
    high = numbers if width == 2 else np.empty(count, "<u2")
    np.multiply(np.frombuffer(top, np.uint8), np.uint16(1 << 8), out=high, dtype=np.uint16)
    high |= np.frombuffer(rest, np.uint8, count, count * (width - 2))
    if width == 4:
        np.multiply(high, np.uint32(1 << 16), out=numbers, dtype=np.uint32)
        numbers |= np.frombuffer(rest, "<u2", count)
    return plain
