"""Telling CRIU the paths that a workload watches with inotify.

The kernel remembers only a watch's inode. CRIU turns that into a path by opening its file handle,
and a replica then watches the same path. But an overlay can't open file handles, and FUSE and 9p
rarely can. So there the paths are searched for, and written to a cache that CRIU falls back on.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import IrmapCacheEntry
from snapfs.restore.criu.protobuf import encode
from snapfs.restore.dump import Dump
from snapfs.restore.linux import processes

_WITHOUT_HANDLES = ("overlay", "fuse", "virtiofs", "9p")
_MINOR_BITS = 20  # How the kernel and CRIU encode a device's number, which `stat` does differently.


def write_paths(dump: Dump) -> None:
    """Write the cache to `dump.folder`, which must be CRIU's work folder."""
    wanted: dict[int, set[int]] = {}
    for process in dump.processes():
        for device, inode in _watched(process.host):
            wanted.setdefault(device, set()).add(inode)
    entries = []
    for device, kind, point in processes.filesystems(dump.pid) if wanted else ():
        number = os.major(device) << _MINOR_BITS | os.minor(device)
        if kind.startswith(_WITHOUT_HANDLES) and (inodes := wanted.get(number)):
            for inode, path in _search(f"/proc/{dump.pid}/root", point, device, inodes):
                fields = IrmapCacheEntry.DEV, IrmapCacheEntry.INODE, IrmapCacheEntry.PATH
                values: tuple[int | bytes, ...] = number, inode, os.fsencode(path)
                entries.append(encode(dict(zip(fields, values, strict=True))))
    if entries:
        images.write(dump.folder, "irmap-cache", "irmap-cache", entries)


def _watched(pid: int) -> Iterator[tuple[int, int]]:
    for fd, link in processes.descriptors(pid).items():
        if link == "anon_inode:inotify":
            text = processes.read(f"/proc/{pid}/fdinfo/{fd}")
            for inode, device in re.findall(rb"^inotify .*?ino:(\w+) sdev:(\w+)", text, re.M):
                yield int(device, 16), int(inode, 16)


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
