"""The repository: a store, seen as the refs, pins, records and packs that snapfs keeps in it.

A store only moves bytes under keys. The repository knows what those bytes are: it serializes what
is written, and checks what is read. All code above this package reaches a store through it.
"""

from collections.abc import Iterator
from typing import Self

from snapfs.format import keys
from snapfs.repository.packs import Packs
from snapfs.repository.pins import Pins
from snapfs.repository.records import Records
from snapfs.repository.refs import Refs
from snapfs.settings import Settings
from snapfs.store import open_store, open_writable, require_writable
from snapfs.store.base import Listed, ReadableStore, Store


class Repository:
    """Safe to use from many threads.

    If the store is read-only, every method that writes, deletes or lists raises `ReadOnlyError`.
    """

    def __init__(self, settings: Settings, store: ReadableStore) -> None:
        self.settings = settings
        self._store = store
        self.records = Records(store)
        self.packs = Packs(store)
        self.pins = Pins(store, self.records)
        self.refs = Refs(store, self.records, self.packs, self.pins)

    @classmethod
    def open(cls, settings: Settings, *, writable: bool = False, url: str | None = None) -> Self:
        """Open the store of these settings, or the one at `url`. This sends no request.

        With `writable`, a kind of store that can't be written raises `ReadOnlyError` at once.
        """
        if url is not None:
            settings = settings._replace(store=url)
        opener = open_writable if writable else open_store
        options = settings.retry_deadline, settings.aws_profile, settings.kms_key
        return cls(settings, opener(settings.store, *options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop idle connections, and make calls that are waiting to retry give up."""
        self._store.close()

    @property
    def url(self) -> str:
        """Safe to print: it never holds a credential."""
        return self._store.url

    @property
    def is_local(self) -> bool:
        """Whether a read costs no network round trip."""
        return self._store.local

    @property
    def is_writable(self) -> bool:
        """Whether this kind of store takes writes. The credentials may still forbid them."""
        return isinstance(self._store, Store)

    @property
    def plain_hosts(self) -> frozenset[str]:
        """The hosts that reads have gone to without TLS so far."""
        return self._store.plain_hosts

    def grant(self) -> object:
        """Return the credentials that a worker process passes to `adopt`. They can be pickled."""
        return self._store.grant()

    def adopt(self, grant: object) -> None:
        self._store.adopt(grant)

    def own_secrets(self) -> dict[str, str]:
        """Map each of snapfs's own secrets to a printable name of where it comes from."""
        from snapfs.store.secrets import own_secrets  # Only a checkpoint needs this module.

        return own_secrets(self.settings, self._store)

    def list(self, prefix: str) -> Iterator[Listed]:
        """Yield every object below a prefix, including any that snapfs didn't create."""
        return require_writable(self._store).list(prefix)

    def list_own(self, prefix: str) -> dict[str, Listed]:
        """Return the objects that snapfs created below a prefix other than `refs/`, by key."""
        return {listed.key: listed for listed in self.list(prefix) if keys.is_own(listed.key)}

    def delete(self, key: str) -> None:
        """Remove an object. A missing one is no error."""
        require_writable(self._store).delete(key)

    def clear_unfinished(self, before: float, *, dry_run: bool = False) -> int:
        """Remove what interrupted writes left before that time, and return how many there were."""
        return require_writable(self._store).clear_unfinished(before, dry_run=dry_run)
