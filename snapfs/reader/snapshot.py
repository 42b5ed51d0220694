"""A snapshot's tree and files, with each page and chunk fetched when it is first needed."""

import stat
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from snapfs.chunker.ids import Bytes
from snapfs.errors import NotFoundError
from snapfs.format import record
from snapfs.format.block import MetadataBlock
from snapfs.format.entry import Entry, order
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.workset import WorkingSet
from snapfs.reader.queue import AHEAD, DEMAND, GPU, HOT, RANKS
from snapfs.telemetry import trace
from snapfs.text import printable

if TYPE_CHECKING:
    from snapfs.reader import Reader

# When blocks are read in order, this many are fetched ahead, in about one request.
BLOCKS_AHEAD = 16


class Node(NamedTuple):
    ino: int  # The entry's position, from 1.
    entry: Entry
    block: MetadataBlock
    row: int


class Extent(NamedTuple):
    offset: int
    size: int
    chunk: Chunk | None

    @property
    def stored(self) -> int:
        return self.chunk.stored if self.chunk else 0

    @property
    def id(self) -> bytes | None:
        return self.chunk.id if self.chunk else None

    @property
    def hole(self) -> bool:
        return self.chunk is None


class Touch(NamedTuple):
    """A chunk that was read while recording, and each (path, offset) that it was read at."""

    chunk: Chunk
    places: set[tuple[bytes, int]]


class Snapshot:
    def __init__(self, reader: "Reader", head: Head, *, record: bool = False) -> None:
        self.reader = reader
        self.head = head
        self.id = head.id
        self.description: dict[str, Any] = head.description
        self.workset: WorkingSet | None = None
        self.recording = record
        self._direct = False
        self.touched: dict[bytes, Touch] | None = {} if record else None

    def find(self, path: bytes) -> Node | None:
        """Look up a path, following no symbolic link."""
        key = order(path)
        block, row, position = self._seek(key)
        if row < len(block.keys) and block.keys[row] == key:
            return Node(position + 1, block.entry(row), block, row)
        return None

    def node(self, ino: int) -> Node:
        for node in self._scan(ino - 1, b"", ahead=False) if ino > 0 else ():
            return node
        raise NotFoundError(f"snapshot {self.id} has no inode {ino}.")

    def children(self, directory: Node, start: int = 0) -> Iterator[Node]:
        prefix = directory.entry.path + b"\0"
        # The root's own key is the bare prefix, and no name starts with a zero byte.
        return self._scan(self._seek(prefix + b"\1")[2] + start, prefix, ahead=False)

    def walk(self, path: bytes = b"") -> Iterator[Node]:
        """Yield an entry and all below it, in the table's order, which puts parents first."""
        if not path:
            yield from self._scan(0, b"", ahead=True)
            return
        yield self._require(path)
        for prefix in (path + b"\0", path + b"/"):
            yield from self._scan(self._seek(prefix)[2], prefix, ahead=True)

    def inode(self, node: Node) -> int:
        """Return the number that all names of a hard-linked file share."""
        if not node.entry.link:
            return node.ino
        first = self.find(node.entry.link)
        if first is None or first.entry.link or first.entry.mode != node.entry.mode:
            raise record.damaged("the snapshot's metadata", "a hard link leads nowhere")
        return first.ino

    def file(self, node: Node) -> "File":
        return File(self, node)

    def names(self, path: bytes) -> list[bytes]:
        return [node.entry.name for node in self.children(self._require(path))]

    def open(self, path: bytes) -> "File":
        node = self._require(path)
        if not stat.S_ISREG(node.entry.mode):
            raise NotFoundError(f"{printable(path)} in snapshot {self.id} is not a regular file.")
        return File(self, node)

    def hot_ranges(self) -> list[tuple[bytes, int, int]]:
        return self.workset.ranges if self.workset else []

    def stream_working_set(self) -> None:
        if self._direct and all(self.is_direct(path) for path, *_ in self.hot_ranges()):
            return
        if self.workset:
            self.reader.fetcher.prefetch(self.workset.chunks, HOT)

    def read_memory_directly(self) -> None:
        """Where the store is local, read `memory/` as `direct` does, and never ahead."""
        self._direct = self.reader.store.local

    def is_direct(self, path: bytes) -> bool:
        return self._direct and path.startswith(b"memory/")

    def usage(self) -> Mapping[str, int]:
        return trace.counters()

    def add_usage(self, usage: Mapping[str, int]) -> None:
        for name, amount in usage.items():
            trace.count(name, amount)

    def reopener(self) -> Callable[[], "Snapshot"]:
        return self.reader.reopener(self.head)

    def below(self, block: MetadataBlock, index: int, ahead: int = 0) -> MetadataBlock:
        """Return the block that a link leads to, and start to fetch that many of the next ones."""
        chunk = block.chunk(index)
        assert chunk is not None
        if self.touched is not None:
            self.touched.setdefault(chunk.id, Touch(chunk, set()))
        key = chunk.id + block.items[index].digest
        lower = self.reader.blocks.get(key)
        if lower is None:
            if ahead:
                links = range(index, min(index + 1 + ahead, len(block.items)))
                self.reader.fetcher.prefetch(filter(None, map(block.chunk, links)), AHEAD)
            (data,) = self.reader.chunks([chunk], DEMAND)
            lower = MetadataBlock.decode(data, block.items[index].digest)
            self.reader.blocks.put(key, lower, chunk.size)
        block.check_below(index, lower)
        return lower

    def _require(self, path: bytes) -> Node:
        node = self.find(path)
        if node is None:
            raise NotFoundError(f"snapshot {self.id} has no {printable(path)}.")
        return node

    def _seek(self, key: bytes) -> tuple[MetadataBlock, int, int]:
        """Return the block, row and position of the first entry that is not before `key`."""
        block, position = self.head.root, 0
        while block.level:
            index = max(bisect_right(block.keys, key) - 1, 0)
            position += block.starts[index]
            block = self.below(block, index)
        row = bisect_left(block.keys, key)
        return block, row, position + row

    def _scan(self, position: int, prefix: bytes, ahead: bool) -> Iterator[Node]:
        """Yield entries from a position on, for as long as their keys start with `prefix`."""
        while position < self.head.entries:
            block, row = self.head.root, position
            while block.level:
                index = bisect_right(block.starts, row) - 1
                row -= block.starts[index]
                if not row and not block.keys[index].startswith(prefix):
                    return
                block = self.below(block, index, BLOCKS_AHEAD if ahead else 0)
            for at in range(row, max(len(block.keys), row + 1)):
                entry = block.entry(at)
                if not block.keys[at].startswith(prefix):
                    return
                position += 1
                yield Node(position, entry, block, at)


class File:
    def __init__(self, snapshot: Snapshot, node: Node) -> None:
        self.snapshot = snapshot
        self.size = node.entry.size
        self._path = node.entry.path
        self._direct = snapshot.is_direct(self._path)
        self._table = node.block.table(node.row)

    def extents(self, offset: int, size: int) -> list[Extent]:
        """Return the whole chunks and holes that overlap a range."""
        found: list[Extent] = []
        end = min(offset + size, self.size)
        if offset < end:
            self._collect(self._table, 0, offset, end, found)
        return found

    def read(self, offset: int, size: int, urgency: str = "demand") -> Bytes:
        """Return a range, which is short only at the end of the file."""
        rank = RANKS[urgency]
        extents = self.extents(offset, size)
        touched = self.snapshot.touched
        if touched is not None and rank < GPU:
            for at, _, chunk in extents:
                if chunk:
                    touched.setdefault(chunk.id, Touch(chunk, set())).places.add((self._path, at))
        reader = self.snapshot.reader
        plain = iter((reader.direct.get if self._direct else reader.chunks)(_chunks(extents), rank))
        pieces: list[Bytes] = []
        for at, length, chunk in extents:
            start, stop = max(offset - at, 0), min(offset + size - at, length)
            pieces.append(memoryview(next(plain))[start:stop] if chunk else bytes(stop - start))
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def prefetch(self, offset: int, size: int, urgency: str) -> None:
        if not self._direct:
            chunks = _chunks(self.extents(offset, size))
            self.snapshot.reader.fetcher.prefetch(chunks, RANKS[urgency])

    def _collect(
        self, block: MetadataBlock, base: int, start: int, end: int, found: list[Extent]
    ) -> None:
        first = max(bisect_right(block.starts, start - base) - 1, 0)
        stop = min(bisect_left(block.starts, end - base), len(block.items))
        for index in range(first, stop):
            at = base + block.starts[index]
            if not block.level:
                found.append(Extent(at, block.items[index].weight, block.chunk(index)))
                continue
            lower = self.snapshot.below(block, index, min(stop - index - 1, BLOCKS_AHEAD))
            if lower.rows:
                raise record.damaged("the snapshot's metadata", "a block of extents holds entries")
            self._collect(lower, at, start, end, found)


def _chunks(extents: list[Extent]) -> list[Chunk]:
    return [extent.chunk for extent in extents if extent.chunk]
