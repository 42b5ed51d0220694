"""What lies between a repository and its store: nothing for a plain store, or else encryption.

The settings decide which of the two a worker uses, and the store has no say. So a worker with a key
never accepts a plain object, whoever has changed the store.
"""

from typing import TYPE_CHECKING

from snapfs.errors import StoreError, UnavailableError
from snapfs.format import keys, limits, record
from snapfs.repository import marker
from snapfs.repository.unlock import MasterKey, begun
from snapfs.settings import Settings
from snapfs.store.base import ReadableStore

if TYPE_CHECKING:
    from snapfs.crypto.cipher import Cipher, NameCipher

# The names below these prefixes are snapshots' ids, which are hashes of content.
HIDDEN = keys.SNAPSHOTS, keys.WORKSETS


class NoEncryption:
    """The interface, and its meaning for a worker without a key. Safe to use from many threads."""

    is_on = False
    overhead = 0  # How many bytes encryption adds to a chunk.

    def __init__(self, store: ReadableStore) -> None:
        self._store = store

    def check(self) -> None:
        """Raise `LockedError` unless the store is the one that the settings expect."""
        try:
            is_encrypted = self.has_marker()
        except UnavailableError:
            raise
        except StoreError:  # A plain store's policy may allow only some refs to be read.
            return
        if is_encrypted:
            raise record.locked(f"the store {self._store.url}")

    def has_marker(self) -> bool:
        return marker.exists(self._store)

    def get(self, key: str, deadline: float | None) -> bytes:
        """Fetch a record, and return it as a plain store would hold it."""
        return self._store.get(key, limit=limits.RECORD, deadline=deadline)

    def encrypt(self, key: str, serialized: bytes) -> bytes:
        """Return a record as the store holds it."""
        return serialized

    def stored_key(self, key: str) -> str:
        """Return the key under which the store holds an object."""
        return key

    def key_of(self, stored_key: str) -> str | None:
        """Reverse `stored_key`. Return None for a name that it can't have given."""
        return stored_key

    def blind(self, data: bytes) -> bytes:
        """Return bytes whose hash may be shown in the store."""
        return data

    def cipher(self, key: str) -> "Cipher | None":
        return None

    def grant(self) -> bytes:
        """Return what a worker process passes to `adopt`."""
        return b""

    def adopt(self, master: bytes) -> None:
        pass


class Encryption(NoEncryption):
    """The master key is fetched at its first use. A failure to get it is a `StoreError`."""

    is_on = True
    overhead = limits.CIPHER_OVERHEAD

    def __init__(self, store: ReadableStore, settings: Settings) -> None:
        super().__init__(store)
        self._master = MasterKey(store, settings)

    def check(self) -> None:
        self._master.check()

    def get(self, key: str, deadline: float | None) -> bytes:
        def fetch() -> bytes:
            return self._store.get(self.stored_key(key), limit=limits.RECORD, deadline=deadline)

        if not (self._master.is_known or key.startswith(HIDDEN)):
            fetch = begun(self._store, fetch)  # A ref and the key slot share one round trip.
        self._master.get(deadline)
        return record.decrypt(fetch(), self.cipher(key), key)

    def encrypt(self, key: str, serialized: bytes) -> bytes:
        return record.encrypt(serialized, self.cipher(key))

    def stored_key(self, key: str) -> str:
        prefix, name = _split(key)
        return prefix + self._names().hide(prefix, name) if prefix in HIDDEN else key

    def key_of(self, stored_key: str) -> str | None:
        prefix, hidden = _split(stored_key)
        if prefix not in HIDDEN:
            return stored_key
        name = self._names().reveal(prefix, hidden)
        return name and prefix + name

    def blind(self, data: bytes) -> bytes:
        from snapfs.crypto.cipher import derive

        return derive(self._master.get(), "pins") + data

    def cipher(self, key: str) -> "Cipher":
        from snapfs.crypto.cipher import Cipher

        return Cipher(self._master.get(), key)

    def grant(self) -> bytes:
        return self._master.get()

    def adopt(self, master: bytes) -> None:
        self._master.remember(master)

    def _names(self) -> "NameCipher":
        from snapfs.crypto.cipher import NameCipher

        return NameCipher(self._master.get())


def _split(key: str) -> tuple[str, str]:
    folder, slash, name = key.partition("/")
    return folder + slash, name
