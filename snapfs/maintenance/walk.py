"""Walking a snapshot's metadata straight from the store, since a cache could hide damage there."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from typing import NamedTuple

from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError
from snapfs.format import record
from snapfs.format.block import MetadataBlock
from snapfs.format.pack import Chunk
from snapfs.publish.pipeline import in_order
from snapfs.reader.queue import neighbours
from snapfs.repository import Repository

# Metadata blocks are fetched in requests of about this size, a few ahead of their use.
BLOCK_REQUEST = 256 << 10
REQUESTS_AHEAD = 8


class Use(NamedTuple):
    """One chunk that a snapshot uses, or a part of its metadata that can't be read."""

    chunk: Chunk | None
    digest: bytes  # The same in every store. For data, it is the chunk's id.
    path: bytes | None  # None for a block of entries.
    unreadable: bool = False


def read_uncached(
    repository: Repository, chunks: list[Chunk]
) -> Iterator[tuple[Chunk, Bytes | None]]:
    """Yield neighbours in one pack with their plain bytes, or with None where they are damaged."""
    unread = dict.fromkeys(chunks)
    with suppress(CorruptError):  # The pack is missing or ends early.
        for chunk, result in repository.packs.read(chunks):
            del unread[chunk]
            yield chunk, None if isinstance(result, CorruptError) else result
    yield from unread.items()


class Walk:
    """Visits the metadata blocks below any number of roots. A shared block is visited only once."""

    def __init__(self, repository: Repository, pool: Executor, *, strict: bool = False) -> None:
        """With `strict`, each entry is also checked against the format's rules."""
        self._repository, self._pool, self._strict = repository, pool, strict
        self._seen: set[tuple[Chunk, bytes | None]] = set()

    def uses(self, block: MetadataBlock, path: bytes | None = None) -> Iterator[Use]:
        """Yield all that a block of entries, or of one file's extents, leads to."""
        try:
            if block.rows and path is not None:
                raise record.damaged(
                    "the snapshot's metadata", "a metadata block of extents holds entries"
                )
            for index, row in enumerate(block.rows):
                name = block.entry(index).path if self._strict else row.key
                if row.items:
                    yield from self.uses(block.table(index), name)
            if block.level:
                yield from self._below(block, path)
            else:
                for index, item in enumerate(block.items):
                    if chunk := block.chunk(index):
                        yield Use(chunk, item.digest, path)
        except CorruptError:
            yield Use(None, b"", path, unreadable=True)

    def _below(self, block: MetadataBlock, path: bytes | None) -> Iterator[Use]:
        links = {}
        for index in range(len(block.items)):
            chunk = block.chunk(index)
            if chunk and (chunk, path) not in self._seen:
                self._seen.add((chunk, path))
                links[chunk] = index
        requests = neighbours(links, BLOCK_REQUEST)
        for fetched in in_order(self._pool, self._fetch, requests, REQUESTS_AHEAD):
            for chunk, data in fetched:
                digest = block.items[links[chunk]].digest
                try:
                    lower = MetadataBlock.decode(data or b"", digest)
                    block.check_below(links[chunk], lower)
                except CorruptError:
                    yield Use(chunk, digest, path, unreadable=True)
                else:
                    yield Use(chunk, digest, path)
                    yield from self.uses(lower, path)

    def _fetch(self, chunks: Iterable[Chunk]) -> list[tuple[Chunk, Bytes | None]]:
        return list(read_uncached(self._repository, list(chunks)))
