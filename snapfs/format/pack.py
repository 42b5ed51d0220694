"""Packs: many stored chunks in one immutable object, which ends with its own list of contents."""

from typing import Annotated

import msgspec

from snapfs.chunker import codec
from snapfs.chunker.ids import Bytes, chunk_id
from snapfs.format import keys, limits, record
from snapfs.format.record import ObjectCipher

ChunkSize = Annotated[int, msgspec.Meta(ge=1, le=limits.CHUNK)]
StoredSize = Annotated[int, msgspec.Meta(ge=1, le=limits.CHUNK + 1 + limits.CIPHER_OVERHEAD)]

HEADER = record.first_line("pack")
_FOOTER = 4  # The length of the serialized contents, little-endian.


class Chunk(msgspec.Struct, frozen=True, order=True, gc=False):
    """A chunk, and one place where it is stored.

    A command may hold millions of these. If they were named tuples, Python's garbage collector
    would visit every one in each of its full collections.
    """

    id: bytes
    size: int
    pack: str
    offset: int
    stored: int

    @property
    def end(self) -> int:
        return self.offset + self.stored

    def decrypt(self, stored: Bytes, cipher: ObjectCipher | None) -> Bytes:
        """Return the encoded bytes, which are the stored ones unless the pack has a cipher."""
        if (encoded := cipher.decrypt(stored, self.id) if cipher else stored) is None:
            raise record.damaged(self._label(), record.NOT_AUTHENTIC)
        return encoded

    def decode(self, encoded: Bytes) -> Bytes:
        """Decode the bytes and check them against the id."""
        try:
            plain = codec.decode(encoded, self.size)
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

    def __init__(self, id: str | None = None, cipher: ObjectCipher | None = None) -> None:
        self.id, self._cipher = id or keys.fresh_name(), cipher
        self.chunks: list[Chunk] = []
        self.size = len(HEADER)
        self._parts: list[Bytes] = [HEADER]

    def add(self, id: bytes, size: int, encoded: bytes) -> Chunk:
        stored = self._cipher.encrypt(encoded, id) if self._cipher else encoded
        chunk = Chunk(id, size, self.id, self.size, len(stored))
        self.chunks.append(chunk)
        self._parts.append(stored)
        self.size = chunk.end
        return chunk

    def finish(self) -> list[Bytes]:
        listed = [(chunk.id, chunk.size, chunk.stored) for chunk in self.chunks]
        contents = record.serialize("contents", _Contents(self.id, listed))
        if self._cipher:
            contents = record.encrypt(contents, self._cipher)
        return [*self._parts, contents, len(contents).to_bytes(_FOOTER, "little")]


def contents_length(pack: str, tail: bytes, pack_size: int) -> int:
    """Say how many of a pack's last bytes `contents` needs. `tail` must have at least four."""
    length = int.from_bytes(tail[-_FOOTER:], "little") + _FOOTER
    if length > min(limits.RECORD, pack_size - len(HEADER)):
        raise record.damaged(keys.PACKS + pack, "it doesn't end with a list of contents")
    return length


def contents(
    pack: str, tail: bytes, pack_size: int, cipher: ObjectCipher | None = None
) -> list[Chunk]:
    what = keys.PACKS + pack
    length = contents_length(pack, tail, pack_size)
    data = tail[-length:-_FOOTER]
    if cipher:
        data = record.decrypt(data, cipher, what)
    found = record.parse("contents", data, _Contents, what)
    chunks, offset = [], len(HEADER)
    for id, size, stored in found.chunks:
        chunks.append(Chunk(id, size, pack, offset, stored))
        offset += stored
    if found.pack != pack or offset + length != pack_size:
        raise record.damaged(what, "its list of contents doesn't describe it")
    return chunks
