"""Which stored chunks a publish may point at.

The index only suggests packs. Before anything in one is relied on, the pack is pinned, found
neither doomed nor marked as damaged, and its own list of contents is read, in that order.
"""

from collections.abc import Sequence
from concurrent.futures import Executor

from snapfs import pins, records
from snapfs.errors import CorruptError, NotFoundError, UnsupportedError
from snapfs.format import keys
from snapfs.format.pack import Chunk
from snapfs.publish.index import Index
from snapfs.store.base import Store

# Admitting packs takes three round trips however many they are, so those written next come
# along. Their number doubles each time, so that a small publish pins little.
FIRST_AHEAD = 2
MAX_AHEAD = 64


class ReusablePacks:
    def __init__(self, store: Store, index: Index, network: Executor) -> None:
        self._store, self._index, self._network = store, index, network
        self._ahead = FIRST_AHEAD
        self._damaged: set[str] | None = None
        self.packs: dict[str, dict[bytes, Chunk]] = {}  # Empty for a pack that can't be used.

    def find(self, ids: Sequence[bytes], hints: Sequence[str | None] = ()) -> list[list[Chunk]]:
        """For each id, return its safe places, newest first. `hints` name one more pack each."""
        suggested = self._index.find(ids)
        for packs, hint in zip(suggested, hints, strict=False):
            if hint and hint not in packs:
                packs.append(hint)
        self._admit(
            [*dict.fromkeys(p for packs in suggested for p in packs if p not in self.packs)]
        )
        return [
            [chunk for pack in packs if (chunk := self.packs[pack].get(id))]
            for id, packs in zip(ids, suggested, strict=True)
        ]

    def _admit(self, needed: list[str]) -> None:
        if not needed:
            return
        packs = {*needed, *self._index.after(needed[-1], self._ahead)} - self.packs.keys()
        self._ahead = min(self._ahead * 2, MAX_AHEAD)
        if self._damaged is None:
            marks = self._store.list(keys.DAMAGED)
            self._damaged = {listed.key.removeprefix(keys.DAMAGED) for listed in marks}
        doomed = pins.protect(self._store, {keys.PACKS + pack for pack in packs})
        usable = [pack for pack in packs - self._damaged if keys.PACKS + pack not in doomed]
        self.packs.update({pack: {} for pack in packs})
        self.packs.update(zip(usable, self._network.map(self._contents, usable), strict=True))

    def _contents(self, pack: str) -> dict[bytes, Chunk]:
        try:
            return {chunk.id: chunk for chunk in records.pack_contents(self._store, pack)}
        except (NotFoundError, CorruptError, UnsupportedError):
            return {}
