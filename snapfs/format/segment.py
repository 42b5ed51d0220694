"""Index segments: hints that say in which pack to look for a chunk.

A hint is only the start of an id. A publisher that follows one reads the pack's own list of
contents, so a lost, stale or wrong segment can waste space, but never loses data.
"""

from collections.abc import Iterable

import msgspec

from snapfs.format import record
from snapfs.format.pack import Chunk

PREFIX = 8


class Hints(msgspec.Struct, array_like=True):
    pack: record.PackId
    prefixes: bytes  # The first `PREFIX` bytes of each chunk's id, joined.

    @classmethod
    def of(cls, pack: str, chunks: Iterable[Chunk]) -> "Hints":
        return cls(pack, b"".join(chunk.id[:PREFIX] for chunk in chunks))


def serialize(packs: list[Hints]) -> bytes:
    """Encode a segment. Older packs come first."""
    return record.serialize("index", packs)


def parse(data: bytes, what: str) -> list[Hints]:
    return record.parse("index", data, list[Hints], what)
