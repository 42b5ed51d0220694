"""Collecting garbage without a lock: mark, doom, mark again, and delete what is still unmarked.

A writer that pinned before the `doomed` record was stored is seen by the second marking. One that
pinned after it sees the record, and does without those objects (`snapfs.pins`). Objects younger
than the grace period are never touched, which covers the packs of a publish that is under way.
A listing has no checksum, so nothing is deleted on the word of only one.
"""

import logging
import time
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress
from typing import NamedTuple

from snapfs import records
from snapfs.errors import CorruptError, NotFoundError, ReadOnlyError, StoreError
from snapfs.format import keys, record
from snapfs.maintenance import segments
from snapfs.maintenance.mark import Marks, names_below, own
from snapfs.maintenance.usage import Usage
from snapfs.store.base import Listed, Store

log = logging.getLogger(__name__)

# Longer than any publish that a person would wait for, and many times a reader's pin renewal.
SAFE_GRACE = 86_400.0
# Every publish reads the `doomed` records that stand. This many keys make one of 8 MB.
DOOMED_KEYS = 200_000

_DATA = keys.SNAPSHOTS, keys.WORKSETS, keys.PACKS
_NOTES = keys.PINS, keys.DOOMED


class Outcome(NamedTuple):
    removed: list[Listed]  # Snapshots, working sets and packs.
    kept: list[Listed]  # Packs.
    waiting: list[Listed]  # Of those, the ones that nothing uses but the grace period keeps.
    dead_bytes: int
    unfinished: int
    merged: segments.Merged


def collect(store: Store, pool: Executor, grace: float, dry_run: bool) -> Outcome:
    index = own(store, keys.INDEX)  # Before the packs, since a segment follows its packs.
    marked_damaged = own(store, keys.DAMAGED)
    objects, notes = _listing(store, _DATA), _listing(store, _NOTES)
    # Asking an empty store for the time would create it, and nothing there is at stake.
    cutoff = (_now(store, dry_run) if objects or notes else time.time()) - grace
    young = {key for key, listed in objects.items() if listed.modified > cutoff}
    marks = Marks(store, pool, cutoff, (key for key in young if key.startswith(keys.SNAPSHOTS)))
    garbage = objects.keys() - young - marks.keys

    if garbage and not dry_run:
        garbage &= _older(store, _DATA, cutoff)
        doomed = _doom(store, garbage)
        try:
            garbage -= Marks(store, pool, cutoff).keys
        except CorruptError:
            _delete(store, pool, doomed)
            raise
        # Heads first, so that none outlasts its packs. After a failure the records stay, since
        # a DELETE may still be on its way.
        _delete(store, pool, [key for key in garbage if not key.startswith(keys.PACKS)])
        _delete(store, pool, [key for key in garbage if key.startswith(keys.PACKS)])
        _delete(store, pool, doomed)

    packs = names_below(keys.PACKS, objects.keys() - garbage)
    if not dry_run:
        expired = {key for key, listed in notes.items() if listed.modified <= cutoff}
        _delete(store, pool, expired and expired & _older(store, _NOTES, cutoff))
        gone = names_below(keys.DAMAGED, marked_damaged) - packs
        _delete(store, pool, [keys.DAMAGED + pack for pack in gone])
        _put_back(store, marks.spares)
    unfinished = store.clear_unfinished(cutoff, dry_run=dry_run)
    merged = segments.merge(store, pool, index, packs - (marks.hot - marks.cold), dry_run=dry_run)
    usage = _usage(store, pool, marks)
    return Outcome(
        removed=[objects[key] for key in sorted(garbage)],
        kept=[objects[keys.PACKS + pack] for pack in packs],
        waiting=[objects[keys.PACKS + pack] for pack in packs - marks.named],
        dead_bytes=usage.dead_bytes(packs & marks.named, merged.chunks),
        unfinished=unfinished,
        merged=merged,
    )


def _now(store: Store, dry_run: bool) -> float:
    """Read the store's clock, off an object written for that purpose."""
    try:
        (key,) = _doom(store, set())
    except ReadOnlyError:
        if dry_run:
            return time.time()
        raise
    seen = [listed for _ in range(3) if (listed := own(store, keys.DOOMED).get(key))]
    store.delete(key)
    if not seen:
        raise StoreError(
            f"nothing was deleted, because {store.url} doesn't list an object that was just "
            "written. Check that no `snapfs gc` runs with a very short --grace, and that the "
            "store's listings are consistent."
        )
    return min(listed.modified for listed in seen)


def _listing(store: Store, prefixes: Iterable[str]) -> dict[str, Listed]:
    return {key: listed for prefix in prefixes for key, listed in own(store, prefix).items()}


def _older(store: Store, prefixes: Iterable[str], cutoff: float) -> set[str]:
    return {key for key, listed in _listing(store, prefixes).items() if listed.modified <= cutoff}


def _doom(store: Store, garbage: set[str]) -> list[str]:
    ordered, written = sorted(garbage), []
    for start in range(0, len(ordered) or 1, DOOMED_KEYS):
        written.append(keys.DOOMED + keys.fresh_name())
        store.put(written[-1], [record.serialize("doomed", ordered[start : start + DOOMED_KEYS])])
    return written


def _delete(store: Store, pool: Executor, going: Iterable[str]) -> None:
    list(pool.map(store.delete, sorted(going)))


def _put_back(store: Store, spares: dict[str, bytes]) -> None:
    """Let readers that can't list the store find these snapshots by their ids again."""
    with suppress(ReadOnlyError):
        for id, serialized in spares.items():
            store.put(keys.SNAPSHOTS + id, [serialized], mutable=True)


def _usage(store: Store, pool: Executor, marks: Marks) -> Usage:
    """Find the chunks in use. This only informs the report, so damage doesn't stop it."""
    usage = Usage(store, pool)
    usage.add_snapshots(marks.targets.values())
    for id in marks.targets.keys() & marks.worksets:
        with suppress(NotFoundError, CorruptError):
            usage.add(records.workset(store, id).chunks)
    if usage.unreadable:
        log.warning("some metadata is damaged, so the dead space is a guess. Run `snapfs verify`.")
    return usage
