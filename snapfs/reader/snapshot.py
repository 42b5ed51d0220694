"""A snapshot's tree and files, with each metadata block and chunk fetched when it is first needed.

Publishing a damaged snapshot again repairs it: that stores a new head with the same id, whose
chunks lie in other packs. So when a read finds damage, it looks for a new head in the store. If
there is one, the snapshot switches to it and the read is repeated, even in a file that is open.
"""

import stat
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError, NotFoundError, SnapfsError
from snapfs.format import record
from snapfs.format.block import MetadataBlock
from snapfs.format.entry import Entry, order
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.ref import Target
from snapfs.format.workset import WorkingSet
from snapfs.reader.base import BaseReader
from snapfs.reader.fetcher import BULK_CONNECTIONS, THREAD_CONNECTIONS, NotReady
from snapfs.reader.queue import AHEAD, DEMAND, GPU, HOT, RANKS
from snapfs.restore.source import Sink
from snapfs.telemetry import trace
from snapfs.text import printable
from snapfs.workers.arena import merged

T = TypeVar("T")

# When metadata blocks are read in order, this many are fetched ahead, in about one request.
BLOCKS_AHEAD = 16


class Node(NamedTuple):
    """An entry, and where it lies in the snapshot's metadata."""

    ino: int  # The entry's position, from 1.
    entry: Entry
    block: MetadataBlock
    row: int
    head: Head  # The head that led to `block`. A repair may have replaced it since.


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
    def __init__(self, reader: BaseReader, head: Head, *, recording: bool = False) -> None:
        self.reader = reader
        self.head = head  # A repair replaces it, so look it up each time that it is needed.
        self.id = head.id
        self.description: dict[str, Any] = head.description
        self.workset: WorkingSet | None = None
        self.touched: dict[bytes, Touch] | None = {} if recording else None
        # True from the moment that any read has failed with `CorruptError` and found no repair.
        self.is_damaged = False
        self._replacing_head = threading.Lock()

    def find(self, path: bytes) -> Node | None:
        """Look up a path, following no symbolic link."""
        key = order(path)

        def find(head: Head) -> Node | None:
            block, row, position = self._seek(head, key)
            if row < len(block.keys) and block.keys[row] == key:
                return Node(position + 1, block.entry(row), block, row, head)
            return None

        return self.with_repair(find)

    def node(self, ino: int) -> Node:
        for node in self._scan(ino - 1, b"", ahead=False) if ino > 0 else ():
            return node
        raise NotFoundError(f"snapshot {self.id} has no inode {ino}.")

    def children(self, directory: Node, start: int = 0) -> Iterator[Node]:
        prefix = directory.entry.path + b"\0"
        # The root's own key is the bare prefix, and no name starts with a zero byte.
        return self._scan(self._position(prefix + b"\1") + start, prefix, ahead=False)

    def walk(self, path: bytes = b"") -> Iterator[Node]:
        """Yield an entry and all below it, in the table's order, which puts parents first."""
        if not path:
            yield from self._scan(0, b"", ahead=True)
            return
        yield self._require(path)
        for prefix in (path + b"\0", path + b"/"):
            yield from self._scan(self._position(prefix), prefix, ahead=True)

    def inode(self, node: Node) -> int:
        """Return the number that all names of a hard-linked file share."""
        if not node.entry.link:
            return node.ino
        first = self.find(node.entry.link)
        if first is None or first.entry.link or first.entry.mode != node.entry.mode:
            self.is_damaged = True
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
        if self.workset:
            self.reader.fetcher.prefetch(self.workset.chunks, HOT)

    @property
    def connections(self) -> int:
        return BULK_CONNECTIONS if self.reader.fetcher.workers.count else THREAD_CONNECTIONS

    @property
    def gpu_threads(self) -> int:
        # With no network to wait for, more threads would only take CPU time from the driver.
        return self.connections // 2 if self.reader.repository.is_local else self.connections

    @property
    def bytes_per_round_trip(self) -> int:
        is_local = self.reader.repository.is_local
        return 0 if is_local else self.reader.fetcher.link.bytes_per_round_trip

    def usage(self) -> Mapping[str, int]:
        return trace.counters()

    def expect(self, size: int) -> None:
        self.reader.fetcher.expect(size)

    def with_repair(self, read: Callable[[Head], T]) -> T:
        """Return `read(head)`. If that finds damage that has been repaired, read the new head."""
        while True:
            head = self.head
            try:
                return read(head)
            except CorruptError as error:
                self._recover(head, error)

    def below(
        self, block: MetadataBlock, index: int, ahead: int = 0, *, is_touch: bool = True
    ) -> MetadataBlock:
        """Return the lower block that an item names, and start to fetch `ahead` more after it."""
        chunk = block.chunk(index)
        assert chunk is not None
        if is_touch and (touched := self.touched) is not None:
            touched.setdefault(chunk.id, Touch(chunk, set()))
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

    def _recover(self, failed: Head, error: CorruptError) -> None:
        """Return once a repaired head has replaced `failed`. If there is none, raise `error`."""
        if self.head is not failed:
            return
        if self.reader.may_wait:
            if not self._look_for_repair(failed):
                raise error
            return

        # Looking takes a request, which this thread must not wait for.
        def look(callback: Callable[[], None]) -> None:
            pending.failure = error
            try:
                if self._look_for_repair(failed):
                    pending.failure = None
            finally:
                callback()

        def subscribe(callback: Callable[[], None]) -> None:
            threading.Thread(target=look, args=(callback,), name="repair", daemon=True).start()

        pending = NotReady(subscribe)
        raise pending from error

    def _look_for_repair(self, failed: Head) -> bool:
        """Switch to the stored head if it differs from `failed`, and say whether there is one."""
        with suppress(SnapfsError):  # The caller reports the damage, which is the first cause.
            stored = self.reader.head(Target(bytes.fromhex(self.id)))
            with self._replacing_head:
                if self.head is failed and stored.serialized != failed.serialized:
                    self.head = stored
        if self.head is failed:
            self.is_damaged = True
            return False
        return True

    def _position(self, key: bytes) -> int:
        return self.with_repair(lambda head: self._seek(head, key)[2])

    def _seek(self, head: Head, key: bytes) -> tuple[MetadataBlock, int, int]:
        """Return the block, row and position of the first entry that is not before `key`."""
        block, position = head.root, 0
        while block.level:
            index = max(bisect_right(block.keys, key) - 1, 0)
            position += block.starts[index]
            block = self.below(block, index)
        row = bisect_left(block.keys, key)
        return block, row, position + row

    def _scan(self, position: int, prefix: bytes, ahead: bool) -> Iterator[Node]:
        """Yield entries from a position on, for as long as their keys start with `prefix`."""
        while position < self.head.entries:
            head = self.head
            try:
                block, row = head.root, position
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
                    yield Node(position, entry, block, at, head)
            except CorruptError as error:
                self._recover(head, error)  # A repaired head has each entry at the same position.


class File:
    def __init__(self, snapshot: Snapshot, node: Node) -> None:
        self.snapshot = snapshot
        self.size = node.entry.size
        self._path = node.entry.path
        self._ino = node.ino
        # The top of the table of extents, with the head that it came from. Threads replace the
        # pair as a whole, so it needs no lock.
        self._top = snapshot.with_repair(lambda _: (node.head, node.block.table(node.row)))

    def extents(self, offset: int, size: int) -> list[Extent]:
        """Return the whole chunks and holes that overlap a range."""
        return self.snapshot.with_repair(lambda head: self._extents(head, offset, size))

    def read(self, offset: int, size: int, urgency: str = "demand") -> Bytes:
        """Return a range, which is short only at the end of the file."""
        parts = self.read_parts(offset, size, urgency)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def read_parts(self, offset: int, size: int, urgency: str) -> list[Bytes]:
        """Like `read`, but leave the bytes where they are, in as few parts as that allows."""
        return self.snapshot.with_repair(lambda head: self._read(head, offset, size, urgency))

    def read_into(
        self,
        extents: Sequence[Extent],
        offset: int,
        size: int,
        sink: Sink,
        fd: int,
        argument: object,
    ) -> None:
        slices = [
            (chunk, max(offset - at, 0), min(offset + size - at, length))
            for at, length, chunk in extents
        ]
        if self.snapshot.reader.fetcher.handover.run(slices, sink, fd, argument):
            return
        parts, at = self.read_parts(offset, size, "gpu"), 0
        with sink(sum(map(len, parts)), fd, argument) as buffer:
            for part in parts:
                buffer[at : at + len(part)] = part
                at += len(part)

    def prefetch(self, offset: int, size: int, urgency: str) -> None:
        """Start to fetch a range. A recording doesn't note this."""
        extents = self.snapshot.with_repair(lambda head: self._extents(head, offset, size, False))
        self.snapshot.reader.fetcher.prefetch(_chunks(extents), RANKS[urgency])

    def load(self, offset: int, size: int) -> None:
        """Like `prefetch`, but also bring what the disk cache has into the memory cache."""
        extents = self.snapshot.with_repair(lambda head: self._extents(head, offset, size, False))
        self.snapshot.reader.fetcher.load(_chunks(extents))

    def _read(self, head: Head, offset: int, size: int, urgency: str) -> list[Bytes]:
        rank = RANKS[urgency]
        extents = self._extents(head, offset, size)
        touched = self.snapshot.touched
        if touched is not None and rank < GPU:  # GPU state and the fill are not recorded.
            for at, _, chunk in extents:
                if chunk:
                    touched.setdefault(chunk.id, Touch(chunk, set())).places.add((self._path, at))
        plain = iter(self.snapshot.reader.chunks(_chunks(extents), rank))
        pieces: list[Bytes] = []
        for at, length, chunk in extents:
            start, stop = max(offset - at, 0), min(offset + size - at, length)
            pieces.append(memoryview(next(plain))[start:stop] if chunk else bytes(stop - start))
        return pieces if len(pieces) == 1 else merged(pieces)

    def _extents(self, head: Head, offset: int, size: int, is_touch: bool = True) -> list[Extent]:
        origin, table = self._top
        if origin is not head:  # The snapshot was repaired, so the chunks lie elsewhere now.
            node = self.snapshot.node(self._ino)
            table = node.block.table(node.row)
            self._top = node.head, table
        found: list[Extent] = []
        end = min(offset + size, self.size)
        if offset < end:
            self._collect(table, 0, offset, end, found, is_touch)
        return found

    def _collect(
        self,
        block: MetadataBlock,
        base: int,
        start: int,
        end: int,
        found: list[Extent],
        is_touch: bool,
    ) -> None:
        first = max(bisect_right(block.starts, start - base) - 1, 0)
        stop = min(bisect_left(block.starts, end - base), len(block.items))
        for index in range(first, stop):
            at = base + block.starts[index]
            if not block.level:
                found.append(Extent(at, block.items[index].weight, block.chunk(index)))
                continue
            lower = self.snapshot.below(
                block, index, min(stop - index - 1, BLOCKS_AHEAD), is_touch=is_touch
            )
            if lower.rows:
                raise record.damaged(
                    "the snapshot's metadata", "a metadata block of extents holds entries"
                )
            self._collect(lower, at, start, end, found, is_touch)


def _chunks(extents: list[Extent]) -> list[Chunk]:
    return [extent.chunk for extent in extents if extent.chunk]
