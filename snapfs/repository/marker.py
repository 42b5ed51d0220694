"""Reading the marker, which tells an encrypted store from a plain one. That needs no key."""

from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError
from snapfs.format import limits, record
from snapfs.format.slot import MARKER
from snapfs.repository.checks import retry_if_corrupt
from snapfs.store.base import ReadableStore


def read(store: ReadableStore) -> bytes | None:
    """Return the marker's bytes, or None if there is none. Raise `CorruptError` for damage."""

    def attempt() -> bytes | None:
        data = store.get(MARKER.key, limit=limits.RECORD)
        # In a plain store, it is a name like any other.
        return data if record.is_encrypted(data, MARKER.key) else None

    with suppress(NotFoundError):
        return retry_if_corrupt(attempt)
    return None


def exists(store: ReadableStore) -> bool:
    """Say whether the store is marked as encrypted. A damaged marker counts."""
    try:
        return read(store) is not None
    except CorruptError:
        return True


def is_whole(store: ReadableStore) -> bool:
    with suppress(CorruptError):
        return read(store) is not None
    return False
