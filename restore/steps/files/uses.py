"""Which files and folders a frozen workload uses, and how, as /proc and its dump show it."""

import ctypes
import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from snapfs.restore.criu import unix
from snapfs.restore.criu.fields import (
    FdTypes,
    FhEntry,
    FileEntry,
    InotifyFileEntry,
    InotifyWdEntry,
    UnixSkEntry,
)
from snapfs.restore.criu.images import OpenFile
from snapfs.restore.criu.protobuf import Message
from snapfs.restore.linux import processes, syscalls
from snapfs.restore.linux.processes import TICK_NS

_STATX_BTIME = 0x800
_STATX = struct.Struct("=I76xqI")  # The mask and the birth time in `struct statx`.
_SHARED_WRITABLE = re.compile(rb"^(\w+)-(\w+) .w.s ", re.MULTILINE)
_FDINFO = re.compile(rb"pos:\s*(\d+)\nflags:\s*(\d+)")


class Descriptor(NamedTuple):
    pid: int
    number: int
    flags: int
    position: int
    is_locked: bool
    is_leased: bool

    @property
    def writes(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def only_writes(self) -> bool:
        return self.flags & os.O_ACCMODE == os.O_WRONLY

    @property
    def appends(self) -> bool:
        return bool(self.flags & os.O_APPEND)


class FileUse:
    """One file, with all that the workload's processes do with it."""

    def __init__(self, path: str, link: str, status: os.stat_result) -> None:
        self.path = path
        self.link = link  # A path in /proc that opens the file, whatever is mounted where.
        self.status = status
        self.descriptors: list[Descriptor] = []
        self.is_mapped = False
        self.is_written = False  # Whether it was opened for writing, for a mapping or otherwise.
        self.is_shared_memory = False  # Whether stores to one of its mappings reach the file.

    @property
    def is_locked(self) -> bool:
        return any(descriptor.is_locked for descriptor in self.descriptors)

    @property
    def is_leased(self) -> bool:
        return any(descriptor.is_leased for descriptor in self.descriptors)

    def has_changed_since(self, started_ns: int) -> bool:
        """Tell whether the file is younger than a process, whose start is known to one tick.

        In case of doubt, the workload has made a file that it writes, and not one that it reads.
        """
        if stat.S_ISDIR(self.status.st_mode):  # Its ctime moves with every file that is added.
            return (_birth_ns(self.link) or self.status.st_ctime_ns) > started_ns + TICK_NS
        margin = -TICK_NS if self.is_written else TICK_NS
        return self.status.st_ctime_ns > started_ns + margin


class Uses(NamedTuple):
    files: list[FileUse]  # Regular files, FIFOs and folders, each under a name that it still has.
    deleted: set[str]  # The former paths of the others.


def find(pids: Sequence[int], *, with_streams: bool) -> Uses:
    """Without `with_streams`, leave out writes to the first process's stdout and stderr."""
    found: dict[str, FileUse] = {}
    deleted = set()
    shared = set(chain.from_iterable(map(_shared_writable, pids)))
    streams = set() if with_streams else {_target(f"/proc/{pids[0]}/fd/{fd}") for fd in (1, 2)}
    for link in chain.from_iterable(map(_links, pids)):
        path = _target(link)
        if not path.startswith("/"):
            continue
        status = os.stat(link)
        if former := processes.former_path(pids[0], path):
            deleted.add(former)
            continue
        descriptor = _descriptor(link) if "/fd/" in link else None
        if path in streams and descriptor and descriptor.writes:
            continue
        if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFDIR):
            use = found.setdefault(path, FileUse(path, link, status))
            if descriptor:
                use.descriptors.append(descriptor)
                use.is_written |= descriptor.writes
            elif "/map_files/" in link:
                use.is_mapped = True
                use.is_written |= bool(os.lstat(link).st_mode & stat.S_IWUSR)
                use.is_shared_memory |= link in shared
    return Uses(sorted(found.values(), key=lambda use: use.path), deleted)


def bound_sockets(files: Sequence[OpenFile]) -> Iterator[str]:
    """Yield the paths at which CRIU will bind a dump's Unix sockets."""
    for file in files:
        if file.type == FdTypes.UNIXSK and file.path:
            details = file.details
            if not (unix.is_outside(file) or details.number(UnixSkEntry.DELETED)):
                path = os.path.join(details.text(UnixSkEntry.NAME_DIR), file.path)
                yield os.path.normpath(os.fsdecode(path))


def watched_paths(files: Sequence[OpenFile]) -> Iterator[str]:
    """Yield the paths that a dump's inotify instances watch."""
    for file in files:
        if file.type == FdTypes.INOTIFY:
            for watch in Message(file.raw).message(FileEntry.IFY).messages(InotifyFileEntry.WD):
                if path := watch.message(InotifyWdEntry.F_HANDLE).text(FhEntry.PATH):
                    yield os.path.normpath(os.path.join("/", os.fsdecode(path)))


def temporary_folders(pids: Sequence[int]) -> set[str]:
    variables = (item for pid in pids for item in _environment(pid))
    values = {item.partition("=")[2] for item in variables if item.startswith("TMPDIR=/")}
    return set(filter(os.path.isdir, map(os.path.realpath, values)))


def _birth_ns(path: str) -> int | None:
    """Return when a file was made, if its filesystem knows."""
    found = ctypes.create_string_buffer(256)
    failed = syscalls.libc.statx(syscalls.AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, found)
    mask, seconds, nanoseconds = _STATX.unpack_from(found)
    return None if failed or not mask & _STATX_BTIME else int(seconds * 10**9 + nanoseconds)


def _environment(pid: int) -> list[str]:
    return os.fsdecode(processes.read(f"/proc/{pid}/environ")).split("\0")


def _links(pid: int) -> Iterator[str]:
    yield f"/proc/{pid}/cwd"
    yield from processes.held_files(pid)


def _shared_writable(pid: int) -> Iterator[str]:
    """Yield the links in `map_files` of the mappings that are both shared and writable."""
    for start, end in _SHARED_WRITABLE.findall(processes.read(f"/proc/{pid}/maps")):
        yield f"/proc/{pid}/map_files/{int(start, 16):x}-{int(end, 16):x}"


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except FileNotFoundError:  # The descriptor is closed, or the process's main thread has ended.
        return ""


def _descriptor(link: str) -> Descriptor:
    _, _, pid, _, number = link.split("/")
    found = _FDINFO.match(text := processes.read(f"/proc/{pid}/fdinfo/{number}"))
    assert found
    flags, position = int(found[2], 8), int(found[1])
    return Descriptor(
        int(pid), int(number), flags, position, b"\nlock:" in text, b" LEASE " in text
    )
