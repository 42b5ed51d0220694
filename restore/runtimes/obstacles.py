"""Finding in /proc what CRIU can't dump, without disturbing the workload.

`doctor --pid` reports all that is found. A failed checkpoint reports what fits CRIU's error, in the
same words, because that error seldom names the process or the file.
"""

import ctypes
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from snapfs.gpu import footprint
from snapfs.restore.criu import causes
from snapfs.restore.criu import program as criu
from snapfs.restore.criu.causes import Cause
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes, sockets, syscalls

# CRIU can dump these kinds of anonymous inode, and no others.
_DUMPABLE_INODES = re.compile(r"eventfd|eventpoll|signalfd|timerfd|inotify|fanotify|pidfd|bpf-map")
_DUMPABLE_SOCKETS = re.compile(r"(TCP|UDP|UDP-Lite|UDPLITE|RAW|PING)(v6)?|UNIX.*|NETLINK|PACKET|")
# Major numbers of the character devices that CRIU can dump: /dev/null and the like, and terminals.
_PLAIN_DEVICES = {1, 4, 5, *range(136, 144)}
_TUN = os.makedev(10, 200)
_MQUEUE_MAGIC = 0x19800202
_STATFS_WORDS = 32  # More than a `struct statfs` has. The first is the type of the filesystem.
# All processes of a tree must share these namespaces.
_NAMESPACES = ("pid", "ipc", "uts", "user", "time")


class Found(NamedTuple):
    check: str  # The name under which `doctor` lists it.
    detail: str
    cause: Cause


def find(pid: int) -> Iterator[Found]:
    """Yield the obstacles in a process and its descendants."""
    for process in processes.tree(pid):
        with suppress(FileNotFoundError, ProcessLookupError):
            yield from _of_process(process.host, pid)


def failure(dump: Dump, what: str, log: str) -> RestoreError:
    """Return the error for a dump that CRIU gave up, after it has let go of the workload."""
    line, fitting = criu.explanation(log), None
    with suppress(OSError):
        fitting = next((item for item in find(dump.pid) if causes.matches(item.cause, line)), None)
    known = (fitting.detail, fitting.cause.fix) if fitting else None
    return criu.failure(f"dump {what}", log, dump.logs, known)


def _of_process(pid: int, root: int) -> Iterator[Found]:
    status = b"".join(processes.of_threads(pid, "status"))
    if tracer := re.search(rb"^TracerPid:\s*([1-9]\d*)", status, re.MULTILINE):
        yield Found("tracer", f"{pid} is traced by process {int(tracer[1])}", causes.TRACER)
    for kind in _NAMESPACES:
        if processes.namespace(pid, kind) not in (None, processes.namespace(root, kind)):
            detail = f"{pid} is in another {kind} namespace than its ancestor {root}"
            yield Found("namespaces", detail, causes.NESTED)
            break
    held = set()
    for fd, link in processes.descriptors(pid).items():
        with suppress(FileNotFoundError):
            if found := _of_descriptor(pid, fd, link):
                held.add(link)
                check, what, cause = found
                yield Found(check, f"{pid} holds descriptor {fd} on {what}", cause)
    yield from _of_mappings(pid, held)


def _of_descriptor(pid: int, fd: int, link: str) -> tuple[str, str, Cause] | None:
    status = os.stat(f"/proc/{pid}/fd/{fd}")
    if stat.S_ISSOCK(status.st_mode):
        if _DUMPABLE_SOCKETS.fullmatch(protocol := sockets.protocol(pid, fd)):
            return None
        cause = causes.MPTCP if protocol.startswith("MPTCP") else causes.SOCKET
        return "sockets", f"a socket of the protocol {protocol}", cause
    if found := _unsupported(link, status):
        return "files", *found
    if stat.S_ISREG(status.st_mode) and _is_queue(f"/proc/{pid}/fd/{fd}"):
        return "files", f"the POSIX message queue {link}", causes.MESSAGE_QUEUE
    return None


def _of_mappings(pid: int, reported: set[str]) -> Iterator[Found]:
    for line in processes.read(f"/proc/{pid}/maps").splitlines():
        span, _, _, _, _, *name = os.fsdecode(line).split(None, 5)
        if name and name[0].startswith(("anon_inode:", "/dev/")) and name[0] not in reported:
            reported.add(name[0])
            start, end = (int(address, 16) for address in span.split("-"))
            with suppress(FileNotFoundError):
                status = os.stat(f"/proc/{pid}/map_files/{start:x}-{end:x}")
                if found := _unsupported(name[0], status):
                    yield Found("memory", f"{pid} maps {found[0]}", found[1])


def _unsupported(link: str, status: os.stat_result) -> tuple[str, Cause] | None:
    if link.startswith("anon_inode:") and not _DUMPABLE_INODES.search(link):
        name = link.partition(":")[2].strip("[]")
        return name, causes.IO_URING if name == "io_uring" else causes.DESCRIPTOR
    is_plain = os.major(status.st_rdev) in _PLAIN_DEVICES or status.st_rdev == _TUN
    is_device = stat.S_ISBLK(status.st_mode) or (stat.S_ISCHR(status.st_mode) and not is_plain)
    # The GPU step has the driver close its own devices.
    if is_device and not footprint.DEVICE.search(link):
        return f"the device {link}", causes.DESCRIPTOR
    return None


def _is_queue(path: str) -> bool:
    result = (ctypes.c_long * _STATFS_WORDS)()
    return syscalls.libc.statfs(os.fsencode(path), result) == 0 and result[0] == _MQUEUE_MAGIC
