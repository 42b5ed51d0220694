"""Telling CRIU the paths that a workload watches with inotify.

The kernel remembers only a watch's inode. CRIU turns that into a path by opening its file handle,
and a replica then watches the same path. But an overlay can't open file handles, and FUSE and 9p
rarely can. So there the paths are searched for, and written to a cache that CRIU falls back on.

CRIU accepts such a path only if it has the watch's device number. On an overlay of several
filesystems, as in a container, only folders do. A watch on a single file is refused there.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from snapfs.restore.criu import causes, images
from snapfs.restore.criu.fields import IrmapCacheEntry
from snapfs.restore.criu.protobuf import encode
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes, syscalls
from snapfs.restore.linux.mounttable import MountEntry, mounts

_WITHOUT_HANDLES = ("overlay", "fuse", "virtiofs", "9p")
_MINOR_BITS = 20  # How the kernel and CRIU encode a device's number, which `stat` does differently.
_AT_HANDLE_FID = 0x200  # It asks for a handle that only identifies a file. Overlays need Linux 6.6.


def write_paths(dump: Dump) -> None:
    """Write the cache to `dump.folder`, which must be CRIU's work folder.

    Raise if a watch is one that CRIU would fail on, or would take for another.
    """
    wanted: dict[int, set[int]] = {}
    for process in dump.processes():
        for device, inode, _ in _watches(process.host):
            wanted.setdefault(device, set()).add(inode)
    root, entries, found, overlays = f"/proc/{dump.pid}/root", [], {}, set()
    table: list[MountEntry] = []
    with suppress(FileNotFoundError, ProcessLookupError):  # CRIU reports a workload that has ended.
        table = mounts(dump.pid) if wanted else []
    for point, kind, _, numbers, *_ in table:
        major, minor = map(int, numbers.split(":"))
        device, number = os.makedev(major, minor), major << _MINOR_BITS | minor
        if kind.startswith(_WITHOUT_HANDLES) and (inodes := wanted.get(number)):
            for inode, path in _search(root, point, device, inodes):
                found[number, inode] = root + path
                fields = IrmapCacheEntry.DEV, IrmapCacheEntry.INODE, IrmapCacheEntry.PATH
                values: tuple[int | bytes, ...] = number, inode, os.fsencode(path)
                entries.append(encode(dict(zip(fields, values, strict=True))))
            if kind == "overlay" and syscalls.file_handle(f"{root}{point}/.") is None:
                overlays.add(number)
    # A watch that has ended during the search is no obstacle, and a new one waits for the next try.
    for process in dump.processes() if overlays else ():
        for device, inode, handle in _watches(process.host):
            is_lost = inode in wanted.get(device, ()) or _differs(
                found.get((device, inode)), handle
            )
            if device in overlays and is_lost:
                raise RestoreError(
                    f"{process.host} watches a single file or a deleted folder with inotify, on an "
                    f"overlay such as a container's root filesystem. {causes.WATCH.fix}"
                )
    if entries:
        images.write(dump.folder, "irmap-cache", "irmap-cache", entries)


def _watches(pid: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield the device, the inode and the file handle of each watch. The handle may be empty."""
    line = rb"^inotify .*?ino:(\w+) sdev:(\w+)(?:.* f_handle:(\w+))?"
    for fd, link in processes.descriptors(pid).items():
        if link == "anon_inode:inotify":
            text = processes.read(f"/proc/{pid}/fdinfo/{fd}")
            for inode, device, handle in re.findall(line, text, re.M):
                yield int(device, 16), int(inode, 16), bytes.fromhex(handle.decode())


def _differs(path: str | None, handle: bytes) -> bool:
    """Tell whether `path` is known not to be the watched file.

    An overlay numbers its folders by itself, so one may have the inode number of a watched file.
    """
    found = syscalls.file_handle(path, _AT_HANDLE_FID) if path and handle else None
    return found is not None and found[syscalls.HANDLE.size :] != handle


def _search(root: str, top: str, device: int, inodes: set[int]) -> Iterator[tuple[int, str]]:
    """Yield the paths of `inodes`, and remove each from that set.

    The search is breadth-first, because watched paths are seldom as deep as an image's libraries.
    """
    queue = deque([top])
    while queue and inodes:
        path = queue.popleft()
        with suppress(OSError):
            # With "/." the path leads through /proc/PID/root, which is itself a link.
            status = os.lstat(root + (path := "/." if path == "/" else path))
            if status.st_dev != device:
                continue
            if status.st_ino in inodes:
                inodes.remove(status.st_ino)
                yield status.st_ino, path
            if stat.S_ISDIR(status.st_mode):
                queue += (f"{path.removesuffix('/.')}/{name}" for name in os.listdir(root + path))
