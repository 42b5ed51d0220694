"""Writing one snapshot: file contents in any order, entries in the table's order, then a ref."""

import stat
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

from snapfs.chunker.boundaries import cut
from snapfs.errors import SnapfsError
from snapfs.format import head, limits
from snapfs.format.block import Item
from snapfs.format.entry import Entry, order, problem
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.ref import Ref, Target
from snapfs.format.table import EntryTable, ItemTable
from snapfs.publish import sections
from snapfs.publish.chunks import ChunkSink
from snapfs.publish.content import Content, PendingChunk
from snapfs.publish.files import DiskFile, inode_of
from snapfs.reader.snapshot import File
from snapfs.repository import Repository
from snapfs.results import Progress, Published
from snapfs.settings import Settings
from snapfs.telemetry import trace
from snapfs.text import printable

# An entry waits in memory until all of its chunks have a place. When more than this many wait, the
# pipeline is emptied so that they can go on.
MAX_WAITING = 20_000

# This process reads files up to this size itself. A job for a worker would cost about as much.
SMALL_FILE = 256 << 10


class Writer:
    """Nothing is visible in the store until `commit`, and a failure leaves only unused packs."""

    def __init__(
        self, settings: Settings, progress: Progress | None = None, *, automatic: bool = False
    ) -> None:
        """`automatic` is as for `Refs.point`."""
        self.repository = Repository.open(settings, writable=True)
        self.total: int | None = None  # The bytes to expect, for `progress`.
        self._progress, self._automatic = progress, automatic
        with ExitStack() as stack:
            stack.callback(self.repository.close)
            self.repository.refs.require_movable()
            self._sink = ChunkSink(self.repository, stack)
            self._stack = stack.pop_all()
        self._key_files = set(map(inode_of, settings.key_files))
        self._entries = EntryTable(self._store_block)
        self._waiting: deque[tuple[Entry, Content | None]] = deque()
        self._last_key = b""
        self._packs: set[str] = set()
        self._done = self._bytes = self._count = 0
        self._head: Head | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def write(self, blocks: Iterable[bytes | int]) -> Content:
        """Add a file's content, given as runs of bytes and lengths of holes."""
        return self._take(p if isinstance(p, int) else PendingChunk(p) for p in cut(blocks))

    def write_file(self, file: DiskFile) -> Content:
        """Add the content of a file on disk. It may be read at any time until `finish` returns."""
        if file.inode in self._key_files:
            raise SnapfsError(
                f"{printable(file.path)} is one of snapfs's own keys, which no snapshot may hold. "
                "Keep it out of what is published, and away from the workload."
            )
        total = max(self._done + file.size, self.total or 0)
        if file.size <= SMALL_FILE or not self._sink.offload.expect(total):
            return self.write(file.blocks(0, file.size))
        stitcher = sections.Stitcher(file, self._sink.offload, self._advance)
        for section in stitcher.sections():
            self._sink.add(section)
        return stitcher.content

    def reuse(self, file: File) -> Content:
        """Add the content of another snapshot's file. Only chunks that must be stored are read."""
        reader = file.snapshot.reader
        return self._take(
            PendingChunk(origin=(reader, chunk)) if chunk else size
            for _, size, chunk in file.extents(0, file.size)
        )

    def add(self, entry: Entry, content: Content | None = None) -> None:
        """Add the next entry. A regular file's size is that of its content."""
        if entry.size != (size := content.size if content else 0):
            entry = entry._replace(size=size)
        if why := problem(entry):
            raise SnapfsError(
                f"can't publish {printable(entry.path[:300])}: it {why}. Change it or leave it out."
            )
        key = order(entry.path)
        if key <= self._last_key or (entry.path and not self._count):
            raise ValueError(f"{entry.path!r} is out of order")
        if content and not stat.S_ISREG(entry.mode):
            raise ValueError(f"{entry.path!r} has content but is not a regular file")
        if self._count == limits.ENTRIES:
            raise SnapfsError(f"a snapshot holds {limits.ENTRIES} entries at most. Split the tree.")
        self._last_key = key
        self._count += 1
        self._bytes += 0 if entry.link else entry.size
        self._waiting.append((entry, content))
        if len(self._waiting) > MAX_WAITING:
            self._sink.settle()
        self._enter_placed()

    def finish(self, description: Mapping[str, Any] | None = None) -> Head:
        """Store all packs and return the head. The head is not stored yet, and no ref moves."""
        if self._head is None:
            with trace.span("phase", "upload"):
                self._sink.settle()
                self._enter_placed()
                root = self._entries.finish()
                self._head = head.build(root, self._bytes, description or {}, self._packs)
                self._sink.finish(self._packs)
        return self._head

    def commit(
        self, ref: Ref, description: Mapping[str, Any] | None = None, signed: Target | None = None
    ) -> Published:
        """Call `finish` if the caller hasn't, and point `ref` at the snapshot.

        `signed` is as for `Refs.point`.
        """
        done = self.finish(description)
        with trace.span("phase", "commit"):
            sent = self.repository.refs.point(ref, done, signed=signed, automatic=self._automatic)
        return {
            "ref": str(ref),
            "id": done.id,
            "entries": done.entries,
            "bytes": done.bytes,
            "new_bytes": self._sink.new_bytes,
            "uploaded_bytes": self._sink.uploaded_bytes + sent,
        }

    def _take(self, pieces: Iterable[PendingChunk | int]) -> Content:
        content = Content()
        for piece in pieces:
            size = piece if isinstance(piece, int) else piece.size
            content.pieces.append(piece)
            content.size += size
            if isinstance(piece, PendingChunk):
                self._sink.add(piece)
            self._advance(size)
        return content

    def _advance(self, size: int) -> None:
        self._done += size
        if self._progress:
            self._progress(self._done, self.total)

    def _enter_placed(self) -> None:
        while self._waiting:
            entry, content = self._waiting[0]
            if content and not self._is_placed(content):
                return
            self._waiting.popleft()
            table = ItemTable(self._store_block)
            for piece in content.pieces if content else ():
                if isinstance(piece, int):
                    table.add(Item(piece, b""), None)
                else:
                    table.add(Item(piece.size, piece.id), self._use(self._sink.places[piece.id]))
            self._entries.add(entry, table.finish())

    def _is_placed(self, content: Content) -> bool:
        while content.placed < len(content.pieces):
            piece = content.pieces[content.placed]
            if isinstance(piece, PendingChunk) and not self._sink.places.get(piece.id):
                return False
            content.placed += 1
        return content.is_complete

    def _store_block(self, data: bytes) -> Chunk:
        return self._use(self._sink.add_block(data))

    def _use(self, chunk: Chunk | None) -> Chunk:
        assert chunk is not None
        self._packs.add(chunk.pack)
        return chunk
