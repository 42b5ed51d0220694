"""Marking: finding the keys that refs and unexpired pins keep alive.

Refs are read before pins, because whoever moves a ref pins its old target first. Whatever can't
be read stops the marking, since it might have kept anything alive.
"""

from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError, PlainObjectError
from snapfs.format import keys
from snapfs.format.head import Head
from snapfs.format.ref import Ref, Target
from snapfs.publish.pipeline import in_order
from snapfs.repository import Repository
from snapfs.repository.pins import keys_of
from snapfs.repository.records import CONNECTIONS


class Marks:
    def __init__(
        self, repository: Repository, pool: Executor, cutoff: float, also: Iterable[str] = ()
    ):
        """Mark from fresh listings. Pins count if they were written after `cutoff`.

        The keys in `also` are marked too.
        """
        self._repository = repository
        self.keys = set(also)
        self.hot: set[str] = set()  # The packs that working sets use.
        self.cold: set[str] = set()  # The packs that snapshots use.
        self.spares: dict[str, Head] = {}  # By id, the heads that only a ref still holds.
        self.named: set[str] = set()  # The packs, of either kind, that a ref leads to.
        self.targets: dict[str, Target] = {}  # By id, what the refs name.
        self._plain: dict[str, Ref] = {}  # By id, a ref that holds no spare copy of the head.

        names = repository.refs.names()
        for ref, target in zip(names, pool.map(self._target, names), strict=True):
            if target:
                self.keys.add(keys.SNAPSHOTS + target.id)
                self.targets[target.id] = target
                if target.spare:
                    self.spares[target.id] = Head(target.spare, target.id)
                    self._keep(self.spares[target.id])
                else:
                    self._plain[target.id] = ref

        listed = repository.list_own(keys.PINS).values()
        young = (pin.key for pin in listed if pin.modified > cutoff)
        for pinned in in_order(pool, self._pin, young, CONNECTIONS):
            self.keys.update(pinned)

        self.ids = sorted(names_below(keys.SNAPSHOTS, self.keys))
        for head in in_order(pool, self._head, self.ids, CONNECTIONS):
            if head:
                self._keep(head)
                self.spares.pop(head.id, None)

        with_workset = names_below(keys.WORKSETS, repository.list_own(keys.WORKSETS))
        self.worksets = sorted(with_workset & {*self.ids})
        for id, packs in zip(self.worksets, pool.map(self._workset, self.worksets), strict=True):
            self.hot |= packs
            if id in self.targets:
                self.named |= packs
        self.keys.update(keys.WORKSETS + id for id in self.ids)
        self.keys.update(keys.PACKS + pack for pack in self.hot)

    def _keep(self, head: Head) -> None:
        self.keys |= keys_of(head)
        self.cold.update(head.packs)
        if head.id in self.targets:
            self.named.update(head.packs)

    def _target(self, ref: Ref) -> Target | None:
        try:
            return self._repository.refs.read(ref)
        except NotFoundError:  # It was removed since the listing, which pinned its snapshot.
            return None
        except CorruptError as error:
            state = "not encrypted" if isinstance(error, PlainObjectError) else "damaged"
            raise _stopped(f"the ref {ref} is {state}", _repair(ref)) from error

    def _pin(self, key: str) -> list[str]:
        try:
            return self._repository.records.read_key_list(key, "pin")
        except NotFoundError:  # A collection that began later found it expired.
            return []
        except PlainObjectError:  # Its writer can't read the store, and so uses nothing in it.
            return []
        except CorruptError as error:
            raise _stopped(f"{key} is damaged", _WAIT) from error

    def _head(self, id: str) -> Head | None:
        ref = self._plain.get(id)
        try:
            return self._repository.records.read_head(id)
        except NotFoundError as error:
            if ref and id not in self.spares:
                raise _stopped(f"the snapshot of {ref} is missing", _repair(ref)) from error
            return None  # A writer pins a head before it stores it.
        except CorruptError as error:
            if ref:
                raise _stopped(f"the snapshot of {ref} is damaged", _repair(ref)) from error
            raise _stopped(f"the pinned snapshot {id} is damaged", _WAIT) from error

    def _workset(self, id: str) -> set[str]:
        # A damaged working set doesn't stop the marking: nobody can use it, and no start needs it.
        with suppress(NotFoundError, CorruptError):
            return self._repository.records.read_workset(id).packs
        return set()


def names_below(prefix: str, among: Iterable[str]) -> set[str]:
    return {key.removeprefix(prefix) for key in among if key.startswith(prefix)}


_WAIT = "Try again once it is older than --grace."


def _repair(ref: Ref) -> str:
    return f"Publish it again, or remove it with `snapfs rm {ref}`."


def _stopped(cause: str, way_out: str) -> CorruptError:
    return CorruptError(f"nothing was deleted, because {cause}. {way_out}")
