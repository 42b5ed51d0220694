"""A store in a directory, one file for each object.

An object is written under `unfinished/`, synced, and renamed into place, so that a crash or a
power cut leaves all of it or none. Snapshots hold secrets, so whatever is created here is
private to its owner unless SNAPFS_STORE_UMASK says otherwise.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from snapfs.errors import CorruptError, NotFoundError, ReadOnlyError, StoreError, UsageError
from snapfs.format import keys
from snapfs.store.base import Listed, Store, Stream, ends_early, too_large
from snapfs.telemetry import trace

UNFINISHED = "unfinished/"

# `rm` and `gc` must write before they may delete, so a pack is refused if it would leave less than
# this free, or less than a sixteenth of a small disk. That is enough for the `doomed` records of
# 400,000 objects.
RESERVE = 16 << 20

_NO_ROOM_FOR_PACKS = (
    "Free some space (`snapfs rm`, then `snapfs gc`, which deletes only after its --grace), or "
    "use another --store."
)
_NO_ROOM_AT_ALL = (
    "Even `snapfs rm` and `snapfs gc` need a little room: first free a few MiB of other files on "
    "that disk, such as the cache, or raise the quota."
)


class DirectoryStore(Store):
    local = True

    def __init__(self, path: str) -> None:
        self.url = path
        self._umask = _umask()

    def get(self, key: str, *, limit: int, deadline: float | None = None) -> bytes:
        with self._open(key, 0) as file:
            if file.size > limit:
                raise too_large(self, key, limit)
            return file.read(file.size)

    @contextmanager
    def stream(
        self, key: str, offset: int, length: int, deadline: float | None = None
    ) -> Iterator[Stream]:
        with self._open(key, offset) as file:
            file.size = min(file.size, offset + length)
            yield file

    def tail(self, key: str, length: int) -> tuple[bytes, int]:
        with self._open(key, 0) as file:
            file.position = max(0, file.size - length)
            return file.read(file.size - file.position), file.size

    def close(self) -> None:
        """Nothing stays open between calls."""

    def put(self, key: str, parts: Sequence[bytes | memoryview], *, mutable: bool = False) -> None:
        path = self._path(key)
        temporary = self._path(UNFINISHED + os.urandom(16).hex())
        with _request("PUT", key), self._translated("write", key):
            self._make_folder(os.path.dirname(temporary))
            self._make_folder(os.path.dirname(path))
            try:
                with open(
                    temporary, "xb", opener=lambda name, how: os.open(name, how, 0o600)
                ) as file:
                    _set_mode(file.fileno(), 0o666 & ~self._umask)
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                    trace.count("uploaded_bytes", file.tell())
                    # The check follows the write, so that it also accounts for other packs that are
                    # being written at the same time.
                    if key.startswith(keys.PACKS) and _is_below_reserve(file.fileno()):
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.replace(temporary, path)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary)
                raise
            _sync(os.path.dirname(path))

    def delete(self, key: str) -> None:
        path = self._path(key)
        with _request("DELETE", key), self._translated("delete", key), suppress(FileNotFoundError):
            os.unlink(path)
            # A removed ref must not come back after a power cut, once its packs have gone.
            _sync(os.path.dirname(path))

    def list(self, prefix: str) -> Iterator[Listed]:
        folders = [prefix]
        with _request("LIST", prefix), self._translated("list", prefix):
            while folders:
                folder = folders.pop()
                try:
                    with os.scandir(self._path(folder)) as scan:
                        entries = tuple(scan)
                except FileNotFoundError:
                    continue
                for entry in entries:
                    try:
                        status = entry.stat()
                    except FileNotFoundError:
                        continue
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(f"{folder}{entry.name}/")
                    else:
                        yield Listed(folder + entry.name, status.st_size, status.st_mtime)

    def clear_unfinished(self, before: float, *, dry_run: bool = False) -> int:
        stale = [
            found.key
            for found in self.list(UNFINISHED)
            if found.modified <= before and re.fullmatch(f"{UNFINISHED}[0-9a-f]{{32}}", found.key)
        ]
        for key in () if dry_run else stale:
            self.delete(key)
        return len(stale)

    def _path(self, key: str) -> str:
        if key.startswith("/") or "\0" in key or ".." in key.split("/"):
            raise CorruptError(f"{key!r} is not a key inside the store {self.url}.")
        return os.path.join(self.url, key)

    @contextmanager
    def _open(self, key: str, position: int) -> Iterator["_File"]:
        with _request("GET", key):
            with self._translated("read", key):
                try:
                    # Without O_NONBLOCK, a FIFO under this name would block for ever.
                    descriptor = os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK)
                except FileNotFoundError:
                    raise NotFoundError(f"the store {self.url} has no {key}.") from None
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise NotFoundError(f"{key} in the store {self.url} is not a regular file.")
                yield _File(self, key, descriptor, position, status.st_size)
            finally:
                os.close(descriptor)

    def _make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        parent = os.path.dirname(path)
        if path == self.url:
            os.makedirs(parent, exist_ok=True)
        else:
            self._make_folder(parent)
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
            _set_mode(path, 0o777 & ~self._umask | os.stat(path).st_mode & stat.S_ISGID)
        _sync(parent)

    @contextmanager
    def _translated(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"can't {action} {key} in the store {self.url}: {error.strerror}."
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                advice = _NO_ROOM_FOR_PACKS if key.startswith(keys.PACKS) else _NO_ROOM_AT_ALL
            elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                advice = "Run as the store's owner, or use another --store."
                if action != "read":
                    raise ReadOnlyError(f"{cause} {advice}") from error
            elif error.errno == errno.ENOTDIR:
                advice = "A store is a directory: check --store."
            else:
                advice = "Check the path and its disk."
            raise StoreError(f"{cause} {advice}") from error


class _File:
    def __init__(
        self, store: DirectoryStore, key: str, descriptor: int, position: int, size: int
    ) -> None:
        self._store, self._key, self._descriptor = store, key, descriptor
        self.position, self.size = position, size

    def read(self, size: int) -> bytes:
        end = self.position + size
        blocks = []
        while self.position < end <= self.size:
            with self._store._translated("read", self._key):
                block = os.pread(self._descriptor, end - self.position, self.position)
            if not block:
                break
            blocks.append(block)
            self.position += len(block)
        if self.position < end:
            raise ends_early(self._store, self._key, end)
        trace.count("fetched_bytes", size)
        return b"".join(blocks)


@contextmanager
def _request(method: str, key: str) -> Iterator[None]:
    trace.count("requests")
    with trace.span("request", method, key=key):
        yield


def _is_below_reserve(descriptor: int) -> bool:
    disk = os.fstatvfs(descriptor)
    return disk.f_bavail * disk.f_frsize < min(RESERVE, disk.f_blocks * disk.f_frsize // 16)


def _umask() -> int:
    text = os.environ.get("SNAPFS_STORE_UMASK") or "077"
    if len(text) > 4 or text.strip("01234567") or int(text, 8) > 0o077:
        raise UsageError(f"SNAPFS_STORE_UMASK is {text!r}. Give an octal mask such as 027.")
    return int(text, 8)


def _set_mode(file: int | str, mode: int) -> None:
    # Some network filesystems can't change modes. The file then keeps the private mode that it was
    # created with, which is safe.
    with suppress(OSError):
        os.chmod(file, mode)


def _sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # The filesystem has no way to sync a folder.
            raise
    finally:
        os.close(descriptor)
