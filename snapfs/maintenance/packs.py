"""Checking one pack: by its list of contents, or by every byte."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from snapfs import records
from snapfs.errors import CorruptError, NotFoundError
from snapfs.format import keys, record
from snapfs.format.pack import Chunk
from snapfs.maintenance import walk
from snapfs.reader.queue import neighbours
from snapfs.store.base import ReadableStore

# Above a pack's size, so that a whole one takes one request. It is read chunk by chunk.
REQUEST_BYTES = 128 << 20

MISSING = "it is missing"
UNLISTED = "it is cut short, or its list of contents is damaged"
BAD_START = "its first line is damaged"


class PackDamage(NamedTuple):
    problem: str
    chunks: set[int]  # The `hash` of each chunk that is known to be unreadable.

    @property
    def of_whole_pack(self) -> bool:
        return self.problem in (MISSING, UNLISTED, BAD_START)


def check(
    store: ReadableStore,
    pack: str,
    used: Collection[int],
    read: Callable[[list[Chunk]], list[Chunk]],
) -> PackDamage | None:
    """Check that a pack lists the chunks in use, and the bytes of those that `read` picks."""
    try:
        contents = records.pack_contents(store, pack)
    except NotFoundError:
        return PackDamage(MISSING, set(used))
    except CorruptError:
        return PackDamage(UNLISTED, set())
    chosen = read(contents)
    bad = set(used).difference(map(hash, contents)) | unreadable(store, chosen)
    if chosen and chosen[0] is contents[0] and not _starts_well(store, pack):
        return PackDamage(BAD_START, bad)
    return PackDamage(f"{len(bad)} of its chunks can't be read", bad) if bad else None


def unreadable(store: ReadableStore, chunks: Iterable[Chunk]) -> set[int]:
    return {
        hash(chunk)
        for request in neighbours(chunks, REQUEST_BYTES)
        for chunk, data in walk.read(store, request)
        if data is None
    }


def _starts_well(store: ReadableStore, pack: str) -> bool:
    line = record.first_line("pack")

    def attempt() -> None:
        with store.stream(keys.PACKS + pack, 0, len(line)) as stream:
            if stream.read(len(line)) != line:
                raise CorruptError(BAD_START)

    try:
        records.checked(attempt)
    except CorruptError:
        return False
    except NotFoundError:  # Collected just now. Its chunks tell whether that matters.
        pass
    return True
