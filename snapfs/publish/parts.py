"""The job that builds one pack and stores it. It takes each chunk's bytes from where they lie."""

import os
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby
from typing import NamedTuple, cast

from msgspec.structs import astuple

from snapfs.chunker import codec
from snapfs.chunker.ids import Bytes, chunk_id
from snapfs.errors import CorruptError
from snapfs.format.pack import Chunk
from snapfs.publish.files import DiskFile, changed
from snapfs.reader.queue import neighbours
from snapfs.repository import Repository
from snapfs.settings import Settings
from snapfs.telemetry import trace
from snapfs.workers.job import Context

# Stored chunks are fetched in requests of this size, so many at a time for each pack.
REQUEST_BYTES = 4 << 20
REQUESTS = 4

_borrowed: dict[str, Repository] = {}  # In a worker, the other stores by URL.


class OnDisk(NamedTuple):
    file: DiskFile
    offset: int
    predicted: int  # About how large the chunk will be once it is encoded.


class LentRepository:
    """A store that chunks come from. A worker opens it with the deciding process's credentials."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository

    def __reduce__(self) -> tuple[object, ...]:
        return _borrow, (self.repository.settings, self.repository.grant())


class InStore(NamedTuple):
    store: LentRepository
    chunk: Chunk

    @property
    def encoded_size(self) -> int:
        return self.chunk.stored - self.store.repository.encryption.overhead


class Part(NamedTuple):
    """A chunk that is to go into a pack."""

    id: bytes
    size: int
    source: bytes | OnDisk | InStore  # Bytes are the chunk's encoded form.


class _Verbatim(Chunk, frozen=True):
    """Reading such a chunk checks it like any other, but gives its encoded bytes."""

    def decode(self, encoded: Bytes) -> Bytes:
        super().decode(encoded)
        return encoded


def store_pack(context: Context, id: str, parts: list[Part], limit: int) -> tuple[list[int], int]:
    """Store a pack of the first parts, until it has `limit` bytes or there are no more.

    Return their stored sizes, and the pack's size. The same arguments always put the same chunks
    in the same places, so it does no harm if an earlier attempt has already stored the pack.
    """
    pack = context.repository.packs.builder(id)
    with trace.span("work", "pack"), closing(_encoded_forms(parts)) as forms:
        for part, encoded in zip(parts, forms, strict=True):
            pack.add(part.id, part.size, encoded)
            if pack.size >= limit:
                break
    return [chunk.stored for chunk in pack.chunks], context.repository.packs.write(pack)


def _encoded_forms(parts: list[Part]) -> Generator[bytes, None, None]:
    def holder(part: Part) -> DiskFile | LentRepository | None:
        return None if isinstance(part.source, bytes) else part.source[0]

    for source, run in groupby(parts, holder):
        if isinstance(source, DiskFile):
            yield from _read(source, run)
        elif isinstance(source, LentRepository):
            yield from _fetch(source.repository, [cast(InStore, part.source).chunk for part in run])
        else:
            yield from (cast(bytes, part.source) for part in run)


def _read(file: DiskFile, parts: Iterable[Part]) -> Iterator[bytes]:
    with file.opened() as fd:
        for part in parts:
            data = os.pread(fd, part.size, cast(OnDisk, part.source).offset)
            # The id comes from an earlier read, and a file can change without `stat` showing it.
            if chunk_id(data) != part.id:
                raise changed(file.path)
            yield codec.encode(data)


def _fetch(repository: Repository, chunks: list[Chunk]) -> list[bytes]:
    found: dict[bytes, bytes] = {}

    def request(group: list[Chunk]) -> None:
        for chunk, result in repository.packs.read([_Verbatim(*astuple(c)) for c in group]):
            if isinstance(result, CorruptError):
                raise result
            found[chunk.id] = bytes(result)

    groups = list(neighbours(chunks, REQUEST_BYTES))
    with ThreadPoolExecutor(REQUESTS, "fetch") as pool:
        list((map if repository.is_local else pool.map)(request, groups))
    return [found[chunk.id] for chunk in chunks]


def _borrow(settings: Settings, grant: object) -> LentRepository:
    if settings.store not in _borrowed:
        _borrowed.setdefault(settings.store, Repository.open(settings))
    _borrowed[settings.store].adopt(grant)
    return LentRepository(_borrowed[settings.store])
