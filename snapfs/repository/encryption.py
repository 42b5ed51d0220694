"""What lies between a repository and its store: nothing for a plain store, or else encryption.

The settings decide which of the two a worker uses, and the store has no say. So a worker with a key
never accepts a plain object, whoever has changed the store.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeVar

from snapfs.errors import (
    CorruptError,
    LockedError,
    NoStoreError,
    NotFoundError,
    StoreError,
    UnavailableError,
    WrongKeyError,
)
from snapfs.format import keys, limits, record
from snapfs.format.slot import MARKER, KeySlot
from snapfs.repository.checks import retry_if_corrupt
from snapfs.settings import Keyring, Settings
from snapfs.store.base import ReadableStore, Store

if TYPE_CHECKING:
    from snapfs.crypto.cipher import Cipher, NameCipher

T = TypeVar("T")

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
        """Say whether the store is marked as encrypted. A damaged marker counts."""
        try:
            return self._read_marker() is not None
        except CorruptError:
            return True

    def is_marker_whole(self) -> bool:
        with suppress(CorruptError):
            return self._read_marker() is not None
        return False

    def _read_marker(self) -> bytes | None:
        def attempt() -> bytes | None:
            data = self._store.get(MARKER.key, limit=limits.RECORD)
            # In a plain store, it is a name like any other.
            return data if record.is_encrypted(data, MARKER.key) else None

        with suppress(NotFoundError):
            return retry_if_corrupt(attempt)
        return None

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
        self._keyring = settings.keyring or Keyring()
        self._settings = settings._replace(keyring=self._keyring)
        self._getting_key = threading.Lock()

    def check(self) -> None:
        marker = self._begun(self._read_marker)
        cipher = self.cipher(MARKER.key)
        try:
            data = marker()
        except CorruptError:  # `verify` replaces a marker that is damaged or missing.
            return
        try:
            if data:
                record.decrypt(data, cipher, MARKER.key)
        except CorruptError:
            raise WrongKeyError(
                f"this key's slot and the marker in {self._store.url} come from different stores. "
                f"Use a key of this store's own. If this is one, delete {MARKER.key} there, and "
                "run `snapfs verify`."
            ) from None

    def master(self, deadline: float | None = None) -> bytes:
        # No lock is held during the request, or the threads' deadlines would add up in an outage.
        if self._store.url not in self._keyring.masters:
            self.adopt(self._unlock(deadline))
        return bytes.fromhex(self._keyring.masters[self._store.url])

    def get(self, key: str, deadline: float | None) -> bytes:
        def fetch() -> bytes:
            return self._store.get(self.stored_key(key), limit=limits.RECORD, deadline=deadline)

        if not (self._store.url in self._keyring.masters or key.startswith(HIDDEN)):
            fetch = self._begun(fetch)  # A ref and the key slot share one round trip.
        self.master(deadline)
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

        return derive(self.master(), "pins") + data

    def cipher(self, key: str) -> "Cipher":
        from snapfs.crypto.cipher import Cipher

        return Cipher(self.master(), key)

    def grant(self) -> bytes:
        return self.master()

    def adopt(self, master: bytes) -> None:
        self._keyring.masters[self._store.url] = master.hex()

    def read_slot(self, id: str, deadline: float | None = None) -> KeySlot:
        key = keys.SLOTS + id
        return retry_if_corrupt(
            lambda: KeySlot.parse(self._store.get(key, limit=limits.RECORD, deadline=deadline), key)
        )

    def _names(self) -> "NameCipher":
        from snapfs.crypto.cipher import NameCipher

        return NameCipher(self.master())

    def _unlock(self, deadline: float | None) -> bytes:
        if self._keyring.key:
            with suppress(LockedError):
                return self._open_slot(deadline)
            # A mount or a node runs for long, and its key may have been replaced meanwhile.
            self._keyring.key = ""
        return self._open_slot(deadline)

    def _open_slot(self, deadline: float | None) -> bytes:
        from snapfs.crypto import key as user_key

        with self._getting_key:
            key = user_key.of(self._settings)
        slot = self._begun(lambda: self.read_slot(key.id, deadline))
        from snapfs.crypto.cipher import Cipher  # It loads while the request is under way.

        url = self._store.url
        try:
            with suppress(CorruptError):
                if master := Cipher(key.secret, keys.SLOTS + key.id).decrypt(slot().master, b""):
                    return master
        except NotFoundError:
            raise self._no_slot(key.id) from None
        raise LockedError(
            f"{keys.SLOTS}{key.id} in {url} is damaged, so this key doesn't open the store. "
            "Restore that object from a backup, or use another key to `snapfs key add` this one."
        )

    def _no_slot(self, id: str) -> LockedError:
        url, is_marked = self._store.url, self.has_marker()
        if self._is_empty(keys.SLOTS) and is_marked:
            return WrongKeyError(
                f"the encrypted store {url} has no key slot, so no key opens it. Restore "
                f"{keys.SLOTS} there from a backup. If it has no data yet, run `snapfs init` again."
            )
        if is_marked:
            is_web = not isinstance(self._store, Store)
            return WrongKeyError(
                f"the key {id} doesn't open the store {url}"
                + (f", or its server doesn't pass on {keys.SLOTS}" if is_web else "")
                + ". Use one that does, with which `snapfs key add` can add this one."
            )
        if self._is_empty(keys.REFS):
            return NoStoreError(
                f"a key is set, but there is no encrypted store at {url}. Check --store, and that "
                "its disk is mounted. For a new store, run `snapfs init`."
            )
        return WrongKeyError(
            f"a key is set, but the store {url} is not encrypted, so it is refused. If it is meant "
            "to be plain, unset key_file and key_command."
        )

    def _is_empty(self, prefix: str) -> bool:
        """Say whether a prefix is known to be empty. Not every store can be listed."""
        with suppress(StoreError):
            return isinstance(self._store, Store) and not any(self._store.list(prefix))
        return False

    def _begun(self, request: Callable[[], T]) -> Callable[[], T]:
        """Send a request on a thread, and return a function that waits for its result."""
        if self._store.local:
            return request
        outcome: SimpleQueue[tuple[T] | Exception] = SimpleQueue()

        def send() -> None:
            try:
                outcome.put((request(),))
            except Exception as error:
                outcome.put(error)

        def wait() -> T:
            if isinstance(result := outcome.get(), Exception):
                raise result
            return result[0]

        threading.Thread(target=send, name="unlock", daemon=True).start()
        return wait


def _split(key: str) -> tuple[str, str]:
    folder, slash, name = key.partition("/")
    return folder + slash, name
