"""Merging the index segments, and rebuilding from the packs what they lack.

The new segments are stored before the old ones go, and only those that were read go. So a crash
or a second collection leaves hints twice over, and never loses one.
"""

from collections.abc import Collection, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from typing import NamedTuple

from snapfs import records
from snapfs.errors import CorruptError, NotFoundError
from snapfs.format import keys, segment
from snapfs.format.segment import PREFIX, Hints
from snapfs.store.base import Listed, Store

# A million hints, or 256 GiB of chunks. A publisher holds a few segments in memory at once.
SEGMENT_BYTES = 8 << 20


class Merged(NamedTuple):
    before: int  # Segments.
    after: int
    rebuilt: int  # Packs that had no hints.
    chunks: dict[str, int]  # How many each pack holds.


def merge(
    store: Store,
    pool: Executor,
    listed: dict[str, Listed],
    packs: Collection[str],
    *,
    dry_run: bool = False,
    only_to_repair: bool = False,
) -> Merged:
    """Replace the listed segments by as few as hold the hints of exactly these packs."""

    def read(key: str) -> list[Hints] | None:
        try:
            return records.read(store, key, segment.parse)
        except NotFoundError:  # Another collection has merged it.
            return []
        except CorruptError:
            return None

    def rebuild(pack: str) -> Hints | None:
        with suppress(NotFoundError, CorruptError):
            return Hints.of(pack, records.pack_contents(store, pack))
        return None

    old = sorted(listed, key=lambda key: listed[key].modified)
    hints: dict[str, Hints] = {}
    damaged = False
    for found in pool.map(read, old):
        damaged |= found is None
        hints.update((each.pack, each) for each in found or ())
    lost = sorted(pack for pack in packs if pack not in hints)
    rebuilt = [each for each in pool.map(rebuild, lost) if each]
    kept = [*rebuilt, *(each for pack, each in hints.items() if pack in packs)]
    groups = list(_groups(kept))
    # Rewriting makes every publisher load the index again, so it needs a reason.
    untidy = len(groups) < len(old) or len(kept) < len(hints)
    chunks = {each.pack: len(each.prefixes) // PREFIX for each in kept}
    if not (damaged or rebuilt or (untidy and not only_to_repair)):
        return Merged(len(old), len(old), 0, chunks)
    if not dry_run:
        for group in groups:
            store.put(keys.INDEX + keys.fresh_name(), [segment.serialize(group)])
        list(pool.map(store.delete, old))
    return Merged(len(old), len(groups), len(rebuilt), chunks)


def _groups(packs: list[Hints]) -> Iterator[list[Hints]]:
    start = size = 0
    for end, hints in enumerate(packs, 1):
        size += len(hints.pack) + len(hints.prefixes)
        if size >= SEGMENT_BYTES or end == len(packs):
            yield packs[start:end]
            start, size = end, 0
