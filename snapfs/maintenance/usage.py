"""Which chunks of which packs are in use.

A chunk is remembered by its `hash`, which covers its id and its place and takes a quarter of the
memory. Hashes can collide, so the result only feeds reports and never decides a deletion.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.ref import Target
from snapfs.maintenance.walk import Walk
from snapfs.publish.pipeline import in_order
from snapfs.repository import Repository
from snapfs.repository.records import CONNECTIONS


class Usage:
    def __init__(self, repository: Repository, pool: Executor, *, strict: bool = False) -> None:
        self._repository, self._pool = repository, pool
        self._walk = Walk(repository, pool, strict=strict)
        self.packs: defaultdict[str, set[int]] = defaultdict(set)
        self.unreadable = False  # Whether any metadata could not be read.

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
                return self._repository.refs.head(target)
            return None

        for head in in_order(self._pool, read, targets, CONNECTIONS):
            if head:
                self.add_head(head)

    def dead_bytes(self, packs: Iterable[str], counts: Mapping[str, int]) -> int:
        """Add up the stored bytes of unused chunks.

        `counts` has the number of chunks in each pack, so that a fully used pack needn't be read.
        """

        def dead(pack: str) -> int:
            used = self.packs.get(pack, ())
            with suppress(NotFoundError, CorruptError):
                if len(used) != counts.get(pack):
                    chunks = self._repository.packs.contents(pack)
                    return sum(chunk.stored for chunk in chunks if hash(chunk) not in used)
            return 0

        return sum(self._pool.map(dead, sorted(packs)))
