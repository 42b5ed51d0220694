"""The refs under which `run` and `serve` keep snapshots.

Finding a snapshot reads a few refs, usually one, and lists nothing. The ref itself names the newest
snapshot. If that replaces something that is still needed, the old snapshot gets a tag of its own
under the same name. This applies to a snapshot for another kind of worker, and to the rootfs that
cold starts begin from. Snapshots with one key that come from different systems get numbered tags.

This module points refs only at heads that it has just read from another ref, so `gc` can't have
deleted their packs.
"""

from collections.abc import Callable
from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError, UnsupportedError
from snapfs.format import description
from snapfs.format.companions import for_key as for_key
from snapfs.format.companions import for_rootfs
from snapfs.format.companions import spares as spares
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.repository.refs import Refs
from snapfs.restore.description import Fingerprint

LISTING = b"fingerprint"  # The folder in a snapshot that lists the code files it has loaded.
LISTING_FILE = b"code.json"


def fingerprint(head: Head | None) -> Fingerprint | None:
    return description.of(head).fingerprint if head else None


def has_key(head: Head | None, key: str) -> bool:
    return (made := fingerprint(head)) is not None and made.key == key


def rootfs_of(head: Head | None) -> str | None:
    """Return the id of the rootfs for a cold start from a ref with this head, if it has one."""
    if head is None or head.kind not in ("image", "container"):
        return None
    made = fingerprint(head)
    return made.rootfs if made else head.id


def make_room(refs: Refs, ref: Ref, key: str) -> None:
    """Give the ref's snapshot its own tag if it has another key, before a new one replaces it."""
    held = _held(refs, ref)
    if held and (made := fingerprint(held)) and made.key != key:
        refs.point(for_key(ref, made.key), held, automatic=True)


def keep_for_others(refs: Refs, ref: Ref, key: str, is_for_others: Callable[[Head], bool]) -> None:
    """Give the key's snapshot a spare tag if other workers need it, before it is replaced."""
    heads = (_held(refs, one) for one in (ref, for_key(ref, key)))
    held = next((head for head in heads if has_key(head, key)), None)
    if not (held and is_for_others(held)):
        return
    tags = spares(ref, key)
    for tag in tags:
        other = _held(refs, tag)
        if not (other and has_key(other, key) and other.id != held.id and is_for_others(other)):
            break
    else:
        tag = min(tags, key=lambda tag: refs.resolve(tag).created)
    refs.point(tag, held, automatic=True)


def update_key_tag(refs: Refs, ref: Ref, key: str) -> None:
    """If the key has a tag of its own, move it from the stale snapshot to the ref's new one."""
    new = _held(refs, ref)
    if new and has_key(new, key) and _held(refs, for_key(ref, key)):
        refs.point(for_key(ref, key), new, automatic=True)


def promote(refs: Refs, ref: Ref, key: str, rootfs: str) -> None:
    """Move the ref to a container's new snapshot, unless it has moved to another rootfs."""
    held, new = _held(refs, ref), _held(refs, for_key(ref, key))
    if held and new and rootfs_of(held) == rootfs:
        if held.id == rootfs:
            # An image that a user has published stays the user's under its new tag.
            refs.point(for_rootfs(ref), held, automatic=refs.read(ref).automatic)
        refs.point(ref, new, automatic=True)


def _held(refs: Refs, ref: Ref) -> Head | None:
    """Return the head that a ref names, or None if it is missing, unreadable or untrusted."""
    with suppress(NotFoundError, CorruptError, UnsupportedError):
        if refs.trust.may_sign_unasked(ref, target := refs.read(ref)):
            description.of(head := refs.head(target))
            return head
    return None
