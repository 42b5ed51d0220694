"""Reading and writing records, which are all objects in a store except packs."""

from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

from snapfs.format import keys, record
from snapfs.format.head import Head
from snapfs.format.workset import WorkingSet
from snapfs.repository.checks import retry_if_corrupt
from snapfs.repository.encryption import NoEncryption
from snapfs.store import require_writable
from snapfs.store.base import ReadableStore

# A record costs a round trip and little else, so commands that need many read this many at once.
CONNECTIONS = 32

T = TypeVar("T")

KeyListKind = Literal["pin", "doomed"]


class Records:
    def __init__(self, store: ReadableStore, encryption: NoEncryption) -> None:
        self._store, self._encryption = store, encryption

    def read(self, key: str, parse: Callable[[bytes, str], T], deadline: float | None = None) -> T:
        """Fetch a record and return `parse(data, key)`.

        `deadline` shortens the store's own retry deadline, in seconds.
        """
        return retry_if_corrupt(lambda: parse(self._encryption.get(key, deadline), key))

    def write(self, key: str, serialized: bytes, *, mutable: bool = False) -> int:
        """Store a record, and return the number of bytes sent.

        `mutable` says that the key may be written again, so HTTP caches must not keep it.
        """
        store, stored = require_writable(self._store), self._encryption.encrypt(key, serialized)
        store.put(self._encryption.stored_key(key), [stored], mutable=mutable)
        return len(stored)

    def read_head(self, id: str, deadline: float | None = None) -> Head:
        return self.read(keys.SNAPSHOTS + id, lambda data, _: Head(data, id), deadline)

    def write_head(self, head: Head) -> int:
        """Store a head without moving a ref, so that the snapshot can be opened by its id.

        It replaces a head with the same id without pinning that one's packs. Use `Refs.point`
        unless the id is new or its head is missing.
        """
        return self.write(keys.SNAPSHOTS + head.id, head.serialized, mutable=True)

    def read_workset(self, id: str) -> WorkingSet:
        return self.read(keys.WORKSETS + id, WorkingSet.parse)

    def write_workset(self, id: str, workset: WorkingSet) -> None:
        self.write(keys.WORKSETS + id, workset.serialize(), mutable=True)

    def read_key_list(self, key: str, kind: KeyListKind) -> list[str]:
        return self.read(key, lambda data, _: record.parse(kind, data, list[str], key))

    def write_key_list(self, key: str, kind: KeyListKind, listed: Iterable[str]) -> None:
        self.write(key, record.serialize(kind, sorted(listed)))

    def mark_damaged(self, pack: str, problem: str) -> None:
        """Tell publishers not to reuse any chunk of this pack."""
        self.write(keys.DAMAGED + pack, record.serialize("damaged", problem))

    def damaged_packs(self) -> set[str]:
        marks = require_writable(self._store).list(keys.DAMAGED)
        return {listed.key.removeprefix(keys.DAMAGED) for listed in marks}
