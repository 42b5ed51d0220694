"""A directory on disk, or one file, as a tree.

It is walked twice. The first walk counts bytes for the progress bar and the names of each
hard-linked file, since `st_nlink` also counts names outside the tree.
"""

import errno
import heapq
import logging
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from snapfs.errors import SnapfsError
from snapfs.format.entry import Entry
from snapfs.publish import links
from snapfs.publish.content import Content
from snapfs.publish.files import DiskFile, changed, reading, unreadable, version
from snapfs.publish.writer import Writer
from snapfs.text import printable

log = logging.getLogger(__name__)

Load = Callable[[Writer], Content]


class DiskLoad:
    """The `Load` of a file on disk."""

    def __init__(self, file: DiskFile) -> None:
        self.file = file

    def __call__(self, writer: Writer) -> Content:
        return writer.write_file(self.file)


class Scan:
    def __init__(
        self,
        path: str | bytes | os.PathLike[str],
        leave_out: Iterable[str] = (),
        *,
        dereference: bool = False,
        resolve: bool = True,
    ) -> None:
        """`leave_out` names snapfs's own folders, which change as it publishes, and its keys.

        With `dereference`, each symbolic link is replaced by a copy of what it points to. Without
        `resolve`, every file is reached through `path` as it is given, which must be absolute.
        """
        self._given = given = os.fsencode(path)
        self._dereference = dereference
        self._single: bytes | None = None
        with reading(given, changing=False):
            self._root = os.path.realpath(given) if resolve else given
            mode = os.stat(given).st_mode
        if stat.S_ISREG(mode):
            self._single = os.path.basename(given)
        elif not stat.S_ISDIR(mode):
            raise SnapfsError(
                f"{printable(given)} is a pipe, a socket or a device, whose data is never read. "
                "Save it to a file, and publish that."
            )
        own = (os.fsencode(os.path.realpath(folder)) for folder in leave_out)
        # If the tree itself lies in such a folder, the user asked for it. So that folder is not
        # left out, and links may lead into it.
        self._own = {folder for folder in own if not links.is_inside(self._root + b"/", folder)}
        self._left_out: set[bytes] = set()
        self._links: list[bytes] = []
        self.bytes = 0
        self._names: Counter[tuple[int, int]] = Counter()
        for name, _, found, is_copy in self._walk():
            inode = found.st_dev, found.st_ino
            if found.st_nlink > 1 and not (is_copy or stat.S_ISDIR(found.st_mode)):
                self._names[inode] += 1
            if stat.S_ISREG(found.st_mode):
                if is_copy or self._names[inode] < 2:
                    self.bytes += found.st_size
            elif stat.S_ISLNK(found.st_mode):
                self._links.append(name)
        for folder in self._own:
            if folder in self._left_out or links.is_inside(folder, self._root):
                why = (
                    "is a key of snapfs's" if os.path.isfile(folder) else "snapfs itself writes to"
                )
                log.warning("leaving out %s, which %s", printable(folder), why)

    def warn_of_outward_links(self) -> None:
        """Don't call this for a root filesystem, whose links all resolve inside the container."""
        targets = {}
        for path in self._links:
            with reading(full := os.path.join(self._root, path)):
                targets[path] = os.readlink(full)
        links.warn_of_outward(self._given, targets)

    def __iter__(self) -> Iterator[tuple[Entry, Load | None]]:
        if self._single:
            yield Entry(b"", stat.S_IFDIR | 0o755), None
        first: dict[tuple[int, int], tuple[Entry, tuple[int, ...]]] = {}
        for path, full, found, is_copy in self._walk():
            inode = found.st_dev, found.st_ino
            nlink = 1 if is_copy or stat.S_ISDIR(found.st_mode) else self._names[inode] or 1
            if inode in first and not is_copy:
                entry, earlier = first[inode]
                if version(found) != earlier:  # Or a new file has reused the inode number.
                    raise changed(full)
                entry = entry._replace(path=path, link=entry.path)
            else:
                entry = _describe(path, full, found, nlink)
                if nlink > 1:
                    first[inode] = entry, version(found)
            yield entry, DiskLoad(DiskFile.of(full, found)) if stat.S_ISREG(found.st_mode) else None

    def _walk(self) -> Iterator[tuple[bytes, bytes, os.stat_result, bool]]:
        """Yield each path in the tree, its real path, its status, and whether a link led to it."""
        with reading(self._root):
            found = os.lstat(self._root)
        yield self._single or b"", self._root, found, False
        follower = links.Follower(self._own) if self._dereference else None
        # For each directory left to list: its path in the tree, its real path, the links followed.
        directories: list[tuple[bytes, bytes, tuple[bytes, ...]]]
        directories = [] if self._single else [(b"", self._root, ())]
        while directories:
            parent, folder, trail = heapq.heappop(directories)
            folder = os.path.join(folder, b"")
            with reading(folder):
                names = sorted(os.listdir(folder))
            for name in names:
                path, full = parent + b"/" + name if parent else name, folder + name
                followed = trail
                try:
                    found = os.lstat(full)
                    if follower and stat.S_ISLNK(found.st_mode):
                        followed = (*trail, full)
                        full, found = follower.follow(full, trail)
                except OSError as error:
                    raise unreadable(full, error) from error
                if full in self._own:
                    self._left_out.add(full)
                    continue
                if stat.S_ISDIR(found.st_mode):
                    heapq.heappush(directories, (path, full, followed))
                yield path, full, found, bool(followed)


def _describe(path: bytes, full: bytes, found: os.stat_result, nlink: int) -> Entry:
    mode = found.st_mode
    is_device = stat.S_ISCHR(mode) or stat.S_ISBLK(mode)
    with reading(full):
        return Entry(
            path,
            mode,
            found.st_uid,
            found.st_gid,
            found.st_mtime_ns,
            found.st_size if stat.S_ISREG(mode) else 0,
            os.readlink(full) if stat.S_ISLNK(mode) else b"",
            (os.major(found.st_rdev), os.minor(found.st_rdev)) if is_device else (0, 0),
            _xattrs(full),
            nlink,
        )


def _xattrs(full: bytes) -> tuple[tuple[bytes, bytes], ...]:
    try:
        names = sorted(map(os.fsencode, os.listxattr(full, follow_symlinks=False)))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return ()
    return tuple((name, os.getxattr(full, name, follow_symlinks=False)) for name in names)
