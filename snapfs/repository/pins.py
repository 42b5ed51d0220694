"""Pins, with which writers and readers keep a garbage collection from deleting what they use.

A collection takes no lock. Before it deletes objects, it lists them in a `doomed` record, and then
reads the pins again. Before a writer relies on old objects, it pins them, and then reads the
`doomed` records. Each side writes before it reads, so at least one sees the other and gives way.

The pin for a ref's move or removal has a name that starts with a hash of the ref, and so has the
`doomed` record for a ref. A listing is then enough to find those of one ref.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from snapfs.chunker.ids import chunk_id
from snapfs.errors import CorruptError, NotFoundError, ReadOnlyError, SnapfsError
from snapfs.format import keys, record
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.repository.encryption import NoEncryption
from snapfs.repository.records import Records
from snapfs.store import require_writable
from snapfs.store.base import Listed, ReadableStore, Store

log = logging.getLogger(__name__)

# Seconds before a reader's first pin, and before its next try after a failure. Writing to S3 loads
# boto3, which must not compete with a start. Until then the data is kept by its ref, or by the pin
# of whoever moved that ref.
FIRST_RENEWAL = 60.0
# Seconds between renewals. Many fit in a day, the shortest grace period that `gc` regards as safe.
RENEWAL = 3600.0
# A collection begins to remove a ref only within this many seconds of announcing that.
REMOVAL_START = 60.0
# A publisher waits this long for such a removal, which leaves time for the retries of its requests.
# An older announcement is that of a collection that was killed.
REMOVAL_END = 300.0
REMOVAL_POLL = 0.25  # Seconds between a waiting publisher's listings.


class Pins:
    def __init__(self, store: ReadableStore, encryption: NoEncryption, records: Records) -> None:
        self._store, self._encryption, self._records = store, encryption, records

    def pin(self, pinned: Iterable[str], ref: Ref | None = None) -> None:
        """Keep these keys for the grace period. A snapshot's key keeps all that it uses.

        `ref` is the ref that the caller is about to move or remove.
        """
        prefix = self.prefix(ref, keys.PINS) if ref else keys.PINS
        self._records.write_key_list(prefix + keys.fresh_name(), "pin", pinned)

    def protect(self, wanted: set[str], ref: Ref | None = None) -> set[str]:
        """Pin keys, and return those that a running collection may delete despite the pin.

        The others are safe if they still exist, which the caller must check afterwards. With `ref`,
        this returns only once no collection can remove that ref any more.
        """
        self.pin(wanted, ref)
        doomed = self.doomed(wanted | {ref.key} if ref else wanted)
        if ref and ref.key in doomed:
            self._await_removal(ref)
        return doomed & wanted

    def doomed(self, wanted: set[str]) -> set[str]:
        """Return those of the keys that a collection has announced it will delete."""
        found: set[str] = set()
        for listed in require_writable(self._store).list(keys.DOOMED):
            try:
                if keys.is_own(listed.key):
                    found |= wanted.intersection(self._records.read_key_list(listed.key, "doomed"))
            except NotFoundError:  # That collection has just ended.
                continue
            except CorruptError:  # The damaged record may have listed any of the keys.
                return wanted
        return found

    def prefix(self, ref: Ref, folder: str) -> str:
        """Return how the keys of a ref's pins, or of its `doomed` records, start."""
        return folder + self._name(ref.key.encode())

    def about(self, ref: Ref, folder: str) -> list[Listed]:
        """List a ref's pins, or its `doomed` records."""
        prefix, store = self.prefix(ref, folder), require_writable(self._store)
        return [listed for listed in store.list(folder) if prefix_of(listed.key) == prefix]

    def announce_removal(self, ref: Ref) -> str:
        """Make publishers of a ref wait, and return the key to delete when they may go on."""
        key = self.prefix(ref, keys.DOOMED) + keys.fresh_name()
        self._records.write_key_list(key, "doomed", [ref.key])
        return key

    def use_key(self, id: str) -> str:
        """Return the key of the object whose time says when a snapshot was last used."""
        return keys.USED + self._name(f"{keys.SNAPSHOTS}{id}".encode())

    def note_use(self, id: str) -> None:
        """Note that a snapshot is in use. The note keeps no data, and outlasts the grace period."""
        self._records.write(self.use_key(id), record.serialize("used", None), mutable=True)

    def renew(self, head: Head) -> None:
        """Pin a snapshot that is being read, and note its use if it is one that can be started."""
        # The name follows from the content and the period, so all workers that read this snapshot
        # share one pin. Each period has a new name, because a collection may already have decided
        # to delete the previous pin.
        serialized = record.serialize("pin", sorted(keys_of(head)))
        period = b"%d %b" % (time.time() // RENEWAL, serialized)
        self._records.write(keys.PINS + self._name(period), serialized)
        if head.kind != "files":
            self.note_use(head.id)

    @contextmanager
    def renewing(self, heads: Callable[[], Iterable[Head]]) -> Iterator[None]:
        """Keep the snapshots that `heads` returns from being collected while the block runs.

        `heads` is called for each renewal, so the pins follow a head that a repair has replaced.
        This starts a thread, never fails, and does nothing where the store can't be written.
        """
        done = threading.Event()

        def run() -> None:
            pause = FIRST_RENEWAL
            while not done.wait(pause):
                try:
                    for head in list(heads()):
                        self.renew(head)
                    pause = RENEWAL
                except ReadOnlyError as error:
                    log.info("data in use is kept only for the grace period: %s", error)
                    pause = RENEWAL
                except SnapfsError as error:
                    log.info("can't renew a pin, and will try again: %s", error)
                    pause = FIRST_RENEWAL

        if isinstance(self._store, Store):
            threading.Thread(target=run, name="pins", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _name(self, data: bytes) -> str:
        """Return a name that follows from `data`, and in an encrypted store doesn't reveal it."""
        return chunk_id(self._encryption.blind(data))[:16].hex()

    def _await_removal(self, ref: Ref) -> None:
        """Wait for the removals that were announced before the caller's pin. Later ones see it."""
        if not (waiting := {each.key: each.modified for each in self.about(ref, keys.DOOMED)}):
            return
        latest = max(waiting.values())
        now = max([latest, *(pin.modified for pin in self.about(ref, keys.PINS))])
        if (left := REMOVAL_END - (now - latest)) > 0:
            log.warning("waiting up to %.0f s for `snapfs gc`, which is removing %s.", left, ref)
        deadline = time.monotonic() + left
        while time.monotonic() < deadline:
            time.sleep(REMOVAL_POLL)
            if not any(each.key in waiting for each in self.about(ref, keys.DOOMED)):
                return


def prefix_of(key: str) -> str | None:
    """Return the `Pins.prefix` of a pin or a `doomed` record, if it is about a ref."""
    return key[:-32] if keys.is_own(key) and len(key.partition("/")[2]) == 64 else None


def keys_of(head: Head) -> set[str]:
    """Return the keys of a snapshot and of its packs.

    The packs are listed too, because a repair can replace the stored head by one with other packs.
    """
    return {keys.SNAPSHOTS + head.id, *(keys.PACKS + pack for pack in head.packs)}
