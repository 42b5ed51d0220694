"""The refs under which `run` and `serve` keep snapshots.

Finding a snapshot reads at most two refs and lists nothing. The ref itself names the newest
snapshot. If that replaces something that is still needed, the old snapshot gets a tag of its own
under the same name. This applies to a snapshot for another kind of worker, and to the rootfs that
cold starts begin from.

This module points refs only at heads that it has just read from another ref, so `gc` can't have
deleted their packs.
"""

from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError, UnsupportedError
from snapfs.format import description
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.repository.refs import Refs
from snapfs.restore.description import Fingerprint

LISTING = b"fingerprint"  # The folder in a snapshot that lists the code files it has loaded.
LISTING_FILE = b"code.json"

_TAG_SIZE = 115  # Leaves room for a suffix within a tag's 128 characters.


def for_key(ref: Ref, key: str) -> Ref:
    return _beside(ref, key[:12])


def fingerprint(head: Head | None) -> Fingerprint | None:
    return description.of(head).fingerprint if head else None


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
        refs.point(for_key(ref, made.key), held)


def update_key_tag(refs: Refs, ref: Ref, key: str) -> None:
    """If the key has a tag of its own, move it from the stale snapshot to the ref's new one."""
    new = _held(refs, ref)
    made = fingerprint(new)
    if new and made and made.key == key and _held(refs, for_key(ref, key)):
        refs.point(for_key(ref, key), new)


def promote(refs: Refs, ref: Ref, key: str, rootfs: str) -> None:
    """Move the ref to a container's new snapshot, unless it has moved to another rootfs."""
    held, new = _held(refs, ref), _held(refs, for_key(ref, key))
    if held and new and rootfs_of(held) == rootfs:
        if held.id == rootfs:
            refs.point(_beside(ref, "rootfs"), held)
        refs.point(ref, new)


def _beside(ref: Ref, suffix: str) -> Ref:
    return Ref(ref.name, f"{ref.tag[:_TAG_SIZE]}-{suffix}")


def _held(refs: Refs, ref: Ref) -> Head | None:
    """Return the head that a ref names, or None if it is missing or can't be read."""
    with suppress(NotFoundError, CorruptError, UnsupportedError):
        head = refs.head(refs.resolve(ref))
        description.of(head)
        return head
    return None
