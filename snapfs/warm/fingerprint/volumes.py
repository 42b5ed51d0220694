"""The code that a container has loaded from its volumes.

A runtime creates the container's mounts itself, so they can't be watched from the start. Instead
fanotify watches the whole filesystem of each volume, and reports file handles, which keep no file
open. Opens by other programs can only add files to the result. If the kernel can't report the
opens, every source file and library in the volumes counts as code.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from snapfs.restore.linux import syscalls
from snapfs.restore.steps.files.places import LIBRARY
from snapfs.warm.fingerprint import imports, loaded, opens, places

FAN_REPORT_FID, FAN_MARK_FILESYSTEM, FAN_Q_OVERFLOW = 0x200, 0x100, 0x4000
AT_SYMLINK_FOLLOW = 0x400
# The handle follows the event, the header of its info structure and the filesystem's id.
HANDLE_OFFSET = opens.EVENT.size + 12


class Volumes:
    def __init__(self, sources: Sequence[str], own_folders: Iterable[str] = ()) -> None:
        """Start to watch, before the container runs. Nothing in snapfs's `own_folders` is code."""
        self._sources = sources
        self._own_folders = {os.path.realpath(path) for path in own_folders}
        # The queue's length is limited, since it also receives the opens of the worker's other
        # programs.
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
            is_code = path.endswith(loaded.SOURCES) or LIBRARY.search(path)
            if not (is_code or os.path.basename(path) in named):
                continue
            handle = None if opened is None else syscalls.file_handle(path, AT_SYMLINK_FOLLOW)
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
            real = os.path.realpath(source)
            own = {os.path.join(source, os.path.relpath(path, real)) for path in self._own_folders}
            for folder, folders, names in os.walk(source):
                folders[:] = [name for name in folders if os.path.join(folder, name) not in own]
                yield from (f"{folder}/{name}" for name in [*folders, *names])

    def _opened(self, pids: Collection[int]) -> dict[bytes, bool] | None:
        """Map the handle of each opened file to whether one of `pids` wrote to it.

        Return None if the volumes could not be watched, or if the queue overflowed.
        """
        if not self._is_watched:
            return None
        opens.mark(self._queue, opens.FAN_MARK_FLUSH | FAN_MARK_FILESYSTEM, b"/")
        opened: dict[bytes, bool] = {}
        supervisor = os.getpid()  # It opens snapfs's own sources, which may lie in a volume.
        with suppress(BlockingIOError):
            while data := memoryview(os.read(self._queue, 1 << 16)):
                while data:
                    size, *_, mask, _, pid = opens.EVENT.unpack_from(data)
                    if mask & FAN_Q_OVERFLOW:
                        return None
                    handle = syscalls.leading_handle(bytes(data[HANDLE_OFFSET:size]))
                    wrote = bool(mask & opens.WRITES) and pid in pids
                    if pid != supervisor:
                        opened[handle] = wrote or opened.get(handle, False)
                    data = data[size:]
        return opened
