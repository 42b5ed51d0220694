"""A container's current root filesystem: the snapshot it started from, plus its overlay's changes.

Only the overlay's upper folder is read. Every other file's chunks are reused without being read.
"""

import stat
from collections.abc import Callable
from functools import partial

from snapfs.oci.flatten import Flattener, Member
from snapfs.oci.layer import HOST_XATTRS
from snapfs.publish.content import Content
from snapfs.publish.tree import Scan, Tree
from snapfs.publish.writer import Writer
from snapfs.reader import Node, Snapshot

_OPAQUE = (b"trusted.overlay.opaque", b"y")


def overlaid(lower: Snapshot, below: bytes, upper: str) -> Tree:
    """Return the directory `below` of `lower`, as an overlay with this upper folder shows it.

    The overlay must have been mounted without redirects and metadata-only copies.
    """

    def reuse(node: Node, writer: Writer) -> Content:
        return writer.reuse(lower.file(node))

    flat: Flattener[Callable[[Writer], Content] | None] = Flattener()
    first_names: dict[int, bytes] = {}
    for node in lower.walk(below):
        entry = node.entry
        path = entry.path[len(below) + 1 :]
        first = first_names.setdefault(lower.inode(node), path) if entry.nlink > 1 else path
        load = partial(reuse, node) if stat.S_ISREG(entry.mode) else None
        flat.put(Member(entry._replace(path=path, link=b"" if first == path else first), load))
    for entry, changed in Scan(upper):
        deleted = stat.S_ISCHR(entry.mode) and entry.device == (0, 0)
        if deleted or _OPAQUE in entry.xattrs:
            flat.remove(entry.path)
        if not deleted:
            xattrs = tuple(item for item in entry.xattrs if not item[0].startswith(HOST_XATTRS))
            flat.put(Member(entry._replace(xattrs=xattrs), changed))
    yield from flat
