"""Which refs hold a ref's snapshots, so that finding one reads two refs at most and lists nothing.

The ref itself names the newest snapshot. What a new one displaces, and someone still needs, moves
to a tag beside it: another kind of worker's snapshot, or the rootfs that cold starts begin from.

Each head that is pointed at here was just read from a ref, which keeps its packs from collection.
"""

from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError, UnsupportedError
from snapfs.format import description
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.repository.refs import Refs
from snapfs.restore.description import Fingerprint

LISTING = b"fingerprint"  # A snapshot's folder for the list of its code.
LISTING_FILE = b"code.json"

_TAG_SIZE = 115  # Leaves room for a suffix within a tag's 128 characters.


def for_key(ref: Ref, key: str) -> Ref:
    return _beside(ref, key[:12])


def fingerprint(head: Head | None) -> Fingerprint | None:
    return description.of(head).fingerprint if head else None


def rootfs_of(head: Head | None) -> str | None:
    """Return the snapshot that a cold start begins from, where a ref names this one."""
    if head is None or head.kind not in ("image", "container"):
        return None
    made = fingerprint(head)
    return made.rootfs if made else head.id


def make_room(refs: Refs, ref: Ref, key: str) -> None:
    """Keep another recipe's snapshot, which a process's new one is about to displace."""
    held = _held(refs, ref)
    if held and (made := fingerprint(held)) and made.key != key:
        refs.point(for_key(ref, made.key), held)


def update_key_tag(refs: Refs, ref: Ref, key: str) -> None:
    """Move a recipe's own tag, if it has one, from its stale snapshot to the ref's new one."""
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
