"""The code that a container has loaded from its volumes.

A runtime makes its own mounts, too late to watch them. So the volumes' whole filesystems are
watched, by file handle, which holds nothing open. Other programs' opens only add to the result.
Where the kernel can't tell, every source and library in the volumes counts.
"""

import ctypes
import os
import re
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from snapfs.warm.fingerprint import imports, loaded, opens, places

FAN_REPORT_FID, FAN_MARK_FILESYSTEM, FAN_Q_OVERFLOW = 0x200, 0x100, 0x4000
AT_SYMLINK_FOLLOW = 0x400
HANDLE_OFFSET = opens.EVENT.size + 12  # Past a record's header and the filesystem's id.
HANDLE = struct.Struct("Ii")  # Its size and type. The bytes follow.
MAX_HANDLE_SIZE = 128

_LIBRARY = re.compile(r"\.so(\.\d+)*$")


class Volumes:
    def __init__(self, sources: Sequence[str]) -> None:
        """Start to watch, before the container runs."""
        self._sources = sources
        # A queue of limited length, since a busy worker's opens land in it too.
        self._queue: int = opens.libc.fanotify_init(
            opens.FAN_CLOEXEC | opens.FAN_NONBLOCK | FAN_REPORT_FID, os.O_RDONLY
        )
        action = opens.FAN_MARK_ADD | FAN_MARK_FILESYSTEM
        self._is_watched = all(opens.mark(self._queue, action, os.fsencode(s)) for s in sources)

    def close(self) -> None:
        if self._queue >= 0:
            os.close(self._queue)

    def code(self, pids: Collection[int], command: Sequence[str], since: int) -> set[str]:
        """Return the code of a container with these processes, which started at `since`."""
        opened = self._opened(pids)
        words = [*command, *loaded.command_lines(pids)] if opened is not None else []
        named = {os.path.basename(word.rpartition("=")[2]) for word in words}
        code = set(self._sources)
        paths = list(self._paths())
        for path in paths:
            is_code = path.endswith(loaded.SOURCES) or _LIBRARY.search(path)
            if not (is_code or os.path.basename(path) in named):
                continue
            handle = None if opened is None else _handle(path)
            if opened is None or handle is None:
                code.update([loaded.source_of(path)] if is_code else [])
            elif handle in opened and (is_code or not opened[handle]):
                code.add(loaded.source_of(path))
        code = set(filter(os.path.isfile, code))
        loaded.check_unchanged(code, since)
        code |= imports.reachable(code, self._sources)
        links = filter(os.path.islink, paths)
        aliases = places.aliases(set(map(os.path.realpath, code)), links)
        return code | aliases | loaded.package_folders(code)

    def _paths(self) -> Iterator[str]:
        for source in self._sources:
            for folder, folders, names in os.walk(source):
                yield from (f"{folder}/{name}" for name in [*folders, *names])

    def _opened(self, pids: Collection[int]) -> dict[bytes, bool] | None:
        """Return the handles of what was opened, and whether one of `pids` wrote to it."""
        if not self._is_watched:
            return None
        opens.mark(self._queue, opens.FAN_MARK_FLUSH | FAN_MARK_FILESYSTEM, b"/")
        opened: dict[bytes, bool] = {}
        with suppress(BlockingIOError):
            while data := memoryview(os.read(self._queue, 1 << 16)):
                while data:
                    size, *_, mask, _, pid = opens.EVENT.unpack_from(data)
                    if mask & FAN_Q_OVERFLOW:
                        return None
                    handle = _trimmed(bytes(data[HANDLE_OFFSET:size]))
                    wrote = bool(mask & opens.WRITES) and pid in pids
                    opened[handle], data = wrote or opened.get(handle, False), data[size:]
        return opened


def _handle(path: str) -> bytes | None:
    room = HANDLE.size + MAX_HANDLE_SIZE
    handle, mount = (
        ctypes.create_string_buffer(HANDLE.pack(MAX_HANDLE_SIZE, 0), room),
        ctypes.c_int(),
    )
    failed = opens.libc.name_to_handle_at(
        opens.AT_FDCWD, os.fsencode(path), handle, ctypes.byref(mount), AT_SYMLINK_FOLLOW
    )
    return None if failed else _trimmed(handle.raw)


def _trimmed(handle: bytes) -> bytes:
    return handle[: HANDLE.size + HANDLE.unpack_from(handle)[0]]
