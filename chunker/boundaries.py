"""Where chunks begin and end.

Boundaries depend on the content alone: not on offsets, and not on how the input was split into
blocks. So the same weights cut the same way in a file and in a process's memory. Changing a
constant here changes every id and ends deduplication against all stored data.
"""

from collections.abc import Iterable, Iterator

from pyfastcdc import FastCDC

from snapfs.chunker.ids import Bytes

# These sizes give chunks of about 256 KiB on average. Such a chunk takes 3 ms on one S3 connection,
# so a page fault waits little longer than the round trip. It is also large enough that Python's
# overhead for each chunk is negligible.
MIN_CHUNK = 64 << 10
NORMAL_CHUNK = 192 << 10
MAX_CHUNK = 1 << 20

# A hole is a run of zeros that is stored only as its length. It forces a chunk boundary at each
# end, which isn't worthwhile for shorter runs, since they compress to almost nothing anyway.
MIN_HOLE = 32 << 10

# This many bytes after a chunk's start settle where it ends, since a hole may begin at its end.
LOOK_AHEAD = MAX_CHUNK + MIN_HOLE

# A probe is half as long as the shortest hole, so every hole contains a whole aligned probe.
# Comparing the data with the probe at those positions alone therefore finds every hole.
_PROBE = bytes(MIN_HOLE // 2)
_ZERO_STEPS = (_PROBE, bytes(1024), bytes(64), bytes(8), bytes(1))


def cut(blocks: Iterable[bytes | int]) -> Iterator[Bytes | int]:
    """Yield a stream's chunks and holes in order, holding about one block in memory.

    In both input and output, an integer stands for that many zeros.
    """
    waiting: list[Bytes] = []
    size = 0
    for piece in _find_holes(blocks):
        if isinstance(piece, int):
            yield from _chunks(waiting)
            yield piece
            waiting, size = [], 0
            continue
        waiting.append(piece)
        size += len(piece)
        if size > MAX_CHUNK:
            # The last chunk may end only because the data so far ends there, so it is cut again
            # once more data has arrived.
            *whole, last = _chunks(waiting)
            yield from whole
            waiting, size = [last], len(last)
    yield from _chunks(waiting)


def cut_range(
    blocks: Iterable[bytes | int], at: int, start: int, stop: int
) -> Iterator[tuple[int, Bytes | int]]:
    """Cut a stream from the offset `at`, and yield the pieces that start in a range, with offsets.

    A hole is clipped to the range, but the last chunk may end beyond it. `blocks` must go on for
    `LOOK_AHEAD` bytes after `stop`, or to the stream's end. It is always read to its own end.

    What follows a boundary depends only on the bytes after it. So if `at` is a boundary of the
    whole stream, the pieces are those of `cut`. If it is any offset at least `MIN_HOLE` before
    `start`, the holes are right, and so are all chunks from the first that starts at a boundary.
    """
    for piece in cut(blocks):
        if isinstance(piece, int) and at and piece < MIN_HOLE:
            piece = bytes(piece)  # So few zeros are a hole only if they are the whole stream.
        if isinstance(piece, int):
            first, end = max(at, start), min(at + piece, stop)
            if first < end:
                yield first, end - first
            at += piece
        else:
            if start <= at < stop:
                yield at, piece
            at += len(piece)


def _chunks(pieces: list[Bytes]) -> list[Bytes]:
    data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
    if len(data) <= MIN_CHUNK:
        return [data] if data else []
    cutter = FastCDC(NORMAL_CHUNK, min_size=MIN_CHUNK, max_size=MAX_CHUNK, normalized_chunking=1)
    view = memoryview(data)
    return [view[found.offset : found.offset + found.length] for found in cutter.cut_buf(view)]


def _find_holes(blocks: Iterable[bytes | int]) -> Iterator[Bytes | int]:
    """Turn each run of at least `MIN_HOLE` zeros into its exact length, and all else into bytes."""
    zeros = 0
    only_zeros = True
    for block in blocks:
        for piece in (block,) if isinstance(block, int) else _split_at_zeros(block):
            if isinstance(piece, int):
                zeros += piece
                continue
            if zeros:
                yield zeros if zeros >= MIN_HOLE else bytes(zeros)
            yield piece
            zeros, only_zeros = 0, False
    if zeros:
        yield zeros if zeros >= MIN_HOLE or only_zeros else bytes(zeros)


def _split_at_zeros(block: bytes) -> Iterator[Bytes | int]:
    """Yield a block's data, and the lengths of its holes and of the zeros at its two ends.

    Zeros at an end count however few they are, since the neighbouring block may continue the run.
    """
    if 0 < len(block) < MIN_HOLE and block[0] and block[-1]:  # A fast path, for most small files.
        yield block
        return
    view = memoryview(block)
    start = _zeros_end(block, 0)
    yield start
    if start == len(block):
        return
    stop = _zeros_start(block, len(block))
    for probe in range(start, stop, len(_PROBE)):
        if probe >= start and block.startswith(_PROBE, probe):
            first, end = _zeros_start(block, probe), _zeros_end(block, probe)
            if end - first >= MIN_HOLE:
                yield view[start:first]
                yield end - first
                start = end
    yield view[start:stop]
    yield len(block) - stop


def _zeros_end(block: bytes, at: int) -> int:
    for zeros in _ZERO_STEPS:
        while block.startswith(zeros, at):
            at += len(zeros)
    return at


def _zeros_start(block: bytes, at: int) -> int:
    for zeros in _ZERO_STEPS:
        while block.endswith(zeros, 0, at):
            at -= len(zeros)
    return at
