"""Making a store encrypted, and adding and removing the keys that open it.

A random master key encrypts the store. Each key has a slot, which holds the master key encrypted
with it. So adding or removing a key writes one small object.

Two changes at once could replace the master key or remove every slot. Without conditional writes,
a change first writes a claim and then lists all claims. So of any two, at least one sees the other.
"""

import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from snapfs.crypto import key as user_key
from snapfs.crypto.cipher import Cipher
from snapfs.crypto.key import Key
from snapfs.errors import CorruptError, NotFoundError, SnapfsError, UsageError
from snapfs.format import keys, record
from snapfs.format.slot import MARKER, MARKER_RECORD, KeySlot
from snapfs.repository import marker
from snapfs.repository.encryption import NoEncryption
from snapfs.repository.unlock import MasterKey
from snapfs.settings import Settings
from snapfs.store import require_writable
from snapfs.store.base import ReadableStore

# A claim that is older than this was left by a command that was killed.
CLAIM_SECONDS = 600.0
# Two commands that see each other's claims both withdraw, and try again for this long.
WAIT_SECONDS = 5.0

_DATA = keys.REFS, keys.SNAPSHOTS, keys.PACKS, keys.WORKSETS, keys.INDEX


class KeySlots:
    def __init__(self, store: ReadableStore, settings: Settings) -> None:
        self._store, self._settings = require_writable(store), settings
        self._master_key = MasterKey(store, settings)

    def init(self) -> Key | None:
        """Check that the store is new. If a key is set, make the store encrypted, and return it."""
        key = user_key.of(self._settings) if self._settings.has_key else None
        self._require_new()
        if not key:
            NoEncryption(self._store).check()
            return None
        with self._claimed() as confirm:
            self._require_new()
            confirm()
            # The marker comes first. Until a slot follows, nothing can be published, and `init` can
            # run again.
            self._write_marker(master := os.urandom(user_key.SIZE))
            confirm()
            self._write(key, master)
        return key

    def is_marker_whole(self) -> bool:
        return marker.is_whole(self._store)

    def restore_marker(self) -> None:
        self._write_marker(self._master())

    def every(self) -> dict[str, KeySlot | None]:
        """Return each key's slot by its id, or None where it is damaged."""
        master, found = self._master(), dict[str, KeySlot | None]()
        for id in self._ids():
            try:
                slot = self._master_key.read_slot(id)
                proof = Cipher(master, keys.SLOTS + id).decrypt(slot.proof, slot.master)
                found[id] = None if proof is None else slot
            except CorruptError:
                found[id] = None
            except NotFoundError:  # It was removed since the listing.
                continue
        return found

    def add(self, key: Key) -> bool:
        """Let another key open the store, and say whether it didn't already."""
        if self.every().get(key.id):
            return False
        self._write(key, self._master())
        return True

    def remove(self, id: str) -> None:
        self._master()
        with self._claimed() as confirm:
            slots = self.every()
            if id not in slots:
                raise NotFoundError(
                    f"there is no key {id} in {self._store.url}. `snapfs key list` shows the keys."
                )
            if not any(slot for other, slot in slots.items() if other != id):
                raise SnapfsError(
                    f"{id} is the last key that opens {self._store.url}, so it stays. "
                    "First add another with `snapfs key add`."
                )
            confirm()
            self._store.delete(keys.SLOTS + id)

    def _master(self) -> bytes:
        if not self._settings.has_key:
            NoEncryption(self._store).check()
            raise UsageError(
                f"the store {self._store.url} is not encrypted, so it has no keys. Run "
                "`snapfs init` with key_file set on a new store, and `snapfs copy` snapshots there."
            )
        return self._master_key.check()

    def _write_marker(self, master: bytes) -> None:
        stored = record.encrypt(MARKER_RECORD, Cipher(master, MARKER.key))
        self._store.put(MARKER.key, [stored], mutable=True)

    def _ids(self) -> list[str]:
        names = (listed.key.removeprefix(keys.SLOTS) for listed in self._store.list(keys.SLOTS))
        return sorted(name for name in names if is_id(name))

    def _write(self, key: Key, master: bytes) -> None:
        name = keys.SLOTS + key.id
        wrapped = bytes(Cipher(key.secret, name).encrypt(master, b""))
        slot = KeySlot(wrapped, int(time.time()), bytes(Cipher(master, name).encrypt(b"", wrapped)))
        self._store.put(name, [slot.serialize()], mutable=True)

    def _require_new(self) -> None:
        url = self._store.url
        if self._ids():
            raise SnapfsError(
                f"the store {url} is already encrypted, and was left as it is. To let another "
                "key open it, run `snapfs key add`."
            )
        if any(listed.key != MARKER.key for prefix in _DATA for listed in self._store.list(prefix)):
            way_out = (
                f"It is encrypted, and has lost {keys.SLOTS}. Restore that from a backup."
                if marker.exists(self._store)
                else "To encrypt its snapshots, run `snapfs init` on a new store, and "
                "`snapfs copy` them there."
            )
            raise SnapfsError(f"the store {url} already has data, and was left as it is. {way_out}")

    @contextmanager
    def _claimed(self) -> Iterator[Callable[[], None]]:
        """Be the only command that changes the slots.

        This yields a function to call before the change, which fails if the claim may have expired.
        """
        give_up = time.monotonic() + WAIT_SECONDS

        def confirm() -> None:
            if time.monotonic() > claimed_at + CLAIM_SECONDS / 2:
                raise SnapfsError("the store was too slow, so no key was changed. Try again.")

        while True:
            own, claimed_at = keys.SLOTS + keys.fresh_name(), time.monotonic()
            try:
                self._store.put(own, [record.serialize("claim", None)], mutable=True)
                if not (others := self._other_claims(own)):
                    yield confirm
                    return
            finally:
                with suppress(SnapfsError):  # The claim then expires.
                    self._store.delete(own)
            if time.monotonic() > give_up:
                raise SnapfsError(
                    f"another `snapfs init` or `snapfs key remove` is at work on "
                    f"{self._store.url}, so nothing was changed. If it was killed, delete "
                    f"{others[0]} there, or try again in {CLAIM_SECONDS / 60:g} minutes."
                )
            time.sleep(random.uniform(0.05, 0.5))

    def _other_claims(self, own: str) -> list[str]:
        listed = {each.key: each.modified for each in self._store.list(keys.SLOTS)}
        if own not in listed:
            raise SnapfsError(
                f"no key was changed, because {self._store.url} doesn't list an object that was "
                "just written. Check that the store's listings are consistent."
            )
        oldest = listed.pop(own) - CLAIM_SECONDS
        return [key for key, modified in listed.items() if keys.is_own(key) and modified > oldest]


def is_id(text: str) -> bool:
    return bool(re.fullmatch(f"[0-9a-f]{{{user_key.ID_DIGITS}}}", text))
