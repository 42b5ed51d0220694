"""The writer's and the reader's half of collecting garbage without a lock.

A writer pins old objects first, and only then reads what is doomed. A collector dooms first, and
only then reads the pins again. So at least one of them sees the other, and gives way.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from snapfs import records
from snapfs.chunker.ids import chunk_id
from snapfs.errors import CorruptError, NotFoundError, ReadOnlyError, SnapfsError
from snapfs.format import keys, record
from snapfs.format.head import Head
from snapfs.store.base import ReadableStore, Store

log = logging.getLogger(__name__)

# A reader's first pin, and its next try after a failure, wait this long: writing to S3 loads
# boto3, which must not compete with a start. Until then its ref, or the pin of whoever moved
# that ref, keeps the data.
FIRST_RENEWAL = 60.0
# Many renewals fit in the shortest grace period that gets no warning.
RENEWAL = 3600.0


def pin(store: Store, pinned: Iterable[str]) -> None:
    """Keep these keys for the grace period. A snapshot's key keeps all that it uses."""
    store.put(keys.PINS + keys.fresh_name(), [record.serialize("pin", sorted(pinned))])


def protect(store: Store, wanted: set[str]) -> set[str]:
    """Pin keys, and return those that a collection may delete all the same.

    The others are safe if they still exist, which the caller must check afterwards.
    """
    pin(store, wanted)
    return doomed(store, wanted)


def doomed(store: Store, wanted: set[str]) -> set[str]:
    found: set[str] = set()
    for listed in store.list(keys.DOOMED):
        try:
            if keys.is_own(listed.key):
                found |= wanted.intersection(records.key_list(store, listed.key, "doomed"))
        except NotFoundError:  # That collection has just ended.
            continue
        except CorruptError:  # It may have named any of them.
            return wanted
    return found


def keys_of(head: Head) -> set[str]:
    """Name a snapshot and these very packs: the stored head may come to name others."""
    return {keys.SNAPSHOTS + head.id, *(keys.PACKS + pack for pack in head.packs)}


@contextmanager
def renewing(store: ReadableStore, heads: Callable[[], Iterable[Head]]) -> Iterator[None]:
    """Keep the snapshots that `heads` returns from being collected while the block runs.

    It starts a thread, never fails, and does nothing where the store can't be written.
    """
    done = threading.Event()

    def run(store: Store) -> None:
        pause = FIRST_RENEWAL
        while not done.wait(pause):
            try:
                for head in list(heads()):
                    renew(store, head)
                pause = RENEWAL
            except ReadOnlyError as error:
                log.info("data in use is kept only for the grace period: %s", error)
                pause = RENEWAL
            except SnapfsError as error:
                log.info("can't renew a pin, and will try again: %s", error)
                pause = FIRST_RENEWAL

    if isinstance(store, Store):
        threading.Thread(target=run, args=(store,), name="pins", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def renew(store: Store, head: Head) -> None:
    # A fleet shares one pin for each period. The next has a new name, since a collection may
    # already have decided to delete this one.
    serialized = record.serialize("pin", sorted(keys_of(head)))
    name = chunk_id(b"%d %b" % (time.time() // RENEWAL, serialized))[:16].hex()
    store.put(keys.PINS + name, [serialized])
