"""Removing the refs that `run`, `serve` and pods made, once nobody starts their snapshots.

A store has no conditional delete, so a removal could take a ref that a publisher has just moved.
The two avoid that as they do for data. This side announces the removal in a `doomed` record, and
then looks again for signs of use. A publisher writes a pin that is such a sign, and then waits for
the announced removals of its ref to end.

Only refs are removed here. Their snapshots are pinned as after `rm`, so each can be named again.
"""

import logging
import time
from collections import defaultdict
from concurrent.futures import Executor
from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError
from snapfs.format import keys
from snapfs.format.companions import for_key, spares, stem, stem_of_companion
from snapfs.format.ref import Ref
from snapfs.maintenance import companions
from snapfs.maintenance.mark import names_below
from snapfs.repository import Repository, pins

log = logging.getLogger(__name__)

# How many removals are announced at once. A publish that ends meanwhile reads each announcement.
BATCH = 64


class UnusedRefs:
    def __init__(self, repository: Repository, pool: Executor, cutoff: float) -> None:
        """Find the automatic refs that nothing has used since `cutoff`, by the store's clock."""
        self._repository, self._pool = repository, pool
        # A worker notes one start an hour, so the last start may be that much later than its note.
        self._cutoff = cutoff - pins.RENEWAL
        self._named = companions.read_all(repository, pool, repository.refs.names())
        self._read_pins: set[str] = set()
        self._pinned: set[str] = set()  # The ids in those pins.
        self.found = sorted(self._find())

    def remove(self) -> list[Ref]:
        """Remove the refs that were found and are still unused, and return them."""
        batches = (self.found[at : at + BATCH] for at in range(0, len(self.found), BATCH))
        return [ref for batch in batches for ref in self._remove(batch)]

    def _remove(self, batch: list[Ref]) -> list[Ref]:
        repository, deadline = self._repository, time.monotonic() + pins.REMOVAL_START

        def remove(ref: Ref) -> bool:
            if time.monotonic() > deadline:  # A publisher may stop waiting before this would end.
                log.warning("%s stays until the next `snapfs gc`: the store is too slow.", ref)
                return False
            with suppress(NotFoundError):  # Another collection has removed it.
                return repository.refs.remove(ref, only_if=self._named[ref].target)
            return False

        announced = list(self._pool.map(repository.pins.announce_removal, batch))
        going = sorted(self._find().intersection(batch))
        outcomes = list(self._pool.map(remove, going))
        # After a failure the announcements stay, because a DELETE may still reach the store.
        list(self._pool.map(repository.delete, announced))
        return [ref for ref, is_removed in zip(going, outcomes, strict=True) if is_removed]

    def _find(self) -> set[Ref]:
        """Return the refs that are unused according to fresh listings."""
        repository = self._repository
        young = {each.key for each in repository.list(keys.PINS) if each.modified > self._cutoff}
        written = {each.key: each.modified for each in repository.list(keys.REFS)}
        moved = {prefix for key in young if (prefix := pins.prefix_of(key))}
        # An earlier release notes no use, but its replicas renew pins too.
        unread = {key for key in young if keys.is_own(key) and not pins.prefix_of(key)}
        for pinned in self._pool.map(self._read_pin, unread - self._read_pins):
            self._pinned |= names_below(keys.SNAPSHOTS, pinned)
        self._read_pins |= unread

        def is_used(id: str) -> bool:
            return repository.pins.use_key(id) in young or id in self._pinned

        present = {ref for ref in self._named if ref.key in written}
        idle = {
            ref
            for ref in present
            if self._named[ref].target.automatic
            and written[ref.key] <= self._cutoff
            and repository.pins.prefix(ref, keys.PINS) not in moved
            and not any(map(is_used, self._started_through(ref)))
        }
        return present - self._with_needs(present - idle)

    def _started_through(self, ref: Ref) -> list[str]:
        """Return the id of a ref's snapshot, and that of the image that its cold starts run in."""
        target, key, rootfs = self._named[ref]
        is_companion = key and stem_of_companion(ref, key)
        return [target.id, rootfs] if rootfs and not is_companion else [target.id]

    def _read_pin(self, key: str) -> list[str]:
        with suppress(NotFoundError, CorruptError):  # The marking stops for a damaged pin.
            return self._repository.records.read_key_list(key, "pin")
        return []

    def _with_needs(self, staying: set[Ref]) -> set[Ref]:
        """Add the refs through which a start finds these, and those of their root filesystems."""
        by_stem: defaultdict[Ref, list[Ref]] = defaultdict(list)
        by_id: defaultdict[str, list[Ref]] = defaultdict(list)
        for ref, named in self._named.items():
            by_stem[stem(ref)].append(ref)
            by_id[named.target.id].append(ref)
        found, unvisited = set(staying), list(staying)
        while unvisited:
            _, key, rootfs = self._named[ref := unvisited.pop()]
            needs = {*by_id[rootfs]} if rootfs else set()
            if key and (owner := stem_of_companion(ref, key)):
                # A start reads the ref, the key's tag and each spare, and stops at a missing one.
                order = [for_key(owner, key), *spares(owner, key)]
                needs |= {*by_stem[owner], *order[: order.index(ref)]}
            new = {each for each in needs - found if each in self._named}
            found |= new
            unvisited += new
        return found
