"""Which stored chunks a publish may point at.

The index only suggests packs. Before a publish relies on one, three things happen in this order:
the pack is pinned, it is found neither doomed by a collection nor marked as damaged, and its own
list of contents is read.
"""

from collections.abc import Sequence
from concurrent.futures import Executor

from snapfs.errors import CorruptError, NotFoundError, UnsupportedError
from snapfs.format import keys
from snapfs.format.pack import Chunk
from snapfs.publish.index import Index
from snapfs.repository import Repository

# Checking packs takes three round trips however many there are, so the packs that were written
# next are checked at the same time. Their number starts small and doubles each time, so that a
# small publish pins few.
FIRST_AHEAD = 2
MAX_AHEAD = 64


class ReusablePacks:
    def __init__(self, repository: Repository, index: Index, network: Executor) -> None:
        self._repository, self._index, self._network = repository, index, network
        self._ahead = FIRST_AHEAD
        self._damaged: set[str] | None = None
        self.packs: dict[str, dict[bytes, Chunk]] = {}  # Empty for a pack that can't be used.

    def find(self, ids: Sequence[bytes], hints: Sequence[str | None] = ()) -> list[list[Chunk]]:
        """For each id, return the stored copies that are safe to use, newest first.

        `hints` may name, for each id, one more pack to look in.
        """
        suggested = self._index.find(ids)
        for packs, hint in zip(suggested, hints, strict=False):
            if hint and hint not in packs:
                packs.append(hint)
        self._check_packs(
            [*dict.fromkeys(p for packs in suggested for p in packs if p not in self.packs)]
        )
        return [
            [chunk for pack in packs if (chunk := self.packs[pack].get(id))]
            for id, packs in zip(ids, suggested, strict=True)
        ]

    def _check_packs(self, needed: list[str]) -> None:
        if not needed:
            return
        packs = {*needed, *self._index.after(needed[-1], self._ahead)} - self.packs.keys()
        self._ahead = min(self._ahead * 2, MAX_AHEAD)
        if self._damaged is None:
            self._damaged = self._repository.records.damaged_packs()
        doomed = self._repository.pins.protect({keys.PACKS + pack for pack in packs})
        usable = [pack for pack in packs - self._damaged if keys.PACKS + pack not in doomed]
        self.packs.update({pack: {} for pack in packs})
        self.packs.update(zip(usable, self._network.map(self._contents, usable), strict=True))

    def _contents(self, pack: str) -> dict[bytes, Chunk]:
        try:
            return {chunk.id: chunk for chunk in self._repository.packs.contents(pack)}
        except (NotFoundError, CorruptError, UnsupportedError):
            return {}
