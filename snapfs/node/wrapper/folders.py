"""Reading and writing a volume as root, while a pod's other containers can change it.

Such a container could swap a folder for a link to one of the node's, or a file for a device. So
everything here goes through descriptors, follows no link, and opens only what it has seen to be a
regular file.
"""

import errno
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class FolderEntry(NamedTuple):
    """An entry of a folder. `parent` is open only until the walk goes on."""

    path: str  # Below the root of the walk.
    parent: int
    status: os.stat_result

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


def walk(root: str) -> Iterator[FolderEntry]:
    """Yield all that lies below a folder, parents first. A root that is no folder is yielded."""
    root = os.path.realpath(root)
    if os.path.isdir(root):
        with _descriptor(root, _FOLDER) as folder:
            yield from _below(folder, "")
    else:
        with _descriptor(os.path.dirname(root), _FOLDER) as folder:
            yield FolderEntry(os.path.basename(root), folder, os.lstat(root))


@contextmanager
def reading(item: FolderEntry) -> Iterator[BinaryIO]:
    with _pinned(item.parent, item.name, item.status) as path, open(path, "rb", 0) as file:
        yield file


def copy(source: str, target: str, wanted: Callable[[str], bool], journal: int | None) -> None:
    """Copy each wanted path that `target` lacks, and the folders that lead to them.

    Each is first listed in the file `journal`, so that `undo` works even if this process is killed.
    """
    first_names: dict[int, str] = {}
    for item in walk(source):
        mode = item.status.st_mode
        is_plain = stat.S_ISREG(mode) or stat.S_ISLNK(mode) or stat.S_ISFIFO(mode)
        if not (stat.S_ISDIR(mode) or (is_plain and wanted(item.path))):
            continue
        first = first_names.setdefault(item.status.st_ino, item.path)
        # Another container may have made the file already, or may just have removed the original.
        with suppress(FileExistsError, FileNotFoundError), _parent(target, item.path) as folder:
            if os.access(item.name, os.F_OK, dir_fd=folder, follow_symlinks=False):
                continue
            if journal is not None:
                line = json.dumps([target, item.path, stat.S_ISDIR(mode)])
                os.write(journal, f"{line}\n".encode())
            if first == item.path:
                _create(item, folder)
            else:
                with _parent(target, first) as at:
                    name = os.path.basename(first)
                    os.link(
                        name, item.name, src_dir_fd=at, dst_dir_fd=folder, follow_symlinks=False
                    )


def undo(journal: BinaryIO) -> None:
    """Remove what `copy` has listed."""
    journal.seek(0)
    for root, path, is_folder in map(json.loads, reversed(journal.readlines())):
        with suppress(OSError), _parent(root, path) as folder:
            (os.rmdir if is_folder else os.unlink)(os.path.basename(path), dir_fd=folder)


def _below(folder: int, prefix: str) -> Iterator[FolderEntry]:
    for name in sorted(os.listdir(folder)):
        with suppress(FileNotFoundError):
            item = FolderEntry(prefix + name, folder, os.lstat(name, dir_fd=folder))
            yield item
            if stat.S_ISDIR(item.status.st_mode):
                with _descriptor(name, _FOLDER, folder) as inner:
                    yield from _below(inner, f"{item.path}/")


def _create(item: FolderEntry, folder: int) -> None:
    status, name = item.status, item.name
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=item.parent), name, dir_fd=folder)
        os.chown(name, status.st_uid, status.st_gid, dir_fd=folder, follow_symlinks=False)
        return
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(name, 0o700, dir_fd=folder)
    elif stat.S_ISFIFO(status.st_mode):
        os.mkfifo(name, 0o600, dir_fd=folder)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with reading(item) as original, _descriptor(name, flags, folder) as new:
            _copy_data(original.fileno(), new, status.st_size)
    with _pinned(folder, name, status) as path:
        os.chown(path, status.st_uid, status.st_gid)
        os.chmod(path, stat.S_IMODE(status.st_mode))
        os.utime(path, ns=(status.st_mtime_ns, status.st_mtime_ns))


def _copy_data(source: int, target: int, size: int) -> None:
    """Copy a file, and leave its holes as holes."""
    os.ftruncate(target, size)
    end = 0
    while end < size:
        try:
            start = os.lseek(source, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # The rest is a hole.
                return
            raise
        end = min(os.lseek(source, start, os.SEEK_HOLE), size)
        os.lseek(target, start, os.SEEK_SET)
        while start < end and (sent := os.sendfile(target, source, start, end - start)):
            start += sent


@contextmanager
def _pinned(folder: int, name: str, like: os.stat_result) -> Iterator[str]:
    """Yield a path that leads to this very file, after checking that it has the expected type."""
    with _descriptor(name, os.O_PATH | os.O_NOFOLLOW, folder) as fd:
        if stat.S_IFMT(os.fstat(fd).st_mode) != stat.S_IFMT(like.st_mode):
            raise FileNotFoundError(errno.ENOENT, "it was replaced", name)
        yield f"/proc/self/fd/{fd}"


@contextmanager
def _parent(root: str, path: str) -> Iterator[int]:
    with ExitStack() as stack:
        folder = stack.enter_context(_descriptor(os.path.realpath(root), _FOLDER))
        for name in path.split("/")[:-1]:
            folder = stack.enter_context(_descriptor(name, _FOLDER, folder))
        yield folder


@contextmanager
def _descriptor(name: str, flags: int, folder: int | None = None) -> Iterator[int]:
    fd = os.open(name, flags, 0o600, dir_fd=folder)
    try:
        yield fd
    finally:
        os.close(fd)
