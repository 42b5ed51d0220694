"""Packs: many stored chunks in one immutable object, which ends with its own list of contents."""

from typing import Annotated, NamedTuple

import msgspec

from snapfs.chunker import codec
from snapfs.chunker.ids import Bytes, chunk_id
from snapfs.format import keys, limits, record

ChunkSize = Annotated[int, msgspec.Meta(ge=1, le=limits.CHUNK)]
StoredSize = Annotated[int, msgspec.Meta(ge=1, le=limits.CHUNK + 1)]

HEADER = record.first_line("pack")
_FOOTER = 4  # The length of the serialized contents, little-endian.


class Chunk(NamedTuple):
    """A chunk, and one place where it is stored."""

    id: bytes
    size: int
    pack: str
    offset: int
    stored: int

    @property
    def end(self) -> int:
        return self.offset + self.stored

    def decode(self, stored: Bytes) -> Bytes:
        """Decode the stored bytes and check them against the id."""
        try:
            plain = codec.decode(stored, self.size)
        except codec.CodecError as error:
            raise record.damaged(self._label(), str(error)) from error
        if chunk_id(plain) != self.id:
            raise record.damaged(self._label(), "its bytes don't match its id")
        return plain

    def _label(self) -> str:
        return f"the chunk at byte {self.offset} of {keys.PACKS}{self.pack}"


class _Contents(msgspec.Struct):
    pack: record.PackId
    chunks: list[tuple[record.Digest, ChunkSize, StoredSize]]


class PackBuilder:
    """Collects a pack's parts without copying them. A chunk's place is known once it is added."""

    def __init__(self, id: str | None = None) -> None:
        self.id = id or keys.fresh_name()
        self.chunks: list[Chunk] = []
        self.size = len(HEADER)
        self._parts = [HEADER]

    def add(self, id: bytes, size: int, stored: bytes) -> Chunk:
        chunk = Chunk(id, size, self.id, self.size, len(stored))
        self.chunks.append(chunk)
        self._parts.append(stored)
        self.size = chunk.end
        return chunk

    def finish(self) -> list[bytes]:
        listed = [(chunk.id, chunk.size, chunk.stored) for chunk in self.chunks]
        contents = record.serialize("contents", _Contents(self.id, listed))
        return [*self._parts, contents, len(contents).to_bytes(_FOOTER, "little")]


def contents_length(pack: str, tail: bytes, pack_size: int) -> int:
    """Say how many of a pack's last bytes `contents` needs. `tail` must have at least four."""
    length = int.from_bytes(tail[-_FOOTER:], "little") + _FOOTER
    if length > min(limits.RECORD, pack_size - len(HEADER)):
        raise record.damaged(keys.PACKS + pack, "it doesn't end with a list of contents")
    return length


def contents(pack: str, tail: bytes, pack_size: int) -> list[Chunk]:
    what = keys.PACKS + pack
    length = contents_length(pack, tail, pack_size)
    found = record.parse("contents", tail[-length:-_FOOTER], _Contents, what)
    chunks, offset = [], len(HEADER)
    for id, size, stored in found.chunks:
        chunks.append(Chunk(id, size, pack, offset, stored))
        offset += stored
    if found.pack != pack or offset + length != pack_size:
        raise record.damaged(what, "its list of contents doesn't describe it")
    return chunks
