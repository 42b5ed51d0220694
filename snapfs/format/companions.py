"""Companion tags: the tags that `run` and `serve` keep beside a ref, and how to recognize one.

A companion's tag is the ref's tag and a suffix. A user may choose such a tag too, so a tag counts
as a companion only if its suffix follows from the key in the head that it names.
"""

from snapfs.format.ref import Ref

# How many other systems keep a snapshot of one key. An upgrade of a whole fleet leaves one behind.
MAX_SPARES = 7

_TAG_SIZE = 115  # Leaves room for a suffix within a tag's 128 characters.


def for_key(ref: Ref, key: str) -> Ref:
    return _beside(ref, key[:12])


def spares(ref: Ref, key: str) -> list[Ref]:
    """Return the tags for the key's snapshots from other systems. They are used in this order."""
    return [_beside(ref, f"{key[:10]}-{number}") for number in range(1, MAX_SPARES + 1)]


def for_rootfs(ref: Ref) -> Ref:
    return _beside(ref, "rootfs")


def stem(ref: Ref) -> Ref:
    """Return the part of a ref with which its companions start. That is all but a very long tag."""
    return Ref(ref.name, ref.tag[:_TAG_SIZE])


def stem_of_companion(tag: Ref, key: str) -> Ref | None:
    """Return the stem of the ref whose companion `tag` is, if it names a snapshot with this key."""
    for parts in (1, 2):  # A spare's suffix has two parts.
        found = Ref(tag.name, tag.tag.rsplit("-", parts)[0])
        if tag in (for_key(found, key), *spares(found, key)):
            return stem(found)
    return None


def _beside(ref: Ref, suffix: str) -> Ref:
    return Ref(ref.name, f"{stem(ref).tag}-{suffix}")
