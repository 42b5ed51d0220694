"""Merging the index segments, and rebuilding missing hints from the packs.

The new segments are stored before the old ones are deleted, and only segments that were read are
deleted. So a crash or a concurrent collection may duplicate hints, but never loses one.
"""

from collections.abc import Collection, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from typing import NamedTuple

from snapfs.errors import CorruptError, NotFoundError
from snapfs.format import keys, segment
from snapfs.format.segment import PREFIX, Hints
from snapfs.repository import Repository
from snapfs.store.base import Listed

# This holds a million hints, which cover 256 GiB of chunks. It is limited because a publisher
# holds a few segments in memory at once.
SEGMENT_BYTES = 8 << 20


class Merged(NamedTuple):
    before: int  # The number of segments.
    after: int
    rebuilt: int  # Packs that had no hints.
    chunks: dict[str, int]  # The number of chunks in each pack.


def merge(
    repository: Repository,
    pool: Executor,
    listed: dict[str, Listed],
    packs: Collection[str],
    *,
    dry_run: bool = False,
    only_to_repair: bool = False,
) -> Merged:
    """Replace the listed segments by the fewest that hold the hints of exactly these packs."""

    def read(key: str) -> list[Hints] | None:
        try:
            return repository.records.read(key, segment.parse)
        except NotFoundError:  # Another collection has merged it.
            return []
        except CorruptError:
            return None

    def rebuild(pack: str) -> Hints | None:
        with suppress(NotFoundError, CorruptError):
            return Hints.of(pack, repository.packs.contents(pack))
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
    # Rewriting makes every publisher load the index again, so it is done only when it helps.
    untidy = len(groups) < len(old) or len(kept) < len(hints)
    chunks = {each.pack: len(each.prefixes) // PREFIX for each in kept}
    if not (damaged or rebuilt or (untidy and not only_to_repair)):
        return Merged(len(old), len(old), 0, chunks)
    if not dry_run:
        for group in groups:
            repository.records.write(keys.INDEX + keys.fresh_name(), segment.serialize(group))
        list(pool.map(repository.delete, old))
    return Merged(len(old), len(groups), len(rebuilt), chunks)


def _groups(packs: list[Hints]) -> Iterator[list[Hints]]:
    start = size = 0
    for end, hints in enumerate(packs, 1):
        size += len(hints.pack) + len(hints.prefixes)
        if size >= SEGMENT_BYTES or end == len(packs):
            yield packs[start:end]
            start, size = end, 0
