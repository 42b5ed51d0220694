"""An entry: one name in a snapshot's tree, with its attributes."""

import stat
from typing import NamedTuple

from snapfs.format import limits

_KINDS = {
    stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK,
    stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK,
}  # fmt: skip
_NO_NAMES = {b"", b".", b".."}


class Entry(NamedTuple):
    path: bytes  # From the root, with no leading slash. The root itself is b"".
    mode: int  # As `st_mode`: the type and the permission bits.
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    size: int = 0  # Of a regular file. Otherwise 0.
    target: bytes = b""  # Of a symbolic link.
    device: tuple[int, int] = (0, 0)  # Major and minor number of a device.
    xattrs: tuple[tuple[bytes, bytes], ...] = ()  # Sorted by name.
    nlink: int = 1  # How many names in this snapshot share the inode. 1 for a directory.
    link: bytes = b""  # If this is a later name of a hard-linked file, the path of its first name.

    @property
    def name(self) -> bytes:
        return self.path.rpartition(b"/")[2]


def order(path: bytes) -> bytes:
    """Return the key that entries are sorted by: it keeps each directory's names together."""
    parent, _, name = path.rpartition(b"/")
    return parent + b"\0" + name


def problem(entry: Entry) -> str | None:
    """Say why an entry can't be in a snapshot. Writers and readers apply the same rules."""
    if stat.S_IFMT(entry.mode) not in _KINDS:
        return "has an unknown file type"
    if max(len(entry.path), len(entry.target), len(entry.link)) > limits.PATH:
        return f"has a path or a link of over {limits.PATH} bytes"
    for path in (entry.path, entry.link):
        names = path.split(b"/") if path else ()
        if 0 in path or not _NO_NAMES.isdisjoint(names):
            return "has a name that is empty, '.' or '..', or holds a zero byte"
        if len(path) > limits.NAME and max(map(len, names)) > limits.NAME:
            return f"has a name of over {limits.NAME} bytes"
    if 0 in entry.target or stat.S_ISLNK(entry.mode) != bool(entry.target):
        return "has a link target that doesn't fit its type"
    if (entry.link or not entry.path) and stat.S_ISDIR(entry.mode) == bool(entry.link):
        return "is a hard link to a directory, or a root that is no directory"
    if (entry.uid | entry.gid | entry.device[0] | entry.device[1]) >> 32:
        return "has an owner or a device number that doesn't fit 32 bits"
    if abs(entry.mtime_ns) >= 10**9 << 63 or entry.size > limits.FILE:
        return "has a time or a size that doesn't fit 64 bits"
    if not entry.xattrs:
        return None
    if any(not name or b"\0" in name for name, _ in entry.xattrs):
        return "has an extended attribute with a bad name"
    if sum(len(name) + len(value) + 8 for name, value in entry.xattrs) > limits.XATTRS:
        return f"has over {limits.XATTRS} bytes of extended attributes"
    return None
