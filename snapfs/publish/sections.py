"""Cutting one large file on many cores, with exactly the result of cutting it from its start.

Each job cuts a section. It can't know where the section's first chunk starts, so it begins a little
earlier. Cuts that begin at different offsets soon meet at a boundary, and agree from there on.

The stitcher takes the sections in order. It accepts a section's pieces only from one that starts
where the accepted pieces end. If there is none, it has the gap cut again from that known boundary.
So a wrong guess costs time, and never changes the result.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from snapfs.chunker import codec
from snapfs.chunker.boundaries import LOOK_AHEAD, MAX_CHUNK, cut_range
from snapfs.chunker.ids import Bytes, chunk_id
from snapfs.publish.content import Content, PendingChunk
from snapfs.publish.files import DiskFile
from snapfs.publish.offload import Offload
from snapfs.publish.parts import OnDisk
from snapfs.telemetry import trace
from snapfs.workers.job import Context

# A section takes a core about 40 ms, of which a tenth goes to the bytes beyond its two ends.
SECTION = 32 << 20
# A job begins at least this far before its section. It must be no less than the shortest hole.
LEAD_IN = 2 << 20
# A gap is first cut again for this many bytes, which is nearly always enough to meet the section.
FIRST_REPAIR = 2 << 20

# Packs are planned before their chunks are encoded. To predict the stored sizes, a job encodes a
# sample of this size once in every so many bytes, which adds under 1% to the encoding.
SAMPLE = 16 << 10
SAMPLE_EVERY = 2 << 20

# An offset, a size, an id that is empty for a hole, and the predicted stored size.
Piece = tuple[int, int, bytes, int]


class CutRange(NamedTuple):
    file: DiskFile
    begin: int  # The cutting begins here, but only pieces from `start` on are wanted.
    start: int
    stop: int


class Stitcher:
    """Collects a file's `content`. `advance` is called with the number of bytes that were added."""

    def __init__(self, file: DiskFile, offload: Offload, advance: Callable[[int], None]) -> None:
        self._file, self._offload, self._advance = file, offload, advance
        self._end = 0  # Where the accepted pieces end.
        self.content = Content()
        self.content.size, self.content.is_complete = file.size, not file.size

    def sections(self) -> Iterator["Section"]:
        file, start = self._file, 0
        while start < file.size:
            data = file.skip_hole(start)
            stop = min(data + SECTION, file.size)
            begin = start - LEAD_IN
            if self._is_in_uniform_data():
                begin -= (begin - self._end) % MAX_CHUNK
            yield Section(self, CutRange(file, max(begin, 0), start, stop), stop - data)
            start = stop

    def accept(self, pieces: list[Piece], stop: int) -> list[PendingChunk]:
        """Take the pieces of the next section, which ends at `stop`. Return its true chunks."""
        chunks: list[PendingChunk] = []
        before, reach = self._end, FIRST_REPAIR
        starts = {piece[0]: index for index, piece in enumerate(pieces)}
        while self._end < stop and self._end not in starts:
            gap = CutRange(self._file, self._end, self._end, min(self._end + reach, stop))
            (found,) = self._offload.run(gap.stop - gap.start, _cut, [gap])
            # The section has every hole, so this never takes one, which the gap may have clipped.
            chunks += self._append(takewhile(lambda piece: piece[0] not in starts, found))
            reach = SECTION
        if self._end < stop:
            chunks += self._append(pieces[starts[self._end] :])
        self.content.is_complete = self._end == self._file.size
        self._advance(self._end - before)
        return chunks

    def _append(self, found: Iterable[Piece]) -> Iterator[PendingChunk]:
        pieces = self.content.pieces
        for offset, size, id, predicted in found:
            self._end = offset + size
            if id:
                chunk = PendingChunk()
                chunk.id, chunk.size, chunk.source = id, size, OnDisk(self._file, offset, predicted)
                pieces.append(chunk)
                yield chunk
            elif pieces and isinstance(pieces[-1], int):
                pieces[-1] += size
            else:
                pieces.append(size)

    def _is_in_uniform_data(self) -> bool:
        """Uniform data has only chunks of the largest size, so cuts must be in step to meet."""
        last = self.content.pieces[-1] if self.content.pieces else 0
        return isinstance(last, PendingChunk) and last.size == MAX_CHUNK


class Section:
    def __init__(self, stitcher: Stitcher, range: CutRange, size: int) -> None:
        self._stitcher, self.range = stitcher, range
        self.size = size  # Without a hole at its start.
        self.pieces: list[Piece] = []

    def stitch(self) -> list[PendingChunk]:
        """Call this after `cut_sections`, for a file's sections in their order."""
        return self._stitcher.accept(self.pieces, self.range.stop)


def cut_sections(offload: Offload, sections: Sequence[Section]) -> None:
    """Give each section its pieces, in one job."""
    if sections:
        size = sum(section.size for section in sections)
        results = offload.run(size, _cut, [section.range for section in sections])
        for section, pieces in zip(sections, results, strict=True):
            section.pieces = pieces


def _cut(_: Context, ranges: list[CutRange]) -> list[list[Piece]]:
    with trace.span("work", "cut"):
        return [list(_pieces(*each)) for each in ranges]


def _pieces(file: DiskFile, begin: int, start: int, stop: int) -> Iterator[Piece]:
    blocks = file.blocks(begin, min(stop + LOOK_AHEAD, file.size))
    ratio, next_sample = 1.0, 0
    for offset, piece in cut_range(blocks, begin, start, stop):
        if isinstance(piece, int):
            yield offset, piece, b"", 0
            continue
        if offset >= next_sample:
            ratio, next_sample = _ratio(piece), offset + SAMPLE_EVERY
        yield offset, len(piece), chunk_id(piece), int(len(piece) * ratio)


def _ratio(chunk: Bytes) -> float:
    sample = chunk[-SAMPLE:]
    return len(codec.encode(sample)) / len(sample)
