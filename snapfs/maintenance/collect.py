"""Collecting garbage without a lock, in four steps.

1. Mark what refs and pins keep alive.
2. List the rest in a `doomed` record, which announces that it is about to be deleted.
3. Mark again.
4. Delete what is still unmarked.

A writer that pinned before step 2 is seen by step 3. A writer that pinned after it sees the record,
and does without those objects (see `snapfs.repository.pins`). Objects younger than the grace period
are never touched, which covers the packs of a publish that is under way. A listing has no checksum,
so an object is deleted only if two listings agree that it is old.
"""

import logging
import time
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress
from typing import NamedTuple

from snapfs.errors import CorruptError, NotFoundError, ReadOnlyError, StoreError
from snapfs.format import keys
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.maintenance import segments
from snapfs.maintenance.mark import Marks, names_below
from snapfs.maintenance.unused import UnusedRefs
from snapfs.maintenance.usage import Usage
from snapfs.repository import Repository
from snapfs.store.base import Listed

log = logging.getLogger(__name__)

# The shortest grace period that gets no warning. It is longer than any publish that a person would
# wait for, and many times the interval at which a reader renews its pin.
SAFE_GRACE = 86_400.0
# Every publish reads all `doomed` records, so each is kept to this many keys, which take 8 MB.
DOOMED_KEYS = 200_000

_DATA = keys.SNAPSHOTS, keys.WORKSETS, keys.PACKS
_KEY_LISTS = keys.PINS, keys.DOOMED


class CollectionResult(NamedTuple):
    removed: list[Listed]  # Snapshots, working sets and packs.
    kept: list[Listed]  # Packs.
    waiting: list[Listed]  # The kept packs that only the grace period keeps.
    dead_bytes: int
    unfinished: int
    merged: segments.Merged
    refs: list[Ref]  # The unused ones that were removed.


def collect(
    repository: Repository, pool: Executor, grace: float, dry_run: bool, unused: float | None = None
) -> CollectionResult:
    """With `unused`, also remove the automatic refs that nobody has started for that long."""
    repository.encryption.check()
    # A segment is written after its packs. So if segments are listed first, the listing of packs
    # has every pack that they name.
    index = repository.list_own(keys.INDEX)
    marked_damaged = repository.list_own(keys.DAMAGED)
    objects, key_lists = _listing(repository, _DATA), _listing(repository, _KEY_LISTS)
    # Reading the store's clock takes a write, which would create an empty store. There is nothing
    # to delete in one, so the local clock will do.
    now = _now(repository, dry_run) if objects or key_lists else time.time()
    cutoff = now - grace
    # These are found first, while the expired pins can still show a use. They are removed last, so
    # that they stay if damage stops the collection.
    idle = None if unused is None else UnusedRefs(repository, pool, now - unused)
    young = {key for key, listed in objects.items() if listed.modified > cutoff}
    marks = Marks(
        repository, pool, cutoff, (key for key in young if key.startswith(keys.SNAPSHOTS))
    )
    garbage = objects.keys() - young - marks.keys

    if garbage and not dry_run:
        garbage &= _older(repository, _DATA, cutoff)
        doomed = _doom(repository, garbage)
        try:
            garbage -= Marks(repository, pool, cutoff).keys
        except CorruptError:
            _delete(repository, pool, doomed)
            raise
        # Heads go first, so that none outlasts its packs. After a failure the `doomed` records
        # stay, because a DELETE may still reach the store.
        _delete(repository, pool, [key for key in garbage if not key.startswith(keys.PACKS)])
        _delete(repository, pool, [key for key in garbage if key.startswith(keys.PACKS)])
        _delete(repository, pool, doomed)

    packs = names_below(keys.PACKS, objects.keys() - garbage)
    if not dry_run:
        expired = {key for key, listed in key_lists.items() if listed.modified <= cutoff}
        _delete(repository, pool, expired and expired & _older(repository, _KEY_LISTS, cutoff))
        gone = names_below(keys.DAMAGED, marked_damaged) - packs
        _delete(repository, pool, [keys.DAMAGED + pack for pack in gone])
        left = names_below(keys.SNAPSHOTS, objects.keys() - garbage) | marks.targets.keys()
        _delete(repository, pool, _stale_notes(repository, left, cutoff))
        _restore_heads(repository, marks.spares)
        _clear_plain_names(repository, cutoff)
    unfinished = repository.clear_unfinished(cutoff, dry_run=dry_run)
    merged = segments.merge(
        repository, pool, index, packs - (marks.hot - marks.cold), dry_run=dry_run
    )
    usage = _usage(repository, pool, marks)
    return CollectionResult(
        removed=[objects[key] for key in sorted(garbage)],
        kept=[objects[keys.PACKS + pack] for pack in packs],
        waiting=[objects[keys.PACKS + pack] for pack in packs - marks.named],
        dead_bytes=usage.dead_bytes(packs & marks.named, merged.chunks),
        unfinished=unfinished,
        merged=merged,
        refs=[] if idle is None else idle.found if dry_run else idle.remove(),
    )


def _now(repository: Repository, dry_run: bool) -> float:
    """Read the store's clock, by writing an empty record and listing its time."""
    try:
        (key,) = _doom(repository, set())
    except ReadOnlyError:
        if dry_run:
            return time.time()
        raise
    seen = [listed for _ in range(3) if (listed := repository.list_own(keys.DOOMED).get(key))]
    repository.delete(key)
    if not seen:
        raise StoreError(
            f"nothing was deleted, because {repository.url} doesn't list an object that was just "
            "written. Check that no `snapfs gc` runs with a very short --grace, and that the "
            "store's listings are consistent."
        )
    return min(listed.modified for listed in seen)


def _listing(repository: Repository, prefixes: Iterable[str]) -> dict[str, Listed]:
    return {
        key: listed for prefix in prefixes for key, listed in repository.list_own(prefix).items()
    }


def _older(repository: Repository, prefixes: Iterable[str], cutoff: float) -> set[str]:
    return {
        key for key, listed in _listing(repository, prefixes).items() if listed.modified <= cutoff
    }


def _doom(repository: Repository, garbage: set[str]) -> list[str]:
    ordered, written = sorted(garbage), []
    for start in range(0, len(ordered) or 1, DOOMED_KEYS):
        written.append(keys.DOOMED + keys.fresh_name())
        part = ordered[start : start + DOOMED_KEYS]
        repository.records.write_key_list(written[-1], "doomed", part)
    return written


def _delete(repository: Repository, pool: Executor, going: Iterable[str]) -> None:
    list(pool.map(repository.delete, sorted(going)))


def _stale_notes(repository: Repository, ids: set[str], cutoff: float) -> set[str]:
    """Return the keys of the old notes of use that belong to none of these snapshots."""
    old = (listed.key for listed in repository.list(keys.USED) if listed.modified <= cutoff)
    own = {key for key in old if keys.is_own(key.removeprefix(keys.PINS))}
    return own and own - set(map(repository.pins.use_key, ids))


def _clear_plain_names(repository: Repository, cutoff: float) -> None:
    """Delete the old heads and working sets that an earlier release put in an encrypted store."""
    for key, listed in repository.list_plain_names().items():
        if listed.modified <= cutoff:
            repository.delete_plain_name(key)


def _restore_heads(repository: Repository, spares: dict[str, Head]) -> None:
    """Store the heads that only a ref holds, so that readers that can't list find them by id."""
    with suppress(ReadOnlyError):
        for head in spares.values():
            repository.records.write_head(head)


def _usage(repository: Repository, pool: Executor, marks: Marks) -> Usage:
    """Find the chunks in use. This only informs the report, so damage doesn't stop it."""
    usage = Usage(repository, pool)
    usage.add_snapshots(marks.targets.values())
    for id in marks.targets.keys() & marks.worksets:
        with suppress(NotFoundError, CorruptError):
            usage.add(repository.records.read_workset(id).chunks)
    if usage.unreadable:
        log.warning("some metadata is damaged, so the dead space is a guess. Run `snapfs verify`.")
    return usage
