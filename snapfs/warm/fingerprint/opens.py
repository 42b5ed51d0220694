"""Which files a workload opens while it starts, whatever its language.

A replica has its own mount namespace, so fanotify marks on its mounts report its opens and no other
process's. The events wait in the kernel's queue, which merges duplicates, and are read once, at the
snapshot.
"""

import ctypes
import errno
import os
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from snapfs.restore.linux.mounttable import mounts
from snapfs.restore.linux.syscalls import AT_FDCWD

FAN_CLOEXEC, FAN_NONBLOCK, FAN_UNLIMITED_QUEUE = 0x01, 0x02, 0x10
FAN_MODIFY, FAN_CLOSE_WRITE, FAN_OPEN = 0x02, 0x08, 0x20
WRITES = FAN_MODIFY | FAN_CLOSE_WRITE
FAN_MARK_ADD, FAN_MARK_MOUNT, FAN_MARK_FLUSH = 0x01, 0x10, 0x80
EVENT = struct.Struct("IBBHQii")
# Events for each read. Each event opens a descriptor, and the usual limit on those is 1,024.
BATCH = 128
# These mounts aren't watched. Reading an event opens its file, and opening a device can have side
# effects.
SKIPPED = ("/dev/", "/proc/", "/sys/")
# The seconds to wait for the marks: enough for many round trips to a file server.
MARK_TIMEOUT = 2.0

libc = ctypes.CDLL(None, use_errno=True)


class Opened(NamedTuple):
    read: set[str]
    # Written files are identified by device and inode, since they are often renamed afterwards.
    written: set[tuple[int, int]]


def create() -> int:
    flags = FAN_CLOEXEC | FAN_NONBLOCK | FAN_UNLIMITED_QUEUE
    queue: int = libc.fanotify_init(flags, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
    if queue < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return queue


def watch(queue: int, pid: int) -> list[str]:
    """Watch every mount in the namespace of `pid`. Return those that didn't answer in time."""
    root, action = b"/proc/%d/root" % pid, FAN_MARK_ADD | FAN_MARK_MOUNT
    if not mark(queue, action, root + b"/"):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # Each mount gets a thread, since marking a FUSE or NFS mount whose server is down blocks for
    # ever.
    threads = {
        path: threading.Thread(target=mark, args=[queue, action, root + path], daemon=True)
        for path in _mounts(pid)
    }
    for thread in threads.values():
        thread.start()
    deadline = time.monotonic() + MARK_TIMEOUT
    for thread in threads.values():
        thread.join(max(deadline - time.monotonic(), 0))
    return [os.fsdecode(path) for path, thread in threads.items() if thread.is_alive()]


def drain(queue: int, pid: int) -> Opened:
    """Stop watching, and return what was opened so far, by the paths that `pid` would use."""
    mark(queue, FAN_MARK_FLUSH | FAN_MARK_MOUNT, b"/")
    opened = Opened(set(), set())
    for mask, descriptor in _events(queue):
        if mask & WRITES:
            status = os.fstat(descriptor)
            opened.written.add((status.st_dev, status.st_ino))
        else:
            with suppress(OSError):
                opened.read.add(os.readlink(f"/proc/self/fd/{descriptor}"))
        os.close(descriptor)
    root = os.readlink(f"/proc/{pid}/root").rstrip("/")  # Not empty in a chroot.
    return opened._replace(read={path.removeprefix(root) for path in opened.read})


def mark(queue: int, action: int, path: bytes) -> bool:
    mask = ctypes.c_uint64(FAN_OPEN | WRITES)
    return not libc.fanotify_mark(queue, action, mask, AT_FDCWD, path)


def _mounts(pid: int) -> Iterator[bytes]:
    for mount in mounts(pid):
        is_trigger = mount.type == "autofs"
        if not (is_trigger or f"{mount.path}/".startswith(SKIPPED)):
            yield os.fsencode(mount.path)


def _events(queue: int) -> Iterator[tuple[int, int]]:
    while True:
        try:
            data = os.read(queue, EVENT.size * BATCH)
        except BlockingIOError:
            return
        except OSError as error:
            if error.errno in (errno.EBADF, errno.EINVAL, errno.EMFILE):
                raise
            continue  # That event's file can't be opened any more. The read has consumed it.
        for *_, mask, descriptor, _ in EVENT.iter_unpack(data):
            if descriptor >= 0:
                yield mask, descriptor
