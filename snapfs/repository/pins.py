"""Pins, with which writers and readers keep a garbage collection from deleting what they use.

A collection takes no lock. Before it deletes objects, it lists them in a `doomed` record, and then
reads the pins again. Before a writer relies on old objects, it pins them, and then reads the
`doomed` records. Each side writes before it reads, so at least one sees the other and gives way.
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
from snapfs.repository.encryption import NoEncryption
from snapfs.repository.records import Records
from snapfs.store import require_writable
from snapfs.store.base import ReadableStore, Store

log = logging.getLogger(__name__)

# Seconds before a reader's first pin, and before its next try after a failure. Writing to S3 loads
# boto3, which must not compete with a start. Until then the data is kept by its ref, or by the pin
# of whoever moved that ref.
FIRST_RENEWAL = 60.0
# Seconds between renewals. Many fit in a day, the shortest grace period that `gc` regards as safe.
RENEWAL = 3600.0


class Pins:
    def __init__(self, store: ReadableStore, encryption: NoEncryption, records: Records) -> None:
        self._store, self._encryption, self._records = store, encryption, records

    def pin(self, pinned: Iterable[str]) -> None:
        """Keep these keys for the grace period. A snapshot's key keeps all that it uses."""
        self._records.write_key_list(keys.PINS + keys.fresh_name(), "pin", pinned)

    def protect(self, wanted: set[str]) -> set[str]:
        """Pin keys, and return those that a running collection may delete despite the pin.

        The others are safe if they still exist, which the caller must check afterwards.
        """
        self.pin(wanted)
        return self.doomed(wanted)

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

    def renew(self, head: Head) -> None:
        """Pin a snapshot that is being read."""
        # The name follows from the content and the period, so all workers that read this snapshot
        # share one pin. Each period has a new name, because a collection may already have decided
        # to delete the previous pin.
        serialized = record.serialize("pin", sorted(keys_of(head)))
        period = b"%d %b" % (time.time() // RENEWAL, serialized)
        name = chunk_id(self._encryption.blind(period))[:16].hex()
        self._records.write(keys.PINS + name, serialized)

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


def keys_of(head: Head) -> set[str]:
    """Return the keys of a snapshot and of its packs.

    The packs are listed too, because a repair can replace the stored head by one with other packs.
    """
    return {keys.SNAPSHOTS + head.id, *(keys.PACKS + pack for pack in head.packs)}
