"""Getting an encrypted store's master key with the worker's key, or saying why that fails."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from snapfs.errors import (
    CorruptError,
    LockedError,
    NoStoreError,
    NotFoundError,
    StoreError,
    WrongKeyError,
)
from snapfs.format import keys, limits, record
from snapfs.format.slot import MARKER, KeySlot
from snapfs.repository import marker
from snapfs.repository.checks import retry_if_corrupt
from snapfs.settings import Keyring, Settings
from snapfs.store.base import ReadableStore, Store

T = TypeVar("T")


class MasterKey:
    """It is fetched at its first use, and kept in the keyring. Safe to use from many threads."""

    def __init__(self, store: ReadableStore, settings: Settings) -> None:
        self._store, self._keyring = store, settings.keyring or Keyring.empty()
        self._settings = settings._replace(keyring=self._keyring)
        self._getting_key = threading.Lock()

    @property
    def is_known(self) -> bool:
        return self._store.url in self._keyring.masters

    def get(self, deadline: float | None = None) -> bytes:
        # No lock is held during the request, or the threads' deadlines would add up in an outage.
        if not self.is_known:
            self.remember(self._unlock(deadline))
        return bytes.fromhex(self._keyring.masters[self._store.url])

    def remember(self, master: bytes) -> None:
        self._keyring.masters[self._store.url] = master.hex()

    def check(self) -> bytes:
        """Do as `get`, and make sure that the slot was not another store's."""
        reading = begun(self._store, lambda: marker.read(self._store))
        master, data = self.get(), None
        with suppress(CorruptError):  # `verify` replaces a marker that is damaged or missing.
            data = reading()
        from snapfs.crypto.cipher import Cipher

        try:
            if data:
                record.decrypt(data, Cipher(master, MARKER.key), MARKER.key)
        except CorruptError:
            raise WrongKeyError(
                f"this key's slot and the marker in {self._store.url} come from different stores. "
                f"Use a key of this store's own. If this is one, delete {MARKER.key} there, and "
                "run `snapfs verify`."
            ) from None
        return master

    def read_slot(self, id: str, deadline: float | None = None) -> KeySlot:
        key = keys.SLOTS + id
        return retry_if_corrupt(
            lambda: KeySlot.parse(self._store.get(key, limit=limits.RECORD, deadline=deadline), key)
        )

    def _unlock(self, deadline: float | None) -> bytes:
        if self._keyring.key:
            with suppress(LockedError):
                return self._open_slot(deadline)
            # A mount or a node runs for long, and its key may have been replaced meanwhile.
            self._keyring.set_key("")
        return self._open_slot(deadline)

    def _open_slot(self, deadline: float | None) -> bytes:
        from snapfs.crypto import key as user_key

        with self._getting_key:
            key = user_key.of(self._settings)
        slot = begun(self._store, lambda: self.read_slot(key.id, deadline))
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
        url, is_marked = self._store.url, marker.exists(self._store)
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


def begun(store: ReadableStore, request: Callable[[], T]) -> Callable[[], T]:
    """Send a request on a thread, and return a function that waits for its result."""
    if store.local:
        return request
    from snapfs.restore import parallel  # A start without a key doesn't need it this early.

    return parallel.background("unlock", request).result
