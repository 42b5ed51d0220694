"""Writing a snapshot's tree to disk.

No name in a snapshot can lead outside the folder, because the folder starts empty, everything in
it is created exclusively, and an entry's parent must be a directory that this run has made.
Directories stay private until the end, so nobody else can swap one for a link meanwhile.
"""

import errno
import logging
import os
import stat
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from snapfs.errors import SnapfsError
from snapfs.extract.writes import Writes
from snapfs.format import record
from snapfs.format.entry import Entry
from snapfs.reader.snapshot import Snapshot
from snapfs.reader.whole import read_all
from snapfs.results import Progress
from snapfs.text import printable

log = logging.getLogger(__name__)

_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


def extract(
    snapshot: Snapshot, target: str, progress: Progress | None = None, below: bytes = b""
) -> None:
    """Fill a new or empty folder. A failure leaves it, and the folders above it, as they were.

    With `below`, it gets only that directory, whose hard links must all stay inside it.
    """
    missing, path = [], os.path.realpath(target)
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    try:
        _prepare(target)
        with closing(Writes(snapshot.reader.fetcher.workers)) as writes:
            _fill(snapshot, target, writes, progress, below)
    except BaseException:
        for path in missing:
            with suppress(OSError):
                os.rmdir(path)
        raise


def _fill(
    snapshot: Snapshot, target: str, writes: Writes, progress: Progress | None, below: bytes
) -> None:
    folder, skip = _Destination(target, writes), len(below) + 1
    try:
        with closing(read_all(snapshot, progress, below)) as parts:
            for entry, offset, data in parts:
                if below:
                    entry = entry._replace(path=entry.path[skip:], link=entry.link[skip:])
                if data is None:
                    folder.finish(entry)
                else:
                    folder.write(entry, offset, data)
        folder.finish_directories()
    except BaseException as error:
        current = folder.current
        while True:
            # A second signal must not leave a file that has its full length but not its bytes.
            with suppress(KeyboardInterrupt, SystemExit):
                folder.undo()
                break
        if isinstance(error, OSError):
            way = "Free some space" if error.errno == errno.ENOSPC else "Choose another folder"
            raise SnapfsError(
                f"can't write {printable(current[-300:])} in {target}: {error.strerror}. {way}."
            ) from error
        raise
    finally:
        folder.close()


def _prepare(target: str) -> None:
    try:
        if not os.path.lexists(target):
            os.makedirs(target, 0o700)
            return
        if not os.listdir(target):
            return
    except OSError as error:
        raise SnapfsError(
            f"can't extract into {target}: {error.strerror}. Choose another folder."
        ) from error
    raise SnapfsError(f"{target} is not empty. Extract into a new or empty folder.")


class _Destination:
    def __init__(self, target: str, writes: Writes) -> None:
        self._writes = writes
        self._target = os.fsencode(os.path.realpath(target))
        self._mode = stat.S_IMODE(os.stat(target).st_mode)
        # Directories get their own ACLs last, so a new file can inherit one only from the target.
        self._inherits = bool(_acls(self._target))
        self._directories: dict[bytes, Entry] = {}
        self._file: int | None = None
        self._left_out: Counter[str] = Counter()
        self._skipped: set[bytes] = set()
        self.current = b""

    def write(self, entry: Entry, offset: int, data: bytes | memoryview) -> None:
        self._writes.write(self._open(entry), entry.size, offset, data)

    def finish(self, entry: Entry) -> None:
        path = self._path(entry.path)
        if stat.S_ISDIR(entry.mode):
            if entry.path:
                os.mkdir(path, 0o700)
            else:
                self._try("modes", lambda: os.chmod(path, 0o700))
            self._directories[entry.path] = entry
        elif entry.link in self._skipped:
            self._left_out["devices"] += 1
        elif entry.link:
            os.link(self._path(entry.link), path, follow_symlinks=False)
        elif stat.S_ISREG(entry.mode):
            self._writes.finish()
            os.ftruncate(self._open(entry), entry.size)
            self.close()
            self._apply(entry)
        elif stat.S_ISLNK(entry.mode):
            os.symlink(entry.target, path)
            self._apply(entry)
        elif self._try("devices", lambda: _make_node(path, entry)):
            self._apply(entry)
        else:
            self._skipped.add(entry.path)

    def finish_directories(self) -> None:
        for entry in reversed(self._directories.values()):
            self._apply(entry)
        if os.geteuid():  # Users other than root expect to own what they extract.
            del self._left_out["owners"]
        for what, count in self._left_out.items():
            log.warning("%s left out: %d. Keeping them takes root, and a filesystem that has them.",
                        what, count)  # fmt: skip

    def close(self) -> None:
        if self._file is not None:
            self._writes.abandon()
            fd, self._file = self._file, None
            os.close(fd)

    def undo(self) -> None:
        with suppress(OSError):
            self.close()
        with suppress(OSError):
            # Not `shutil.rmtree`, which recurses: a tree may be deeper than Python's stack.
            for directory in reversed(self._directories):
                for found in list(os.scandir(self._path(directory))):
                    (os.rmdir if found.is_dir(follow_symlinks=False) else os.unlink)(found.path)
            os.chmod(self._target, self._mode)

    def _path(self, path: bytes) -> bytes:
        self.current = path
        if path and path.rpartition(b"/")[0] not in self._directories:
            raise record.damaged("the snapshot", f"{printable(path)} is not inside a directory")
        return self._target + b"/" + path

    def _open(self, entry: Entry) -> int:
        if self._file is None:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            self._file = os.open(self._path(entry.path), flags, 0o600)
        return self._file

    def _apply(self, entry: Entry) -> None:
        path = self._path(entry.path)
        # The owner comes first: changing it clears set-id bits and file capabilities.
        owned = self._try("owners", lambda: os.lchown(path, entry.uid, entry.gid))
        for acl in _acls(path) if self._inherits else ():
            self._try("extended attributes", partial(os.removexattr, path, acl))
        for name, value in entry.xattrs:
            self._try(
                "extended attributes",
                partial(os.setxattr, path, name, value, follow_symlinks=False),
            )
        if not stat.S_ISLNK(entry.mode):
            mode = stat.S_IMODE(entry.mode) & (0o7777 if owned else 0o1777)
            self._try("modes", lambda: os.chmod(path, mode))
        times = entry.mtime_ns, entry.mtime_ns
        self._try("times", lambda: os.utime(path, ns=times, follow_symlinks=False))

    def _try(self, what: str, action: Callable[[], None]) -> bool:
        """Do what only root or some filesystems allow, or count it as left out."""
        try:
            action()
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EINVAL):
                raise
            self._left_out[what] += 1
            return False
        except OverflowError:
            self._left_out[what] += 1
            return False
        return True


def _acls(path: bytes) -> list[str]:
    try:
        return [name for name in os.listxattr(path, follow_symlinks=False) if name in _ACLS]
    except OSError:  # The filesystem has no attributes.
        return []


def _make_node(path: bytes, entry: Entry) -> None:
    os.mknod(path, stat.S_IFMT(entry.mode) | 0o600, os.makedev(*entry.device))
