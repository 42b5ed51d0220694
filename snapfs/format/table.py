"""Building tables from the bottom up, in one pass and in bounded memory.

Where a metadata block ends follows from its content, as with chunks. So a tree always gives the
same blocks and the same id, and a small change leaves most blocks unchanged, to be deduplicated.
"""

import zlib
from collections.abc import Callable

from snapfs.format import block, record
from snapfs.format.block import Item, Placed, Row
from snapfs.format.entry import Entry
from snapfs.format.pack import Chunk

# Blocks average about 750 members, or 50 KB: one is read in a millisecond, and two levels of
# them hold half a million entries.
MIN_MEMBERS = 256
END_ONE_IN = 512
FULL_BYTES = 512 << 10

# A file with this many extents or fewer lists them in its entry, which saves a round trip.
INLINE_ITEMS = 128

# Stores a block's bytes as a chunk.
StoreBlock = Callable[[bytes], Chunk]


class _BlockEnd:
    """Says after which member a block ends."""

    def __init__(self) -> None:
        self._members = self._bytes = 0

    def after(self, member: Item | Row, name: bytes) -> bool:
        self._members += 1
        self._bytes += len(record.encode(member))
        chosen = self._members >= MIN_MEMBERS and zlib.crc32(name) % END_ONE_IN == 0
        if chosen or self._bytes >= FULL_BYTES:
            self._members = self._bytes = 0
            return True
        return False


class ItemTable:
    """One level of a table, which starts the level above it when its first block ends."""

    def __init__(self, store: StoreBlock, level: int = 0) -> None:
        self._store = store
        self._open = Placed(level, [], [])
        self._end = _BlockEnd()
        self._above: ItemTable | None = None

    def add(self, item: Item, chunk: Chunk | None) -> None:
        self._open.items.append(item)
        self._open.chunks.append(chunk)
        if self._end.after(item, item.key or item.digest or b"hole"):
            self._close_block()

    def finish(self) -> Placed:
        """Return the table's top, which is for the caller to store."""
        if self._above is None and len(self._open.items) <= INLINE_ITEMS:
            return self._open
        above = self._close_block() if self._open.items or not self._above else self._above
        return above.finish()

    def _close_block(self) -> "ItemTable":
        full, self._open = self._open, Placed(self._open.level, [], [])
        digest, data = block.encode(full)
        link = Item(sum(item.weight for item in full.items), digest, full.items[0].key)
        self._above = self._above or ItemTable(self._store, full.level + 1)
        self._above.add(link, self._store(data))
        return self._above


class EntryTable:
    def __init__(self, store: StoreBlock) -> None:
        self._store = store
        self._rows: list[tuple[Row, Placed]] = []
        self._end = _BlockEnd()
        self._above: ItemTable | None = None

    def add(self, entry: Entry, extents: Placed) -> None:
        row = Row.of(entry, extents.level, extents.items)
        self._rows.append((row, extents))
        if self._end.after(row, row.key):
            self._close_block()

    def finish(self) -> tuple[bytes, bytes]:
        """Return the hash and the bytes of the root block."""
        if self._above is None:
            return block.encode(None, self._rows)
        if self._rows:
            self._close_block()
        return block.encode(self._above.finish())

    def _close_block(self) -> None:
        rows, self._rows = self._rows, []
        digest, data = block.encode(None, rows)
        self._above = self._above or ItemTable(self._store, 1)
        self._above.add(Item(len(rows), digest, rows[0][0].key), self._store(data))
