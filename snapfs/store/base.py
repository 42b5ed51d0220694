"""What snapfs needs from a store: immutable objects under keys, read by range.

Every method is safe to call from many threads and applies the retry policy itself, so a
caller sees only final outcomes: `NotFoundError` for a missing key, `UnavailableError` once the
deadline has passed, and `StoreError` for a refusal. Checking content is the caller's job.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from snapfs.errors import CorruptError


class Listed(NamedTuple):
    key: str
    size: int
    modified: float  # Seconds since 1970, by the store's clock.


class Stream(Protocol):
    def read(self, size: int) -> bytes:
        """Return exactly the next `size` bytes, resuming a broken transfer where it stopped.

        Raises `CorruptError` if the object ends before them.
        """


class ReadableStore(ABC):
    """All that restoring, mounting and extracting need."""

    url: str  # Safe to print: it never holds a credential.
    local = False  # True where a read costs no network round trip.
    plain_hosts: frozenset[str] = frozenset()  # The hosts that have been read from without TLS.

    @abstractmethod
    def get(self, key: str, *, limit: int, deadline: float | None = None) -> bytes:
        """Return a whole object, or raise `CorruptError` if it is over `limit` bytes.

        `deadline` shortens the retry policy's own, in seconds.
        """

    @abstractmethod
    def stream(
        self, key: str, offset: int, length: int, deadline: float | None = None
    ) -> AbstractContextManager[Stream]:
        """Open a range, in one request. Leaving the context early abandons the rest.

        `deadline` is as for `get`.
        """

    @abstractmethod
    def tail(self, key: str, length: int) -> tuple[bytes, int]:
        """Return an object's last `length` bytes (all of a shorter one) and its whole size."""

    @abstractmethod
    def close(self) -> None:
        """Drop idle connections, and make calls that are waiting to retry give up."""

    def grant(self) -> object:
        """Return what a worker process needs to use this store without credentials of its own."""
        return None

    def adopt(self, grant: object) -> None:  # noqa: B027 - a directory needs no grant
        """In a worker process, use the `grant` of the deciding process from now on."""


class Store(ReadableStore):
    """A store that can also be written and listed. GET and LIST see every finished write."""

    @abstractmethod
    def put(self, key: str, parts: Sequence[bytes | memoryview], *, mutable: bool = False) -> None:
        """Store `parts`, joined, durably and atomically: readers see all of it or the old object.

        `mutable` tells HTTP caches not to keep the object.
        """

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object. A missing one is no error."""

    @abstractmethod
    def list(self, prefix: str) -> Iterator[Listed]:
        """Yield every object below `prefix`, which ends in a slash, in no set order."""

    @abstractmethod
    def clear_unfinished(self, before: float, *, dry_run: bool = False) -> int:
        """Remove what interrupted writes left before that time, and return how many there were."""


def too_large(store: ReadableStore, key: str, limit: int) -> CorruptError:
    return CorruptError(
        f"{key} in the store {store.url} is over its limit of {limit} bytes. Run `snapfs verify`."
    )


def ends_early(store: ReadableStore, key: str, end: int) -> CorruptError:
    return CorruptError(
        f"{key} in the store {store.url} ends before byte {end}. Run `snapfs verify`."
    )
