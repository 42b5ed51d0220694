"""Metadata blocks: the nodes of the table of a snapshot's entries, or of one file's extents.

A table is a B-tree whose blocks are stored as chunks. Each block has two parts. Its *content*
names chunks and lower blocks by hash, and is the only part that the snapshot's id depends on. Its
*places* say in which pack and at which offset those lie. A wrong place can only make a read fail,
because the bytes that it leads to are checked against the content.
"""

import stat
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

import msgspec

from snapfs.chunker.ids import ID_SIZE, Bytes, chunk_id
from snapfs.errors import CorruptError
from snapfs.format import limits, record
from snapfs.format.entry import Entry, order, problem
from snapfs.format.pack import Chunk, ChunkSize, StoredSize

_Level = Annotated[int, msgspec.Meta(ge=0, lt=limits.LEVELS)]
_U32 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
_BILLION = 10**9


class Item(msgspec.Struct, array_like=True, gc=False):
    """An extent at level 0. At a higher level, a link to a block one level down."""

    # How many bytes of the file it covers or, in a table of entries, how many entries.
    weight: Annotated[int, msgspec.Meta(ge=1, le=limits.FILE)]
    digest: bytes  # A chunk's id, the hash of a block's content, or empty for a hole.
    key: bytes = b""  # In a table of entries, the first key of the lower block.


class Row(msgspec.Struct, array_like=True, gc=False):
    """An entry, with the top of its table of extents."""

    key: bytes
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o177777)]
    uid: _U32
    gid: _U32
    seconds: Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
    nanoseconds: Annotated[int, msgspec.Meta(ge=0, lt=_BILLION)]
    target: bytes
    device: tuple[_U32, _U32]
    xattrs: tuple[tuple[bytes, bytes], ...]
    nlink: Annotated[int, msgspec.Meta(ge=1, lt=1 << 32)]
    link: bytes
    level: _Level
    # Python's garbage collector stops visiting a tuple of such items, but visits a list for ever.
    # Readers cache hundreds of thousands of rows, so this and each row's places are tuples.
    items: tuple[Item, ...]

    @classmethod
    def of(cls, entry: Entry, level: int, items: list[Item]) -> "Row":
        seconds, nanoseconds = divmod(entry.mtime_ns, _BILLION)
        return cls(
            order(entry.path), entry.mode, entry.uid, entry.gid, seconds, nanoseconds,
            entry.target, entry.device, entry.xattrs, entry.nlink, entry.link, level,
            tuple(items),
        )  # fmt: skip


class _HashedPart(msgspec.Struct, array_like=True):
    level: _Level
    items: list[Item]
    rows: list[Row]


class _Place(msgspec.Struct, array_like=True, gc=False):
    pack: record.Count  # An index into the block's list of packs.
    offset: record.Count
    stored: StoredSize
    block: tuple[record.Digest, ChunkSize] | None  # A lower block's id and size as a chunk.


_Places = list[tuple[_Place | None, ...]]


class _Stored(msgspec.Struct, array_like=True):
    content: bytes
    packs: list[record.PackId]
    # Each tuple has a place for each item. A block of rows has one such tuple for each row,
    # and a block of items has a single one.
    places: _Places


class Placed(NamedTuple):
    """Items, each with the chunk that it stands for."""

    level: int
    items: list[Item]
    chunks: list[Chunk | None]


def encode(items: Placed | None, rows: Sequence[tuple[Row, Placed]] = ()) -> tuple[bytes, bytes]:
    """Return the hash and the bytes of a block that holds either items or rows."""
    packs: dict[str, int] = {}

    def place(chunk: Chunk | None, level: int) -> _Place | None:
        if chunk is None:
            return None
        block = (chunk.id, chunk.size) if level else None
        return _Place(packs.setdefault(chunk.pack, len(packs)), chunk.offset, chunk.stored, block)

    if items:
        content, groups = _HashedPart(items.level, items.items, []), [items]
    else:
        content, groups = _HashedPart(0, [], [row for row, _ in rows]), [top for _, top in rows]
    places = [tuple([place(chunk, group.level) for chunk in group.chunks]) for group in groups]
    encoded = record.encode(content)
    return chunk_id(encoded), record.encode(_Stored(encoded, list(packs), places))


class MetadataBlock:
    """A decoded block. Entries and chunks are built, and checked, when they are asked for."""

    def __init__(self, content: _HashedPart, packs: list[str], places: _Places):
        self.level, self.items, self.rows = content.level, content.items, content.rows
        self._packs, self._places = packs, places
        self._checked: set[int] = set()
        self.starts: Sequence[int]  # The weight before each item or row, then the total.
        if self.rows:
            self.keys = [row.key for row in self.rows]
            self.starts = range(len(self.rows) + 1)
            sound = len(places) == len(self.rows) and not self.items and not self.level
        else:
            self.keys = [item.key for item in self.items]
            self.starts = [0, *accumulate(item.weight for item in self.items)]
            sound = len(places) == 1 and len(places[0]) == len(self.items)
        if not sound or self.weight > limits.FILE:
            raise _damaged("a metadata block's parts don't agree")
        if any(self.keys) and any(left >= right for left, right in pairwise(self.keys)):
            raise _damaged("its entries are out of order")

    @classmethod
    def decode(cls, data: Bytes, digest: bytes) -> "MetadataBlock":
        stored = record.decode(data, _Stored, _WHAT)
        if chunk_id(stored.content) != digest:
            raise _damaged("a metadata block doesn't match its hash")
        return cls(record.decode(stored.content, _HashedPart, _WHAT), stored.packs, stored.places)

    @property
    def weight(self) -> int:
        return self.starts[-1]

    def chunk(self, index: int) -> Chunk | None:
        """Return where an item's chunk or lower block lies, or None for a hole."""
        item, place = self.items[index], self._places[0][index]
        if not item.digest and not self.level:
            return None
        if place is None or place.pack >= len(self._packs) or len(item.digest) != ID_SIZE:
            raise _damaged("a chunk has no place")
        id, size = place.block if self.level and place.block else (item.digest, item.weight)
        if size > limits.CHUNK:
            raise _damaged(f"a chunk is over the limit of {limits.CHUNK} bytes")
        return Chunk(id, size, self._packs[place.pack], place.offset, place.stored)

    def check_below(self, index: int, block: "MetadataBlock") -> None:
        """Check a lower block against the item that links to it.

        This guarantees that every search ends, and that searches by key and by position agree.
        """
        if index in self._checked:  # The item names it by its hash, so it can't have changed.
            return
        item = self.items[index]
        if (block.level, block.weight, block.keys[:1]) != (self.level - 1, item.weight, [item.key]):
            raise _damaged("a metadata block is not what its link says")
        if item.key and index + 1 < len(self.keys) and block.keys[-1] >= self.keys[index + 1]:
            raise _damaged("its entries are out of order")
        self._checked.add(index)

    def entry(self, index: int) -> Entry:
        if not self.rows:
            raise _damaged("a metadata block of entries holds none")
        row = self.rows[index]
        parent, _, name = row.key.partition(b"\0")
        entry = Entry(
            parent + b"/" + name if parent else name,
            row.mode,
            row.uid,
            row.gid,
            row.seconds * _BILLION + row.nanoseconds,
            sum(item.weight for item in row.items),
            row.target,
            row.device,
            row.xattrs,
            row.nlink,
            row.link,
        )
        if why := problem(entry):
            raise _damaged(f"an entry {why}")
        if order(entry.path) != row.key or (row.items and not stat.S_ISREG(row.mode)):
            raise _damaged("an entry's parts don't agree")
        return entry

    def table(self, index: int) -> "MetadataBlock":
        """Return the top of an entry's table of extents."""
        row = self.rows[index]
        return MetadataBlock(
            _HashedPart(row.level, list(row.items), []), self._packs, [self._places[index]]
        )


_WHAT = "the snapshot's metadata"


def _damaged(why: str) -> CorruptError:
    return record.damaged(_WHAT, why)
