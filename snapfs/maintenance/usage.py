"""Which chunks of which packs are in use.

A chunk is remembered by its `hash`, which covers its id and its place, in a quarter of the memory.
Nothing is ever deleted on this word.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress

from snapfs import records, refs
from snapfs.errors import CorruptError, NotFoundError
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.ref import Target
from snapfs.maintenance.walk import Walk
from snapfs.publish.pipeline import in_order
from snapfs.store.base import ReadableStore


class Usage:
    def __init__(self, store: ReadableStore, pool: Executor, *, strict: bool = False) -> None:
        self._store, self._pool = store, pool
        self._walk = Walk(store, pool, strict=strict)
        self.packs: defaultdict[str, set[int]] = defaultdict(set)
        self.unreadable = False  # Whether any metadata was.

    def add(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self.packs[chunk.pack].add(hash(chunk))

    def add_head(self, head: Head) -> None:
        listed = set(head.packs)
        for chunk, _, _, unreadable in self._walk.uses(head.root):
            # A collection goes by the head's list, so a pack that it lacks could be deleted.
            self.unreadable |= unreadable or chunk is None or chunk.pack not in listed
            if chunk:
                self.packs[chunk.pack].add(hash(chunk))

    def add_snapshots(self, targets: Iterable[Target]) -> None:
        def read(target: Target) -> Head | None:
            with suppress(NotFoundError, CorruptError):
                return refs.head(self._store, target)
            return None

        for head in in_order(self._pool, read, targets, records.CONNECTIONS):
            if head:
                self.add_head(head)

    def dead_bytes(self, packs: Iterable[str], counts: Mapping[str, int]) -> int:
        """Add up the unused chunks. `counts` spares reading a pack whose chunks are all in use."""

        def dead(pack: str) -> int:
            used = self.packs.get(pack, ())
            with suppress(NotFoundError, CorruptError):
                if len(used) != counts.get(pack):
                    chunks = records.pack_contents(self._store, pack)
                    return sum(chunk.stored for chunk in chunks if hash(chunk) not in used)
            return 0

        return sum(self._pool.map(dead, sorted(packs)))
