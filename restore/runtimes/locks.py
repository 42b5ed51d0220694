"""Refusing a restore that needs a file lock which another process holds.

CRIU takes each of the workload's locks again, and waits for as long as another process has it. So
the locks are tried first. One can still be taken after that, so CRIU is also watched while it runs.
"""

import fcntl
import os
import stat
import struct
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from snapfs.restore.criu import causes, images
from snapfs.restore.criu import program as criu
from snapfs.restore.criu.fields import (
    FL_FLOCK,
    FL_LEASE,
    FL_OFD,
    FL_POSIX,
    FdTypes,
    FileLockEntry,
    RemapFilePathEntry,
)
from snapfs.restore.criu.protobuf import Message
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Locate

# Most restores are over before the first look at /proc/locks, which is slow to read.
INTERVAL = 0.5
# CRIU must wait at this many looks in a row. That gives a lease's holder a second to let go of it.
LOOKS = 3

_F_OFD_GETLK = 36
_FLOCK = struct.Struct("hhqqi4x")  # The type, whence, start, length and pid of a `struct flock`.
_LOCKED = "is locked by another process"
# CRIU doesn't wait for these kinds. It fails with a line that names no file.
_FAILURES = (
    ("Can not set ofd lock", FL_OFD, _LOCKED),
    ("Can't set lease", FL_LEASE, "is open in another process, and the workload had a lease on it"),
)


class FileLock(NamedTuple):
    path: bytes
    entry: Message


@contextmanager
def watched(replica: Replica, files: list[images.OpenFile], locate: Locate) -> Iterator[None]:
    """Raise if a lock is taken, and end the replica if CRIU waits for one while the block runs."""
    paths = {file.id: file.path for file in files if file.type == FdTypes.REG and file.path}
    locks = _read(replica.images, paths)
    for lock in locks:
        if (path := locate(lock.path)) and replica.inside.call(partial(_is_taken, path, lock)):
            raise RestoreError(_message(lock.path))
    done = threading.Event()
    watch = partial(_watch, replica, set(paths.values()), done)
    threading.Thread(target=watch, name="locks", daemon=True).start()
    try:
        yield
    except criu.CriuError as error:
        for line, kind, conflict in _FAILURES:
            found = {lock.path for lock in locks if lock.entry.number(FileLockEntry.FLAG) == kind}
            if found and line in error.line:
                raise RestoreError(_message(b" or ".join(sorted(found)), conflict)) from None
        raise
    finally:
        done.set()


def _message(path: bytes, conflict: str = _LOCKED) -> str:
    return f"{os.fsdecode(path)} {conflict}. {causes.LOCK.fix}"


def _read(folder: str, paths: dict[int, bytes]) -> list[FileLock]:
    """Return the locks in the images on files that are opened by their names."""
    if not (entries := images.optional(folder, "filelocks")):
        return []
    deleted = {e.number(RemapFilePathEntry.ORIG_ID) for e in images.optional(folder, "remap-fpath")}
    pids = {entry.number(FileLockEntry.PID) for entry in entries}
    tables = {pid: images.descriptors(folder, pid) for pid in pids}
    return [
        FileLock(paths[file], entry)
        for entry in entries
        for file in [tables[entry.number(FileLockEntry.PID)].get(entry.number(FileLockEntry.FD), 0)]
        if file in paths and file not in deleted
    ]


def _is_taken(path: bytes, lock: FileLock) -> bool:
    """Tell whether another lock conflicts. Whatever else is wrong with the file is left to CRIU."""
    number = lock.entry.number
    flag, kind = number(FileLockEntry.FLAG), number(FileLockEntry.TYPE)
    try:
        mode = os.stat(path).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # Opening a device can have effects.
            return False
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        if flag & FL_FLOCK:
            fcntl.flock(
                fd, fcntl.LOCK_NB | (fcntl.LOCK_EX if kind == fcntl.F_WRLCK else fcntl.LOCK_SH)
            )
            fcntl.flock(fd, fcntl.LOCK_UN)  # A child that is being started may share `fd`.
        elif flag & (FL_POSIX | FL_OFD):
            span = number(FileLockEntry.START), number(FileLockEntry.LEN)
            found = fcntl.fcntl(fd, _F_OFD_GETLK, _FLOCK.pack(kind, os.SEEK_SET, *span, 0))
            return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)
    except (OSError, struct.error) as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(fd)
    return False


def _watch(replica: Replica, paths: set[bytes], done: threading.Event) -> None:
    seen: Counter[tuple[int, int]] = Counter()
    while not done.wait(INTERVAL):
        if waits := list(_waits()):
            ours = {process.host for process in processes.tree(os.getpid())[1:]}
            waits = [wait for wait in waits if wait[0] in ours and wait[1] not in ours]
        seen = Counter({(pid, inode): seen[pid, inode] + 1 for pid, _, inode in waits})
        for (pid, inode), looks in seen.items():
            if looks >= LOOKS and (path := _named(pid, inode, paths)) and not done.is_set():
                replica.fail(_message(path))
                return


def _waits() -> Iterator[tuple[int, int, int]]:
    """Yield the pid of each process that waits for a lock, that of its holder, and the inode."""
    holder = inode = 0
    for words in map(bytes.split, processes.read("/proc/locks").splitlines()):
        with suppress(IndexError, ValueError):
            if words[1] == b"->":  # The waiters follow the lock that they wait for.
                yield int(words[5]), holder, inode
            else:
                holder, inode = int(words[4]), int(words[5].rpartition(b":")[2])


def _named(pid: int, inode: int, paths: set[bytes]) -> bytes | None:
    for path in sorted(paths):
        with suppress(OSError):
            if os.stat(b"/proc/%d/root%s" % (pid, path)).st_ino == inode:
                return path
    return None
