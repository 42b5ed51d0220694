"""The working set: what a recorded start touched, in order, and where to stream it from."""

from typing import NamedTuple

import msgspec

from snapfs.format import record
from snapfs.format.pack import Chunk, ChunkSize, StoredSize


class _WorkingSetBody(msgspec.Struct):
    packs: list[record.PackId]
    chunks: list[tuple[record.Digest, ChunkSize, record.Count, record.Count, StoredSize]]
    paths: list[bytes]
    ranges: list[tuple[record.Count, record.Count, record.Count]]


class WorkingSet(NamedTuple):
    chunks: list[Chunk]
    ranges: list[tuple[bytes, int, int]]  # A file's path, an offset and a size.

    @property
    def packs(self) -> set[str]:
        return {chunk.pack for chunk in self.chunks}

    def serialize(self) -> bytes:
        packs: dict[str, int] = {}
        paths: dict[bytes, int] = {}
        chunks = [
            (c.id, c.size, packs.setdefault(c.pack, len(packs)), c.offset, c.stored)
            for c in self.chunks
        ]
        ranges = [(paths.setdefault(path, len(paths)), at, size) for path, at, size in self.ranges]
        return record.serialize(
            "workset", _WorkingSetBody(list(packs), chunks, list(paths), ranges)
        )

    @classmethod
    def parse(cls, data: bytes, what: str) -> "WorkingSet":
        body = record.parse("workset", data, _WorkingSetBody, what)
        try:
            return cls(
                [
                    Chunk(id, size, body.packs[n], at, length)
                    for id, size, n, at, length in body.chunks
                ],
                [(body.paths[n], at, size) for n, at, size in body.ranges],
            )
        except IndexError as error:
            raise record.damaged(what, "it names a pack or a path that it doesn't list") from error
