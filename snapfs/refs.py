"""Reading and moving refs."""

import time
from contextlib import suppress

from snapfs import pins, records
from snapfs.errors import CorruptError, NotFoundError, ReadOnlyError, UnsupportedError
from snapfs.format import keys
from snapfs.format.head import Head
from snapfs.format.ref import Ref, Target
from snapfs.store.base import ReadableStore, Store

# A ref has fewer bytes than this, unless it holds a spare head.
_PLAIN_REF = 160


def names(store: ReadableStore, name: str | None = None) -> list[Ref]:
    """List all refs, or the tags of one name."""
    if not isinstance(store, Store):
        raise ReadOnlyError(f"{store.url} can't be listed over HTTP. Name a ref, or use s3://.")
    listed = store.list(f"{keys.REFS}{name}/" if name else keys.REFS)
    return sorted(ref for item in listed if (ref := Ref.from_key(item.key)))


def resolve(store: ReadableStore, ref: Ref) -> Target:
    if ref.id:
        return Target(bytes.fromhex(ref.id))
    try:
        return records.read(store, ref.key, Target.parse)
    except NotFoundError as error:
        raise _no_ref(store, ref) from error


def head(store: ReadableStore, target: Target, deadline: float | None = None) -> Head:
    try:
        return records.head(store, target.id, deadline)
    except NotFoundError as error:
        if spare := target.spare or _find_spare(store, target):
            return Head(spare, target.id)
        raise NotFoundError(
            f"there is no snapshot {target.id} in {store.url}. `snapfs ls` shows the snapshots."
        ) from error


def point(store: Store, ref: Ref, new: Head, *, replace: bool = True) -> int:
    """Store a head, then move a ref to it. Returns the number of bytes sent.

    The head's packs must be fresh or protected. What this displaces is pinned, so that running
    replicas keep their data. Without `replace`, a stored head with the same id stays.
    """
    key = keys.SNAPSHOTS + new.id
    wanted = pins.keys_of(new)
    with suppress(NotFoundError):
        wanted |= _held_by(store, ref)
    # Unlike a pack's, this key is used again, so writing it anew doesn't escape a collection.
    spare = new.serialized if key in pins.protect(store, wanted) else b""
    _require_packs(store, ref, new)
    sent = 0
    old = None
    with suppress(NotFoundError, CorruptError):
        old = records.head(store, new.id)
    if old is None or (replace and old.serialized != new.serialized):
        if old is not None:  # The same content in other packs.
            pins.pin(store, pins.keys_of(old))
        store.put(key, [new.serialized], mutable=True)
        sent = len(new.serialized)
    target = Target(bytes.fromhex(new.id), int(time.time()), spare).serialize()
    store.put(ref.key, [target], mutable=True)
    return sent + len(target)


def remove(store: Store, ref: Ref) -> None:
    """Delete a ref, even a damaged one, and pin what it named."""
    try:
        held = _held_by(store, ref)
    except NotFoundError as error:
        raise _no_ref(store, ref) from error
    pins.pin(store, held)
    store.delete(ref.key)


def _held_by(store: Store, ref: Ref) -> set[str]:
    try:
        target = records.read(store, ref.key, Target.parse)
        return pins.keys_of(Head(target.spare)) if target.spare else {keys.SNAPSHOTS + target.id}
    except CorruptError:
        return set()


def _require_packs(store: Store, ref: Ref, new: Head) -> None:
    """Catch a collection whose grace period was shorter than this publish."""
    from concurrent.futures import ThreadPoolExecutor

    try:
        with ThreadPoolExecutor(records.CONNECTIONS) as pool:
            list(pool.map(lambda pack: store.tail(keys.PACKS + pack, 1), new.packs))
    except NotFoundError as error:
        raise CorruptError(
            f"{ref} was left as it was, because {error} If `snapfs gc` removed it, give that a "
            "longer --grace. Then publish the snapshot again."
        ) from error


def _find_spare(store: ReadableStore, target: Target) -> bytes:
    """Look for a head that a collection deleted just as it was being published again."""
    with suppress(ReadOnlyError):
        for listed in store.list(keys.REFS) if isinstance(store, Store) else ():
            with suppress(NotFoundError, CorruptError, UnsupportedError):
                if listed.size > _PLAIN_REF:
                    other = records.read(store, listed.key, Target.parse)
                    if other.digest == target.digest and other.spare:
                        return other.spare
    return b""


def _no_ref(store: ReadableStore, ref: Ref) -> NotFoundError:
    return NotFoundError(
        f"there is no ref {ref} in {store.url}. `snapfs ls` shows the refs, and --store chooses "
        "another store."
    )
