"""The repository: a store, seen as the refs, pins, records and packs that snapfs keeps in it.

A store only moves bytes under keys. The repository knows what those bytes are: it serializes and
encrypts what is written, and checks what is read. All code above this package reaches a store
through it.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self, cast

from snapfs.format import keys
from snapfs.repository.encryption import HIDDEN, Encryption, NoEncryption
from snapfs.repository.packs import Packs
from snapfs.repository.pins import Pins
from snapfs.repository.records import Records
from snapfs.repository.refs import Refs
from snapfs.repository.trust import RefTrust
from snapfs.settings import Settings
from snapfs.store import open_store, open_writable, require_writable
from snapfs.store.base import Listed, ReadableStore, Store

if TYPE_CHECKING:
    from snapfs.repository.slots import KeySlots


class Repository:
    """Safe to use from many threads.

    If the store is read-only, every method that writes, deletes or lists raises `ReadOnlyError`.
    """

    def __init__(self, settings: Settings, store: ReadableStore) -> None:
        self.settings = settings
        self._store = store
        encryption = Encryption(store, settings) if settings.has_key else NoEncryption(store)
        self.encryption = encryption
        self.records = Records(store, encryption)
        self.packs = Packs(store, encryption)
        self.pins = Pins(store, encryption, self.records)
        self.refs = Refs(store, encryption, self.records, self.packs, self.pins, RefTrust(settings))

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
        """Return the secrets that a worker process passes to `adopt`. They can be pickled."""
        return self._store.grant(), self.encryption.grant()

    def adopt(self, grant: object) -> None:
        credentials, master = cast("tuple[object, bytes]", grant)
        self._store.adopt(credentials)
        self.encryption.adopt(master)

    def own_secrets(self) -> dict[str, str]:
        """Map each of snapfs's own secrets to a printable name of where it comes from."""
        from snapfs.store.secrets import own_secrets  # Only a checkpoint needs this module.

        return own_secrets(self.settings, self._store)

    def slots(self) -> "KeySlots":
        from snapfs.repository.slots import KeySlots  # Only `init` and `key` need this module.

        return KeySlots(self._store, self.settings)

    def list(self, prefix: str) -> Iterator[Listed]:
        """Yield every object below a prefix, including any that snapfs didn't create."""
        for listed in require_writable(self._store).list(prefix):
            if key := self.encryption.key_of(listed.key):
                yield listed._replace(key=key)

    def list_plain_names(self) -> dict[str, Listed]:
        """Return the heads and working sets in an encrypted store whose names are not hidden."""
        store = require_writable(self._store)
        found = (
            listed for prefix in HIDDEN * self.settings.has_key for listed in store.list(prefix)
        )
        return {listed.key: listed for listed in found if keys.is_own(listed.key)}

    def list_own(self, prefix: str) -> dict[str, Listed]:
        """Return the objects that snapfs created below a prefix other than `refs/`, by key."""
        return {listed.key: listed for listed in self.list(prefix) if keys.is_own(listed.key)}

    def delete(self, key: str) -> None:
        """Remove an object. A missing one is no error."""
        require_writable(self._store).delete(self.encryption.stored_key(key))

    def delete_plain_name(self, key: str) -> None:
        """Remove an object that `list_plain_names` has given."""
        require_writable(self._store).delete(key)

    def clear_unfinished(self, before: float, *, dry_run: bool = False) -> int:
        """Remove what interrupted writes left before that time, and return how many there were."""
        return require_writable(self._store).clear_unfinished(before, dry_run=dry_run)
