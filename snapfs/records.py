"""Reading small objects from a store, checked. A bit that flips on the way costs a second try."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from snapfs.errors import CorruptError
from snapfs.format import keys, limits, pack, record
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.workset import WorkingSet
from snapfs.store.base import ReadableStore

# Bytes that fail their check this many times in a row are damaged in the store itself.
CHECK_ATTEMPTS = 4

# Holds the contents of a pack of large chunks, so that those take one request.
_TAIL_GUESS = 16 << 10

# Small objects cost a round trip each and little else, so this many are read at once.
CONNECTIONS = 32

T = TypeVar("T")


def read(
    store: ReadableStore, key: str, parse: Callable[[bytes, str], T], deadline: float | None = None
) -> T:
    """Fetch an object and return `parse(data, key)`."""
    return checked(lambda: parse(store.get(key, limit=limits.RECORD, deadline=deadline), key))


def head(store: ReadableStore, id: str, deadline: float | None = None) -> Head:
    return read(store, keys.SNAPSHOTS + id, lambda data, _: Head(data, id), deadline)


def workset(store: ReadableStore, id: str, deadline: float | None = None) -> WorkingSet:
    return read(store, keys.WORKSETS + id, WorkingSet.parse, deadline)


def key_list(store: ReadableStore, key: str, kind: str) -> list[str]:
    """Read a record that lists keys: a "pin" or a "doomed"."""
    return read(store, key, lambda data, _: record.parse(kind, data, list[str], key))


def pack_contents(store: ReadableStore, id: str) -> list[Chunk]:
    """Read a pack's own list of chunks, which also shows that it exists and has its whole size."""

    def attempt() -> list[Chunk]:
        tail, size = store.tail(keys.PACKS + id, _TAIL_GUESS)
        needed = pack.contents_length(id, tail, size)
        if needed > len(tail):
            tail, size = store.tail(keys.PACKS + id, needed)
        return pack.contents(id, tail, size)

    return checked(attempt)


def checked(attempt: Callable[[], T]) -> T:
    for _ in range(CHECK_ATTEMPTS - 1):
        with suppress(CorruptError):
            return attempt()
    return attempt()
