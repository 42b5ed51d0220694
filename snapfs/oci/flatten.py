"""Layers to one tree, as the OCI image specification says, with no I/O.

The tree is held as inodes, as a filesystem would hold it, so a hard link keeps its bytes when a
later layer replaces its target. Symbolic links are followed as they would be after `chroot`, and
no file on the host is ever opened, so an entry can't reach outside the tree.
"""

import heapq
import stat
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from snapfs.errors import SnapfsError
from snapfs.format.entry import Entry
from snapfs.text import printable

# The largest public images have a few hundred thousand entries. Flattening this many takes about
# 2 GB of memory.
MAX_ENTRIES = 4_000_000
# Linux's own limits: past them a name could be stored, but never opened.
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 4095
MAX_SYMLINKS = 40

WHITEOUT = b".wh."
OPAQUE = b".wh..wh..opq"

# For a directory that no layer lists.
_IMPLIED = Entry(b"", stat.S_IFDIR | 0o755)

Data = TypeVar("Data")


class LayerError(SnapfsError):
    """A layer is damaged, or asks for what no filesystem can do."""


class Member(NamedTuple, Generic[Data]):
    """One entry of a layer. `entry.link`, if set, makes it a hard link to that path."""

    entry: Entry
    data: Data  # Whatever the caller needs to find its bytes again.


class _Inode(Generic[Data]):
    __slots__ = ("children", "data", "entry")

    def __init__(self, entry: Entry, data: Data | None = None) -> None:
        self.entry = entry
        self.data = data
        self.children: dict[bytes, _Inode[Data]] | None = {} if stat.S_ISDIR(entry.mode) else None


def clean(name: bytes) -> bytes:
    """Turn an archive's `./a/b/` or `/a/b` into `a/b`, and refuse a name that climbs out."""
    parts: list[bytes] = []
    for part in name.split(b"/"):
        if part == b"..":
            if not parts:
                raise LayerError(f"{printable(name)} leads outside the root filesystem")
            parts.pop()
        elif part not in (b"", b"."):
            parts.append(part)
    if b"\0" in name:
        raise LayerError(f"the name {printable(name[:100])} holds a zero byte")
    return b"/".join(parts)


def check_count(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise LayerError(f"the image has more than {MAX_ENTRIES:,} entries, which is the limit")


class Flattener(Generic[Data]):
    def __init__(self) -> None:
        self._root: _Inode[Data] = _Inode(_IMPLIED)
        self._made = 0

    def apply(self, layer: Sequence[Member[Data]], whiteouts: bool = True) -> None:
        """Lay one more layer on top. Without `whiteouts`, `.wh.` is a name like any other."""
        if whiteouts:
            # A whiteout hides lower layers only, wherever it stands in the archive: so all of
            # them come first.
            named = {member.entry.path for member in layer}
            for member in layer:
                if member.entry.name.startswith(WHITEOUT):
                    self._hide(member.entry.path, named)
        for member in layer:
            if not (whiteouts and b"/" + WHITEOUT in b"/" + member.entry.path):
                self.put(member)

    def put(self, member: Member[Data]) -> None:
        """Add an entry, in place of what has its name. Two directories merge."""
        entry = member.entry
        if not entry.path:
            if not stat.S_ISDIR(entry.mode):
                raise LayerError("its root is not a directory")
            self._root.entry = entry
            return
        inode = self._linked(entry) if entry.link else _Inode(entry, member.data)
        parent, _, name = entry.path.rpartition(b"/")
        children = self._folder(parent, create=True)
        assert children is not None
        old = children.get(name)
        if old and old.children is not None and inode.children is not None:
            old.entry = entry
        else:
            self._add(children, name, inode)

    def remove(self, path: bytes) -> None:
        parent, _, name = path.rpartition(b"/")
        (self._folder(parent, create=False) or {}).pop(name, None)

    def __iter__(self) -> Iterator[tuple[Entry, Data | None]]:
        """Yield every name in the snapshot's order, with its hard links counted."""
        names = Counter(id(inode) for _, inode in self._walk())
        first: dict[int, bytes] = {}
        for path, inode in self._walk():
            nlink = names[id(inode)]
            link = first.setdefault(id(inode), path) if nlink > 1 else path
            entry = inode.entry._replace(path=path, nlink=nlink, link=b"" if link == path else link)
            yield entry, inode.data

    def _walk(self) -> Iterator[tuple[bytes, _Inode[Data]]]:
        yield b"", self._root
        waiting = [(b"", self._root.children or {})]
        while waiting:
            folder, children = heapq.heappop(waiting)
            for name, inode in sorted(children.items()):
                path = folder + b"/" + name if folder else name
                if len(path) > MAX_PATH_BYTES:
                    raise LayerError(
                        f"the path {printable(path[:100])}... is over {MAX_PATH_BYTES} bytes long"
                    )
                yield path, inode
                if inode.children:
                    heapq.heappush(waiting, (path, inode.children))

    def _hide(self, path: bytes, named: Container[bytes]) -> None:
        parent, _, name = path.rpartition(b"/")
        # Where this layer puts a directory over a symlink, its whiteouts aren't for the target.
        children = self._folder(parent, create=False, replaced=named)
        if children is None:
            return
        if name == OPAQUE:
            children.clear()
        else:
            children.pop(name.removeprefix(WHITEOUT), None)

    def _linked(self, entry: Entry) -> _Inode[Data]:
        parent, _, name = entry.link.rpartition(b"/")
        inode = (self._folder(parent, create=False) or {}).get(name)
        if inode is None or inode.children is not None:
            raise LayerError(
                f"{printable(entry.path)} is a hard link to {printable(entry.link)}, "
                "which is not a file of the image"
            )
        return inode

    def _folder(
        self, path: bytes, create: bool, replaced: Container[bytes] = ()
    ) -> dict[bytes, _Inode[Data]] | None:
        """Return the names in a directory, following symlinks but never above the root."""
        trail = [(b"", self._root.children)]
        ahead = path.split(b"/")[::-1]
        symlinks = 0
        while ahead:
            name = ahead.pop()
            if name in (b"", b"."):
                continue
            if name == b"..":
                del trail[max(1, len(trail) - 1) :]
                continue
            folder, children = trail[-1]
            assert children is not None
            here = folder + b"/" + name if folder else name
            inode = children.get(name)
            if inode and stat.S_ISLNK(inode.entry.mode) and here not in replaced:
                symlinks += 1
                if symlinks > MAX_SYMLINKS:
                    raise LayerError(f"{printable(path)} leads into a loop of symbolic links")
                if inode.entry.target.startswith(b"/"):
                    del trail[1:]
                ahead += inode.entry.target.split(b"/")[::-1]
                continue
            if inode is None or inode.children is None:
                if not create:
                    return None
                inode = _Inode(_IMPLIED)
                self._add(children, name, inode)
            trail.append((here, inode.children))
        return trail[-1][1]

    def _add(self, children: dict[bytes, _Inode[Data]], name: bytes, inode: _Inode[Data]) -> None:
        if len(name) > MAX_NAME_BYTES:
            raise LayerError(
                f"the name {printable(name[:100])}... is over {MAX_NAME_BYTES} bytes long"
            )
        self._made += 1
        check_count(self._made)
        children[name] = inode
