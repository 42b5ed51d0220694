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
# The files of these filesystems look like regular ones. Each key is a type that statfs(2) gives.
_FILESYSTEMS = {
    0x19800202: ("the POSIX message queue {}", causes.MESSAGE_QUEUE),
    0x5345434D: ("secret memory", causes.DESCRIPTOR),
}
_AIO_RING = 0xA10A10A1  # The type of a filesystem whose files always show as deleted.
# A snapshot holds all names of a file in /dev/shm, and CRIU stands in for a dead process.
_MAY_LOSE_NAMES = ("/dev/shm/", "/proc/")
_STATFS_WORDS = 32  # More than a `struct statfs` has. The first is the type of the filesystem.
# All processes of a tree must share these namespaces.
_NAMESPACES = ("user", "pid", "ipc", "uts", "time")
# Only in a container may these differ. Elsewhere CRIU dumps them, and then can't restore them.
_CONTAINER_NAMESPACES = ("mnt", "net")


class Obstacle(NamedTuple):
    check: str  # The name under which `doctor` lists it.
    detail: str
    cause: Cause


def find(pid: int) -> Iterator[Obstacle]:
    """Yield the obstacles in a process and its descendants."""
    yield from _of_namespaces(pid)
    tree = [process.host for process in processes.tree(pid)]
    # A child that has ended but wasn't waited for is part of a dump too.
    members = {*tree, *(child for member in tree for child in processes.children(member))}
    for member in tree:
        with suppress(FileNotFoundError, ProcessLookupError):
            yield from _of_process(member)
            yield from _of_pidfds(member, members)
            if not _is_container(pid):
                yield from _of_lost_names(member)


def refuse_namespaces(pid: int) -> None:
    """Raise if a tree's namespaces can't be restored. CRIU would notice some only at a restore."""
    for item in _of_namespaces(pid):
        raise RestoreError(f"{item.detail}. {item.cause.fix}")


def failure(dump: Dump, what: str, log: str) -> RestoreError:
    """Return the error for a dump that CRIU gave up, after it has let go of the workload."""
    line, fitting = criu.explanation(log), None
    with suppress(OSError):
        fitting = next((item for item in find(dump.pid) if causes.matches(item.cause, line)), None)
    known = (fitting.detail, fitting.cause.fix) if fitting else None
    return criu.failure(f"dump {what}", log, dump.logs, known, is_dump=True)


def _is_container(root: int) -> bool:
    return processes.pids(root)[-1:] == [1]


def _of_namespaces(root: int) -> Iterator[Obstacle]:
    if processes.namespace(root, "user") not in (None, processes.namespace("self", "user")):
        yield Obstacle("namespaces", f"{root} has a user namespace of its own", causes.NESTED)
    kinds = _NAMESPACES if _is_container(root) else _NAMESPACES + _CONTAINER_NAMESPACES
    for process in processes.tree(root)[1:]:
        for kind in kinds:
            both = {processes.namespace(pid, kind) for pid in (process.host, root)}
            if len(both - {None}) > 1:
                detail = f"{process.host} is in another {kind} namespace than its ancestor {root}"
                yield Obstacle("namespaces", detail, causes.NESTED)
                break


def _of_process(pid: int) -> Iterator[Obstacle]:
    status = b"".join(processes.of_threads(pid, "status"))
    if tracer := re.search(rb"^TracerPid:\s*([1-9]\d*)", status, re.MULTILINE):
        yield Obstacle("tracer", f"{pid} is traced by process {int(tracer[1])}", causes.TRACER)
    held = set()
    for fd, link in processes.descriptors(pid).items():
        with suppress(FileNotFoundError):
            if found := _of_descriptor(pid, fd, link):
                held.add(link)
                check, what, cause = found
                yield Obstacle(check, f"{pid} holds descriptor {fd} on {what}", cause)
    yield from _of_mappings(pid, held)


def _of_pidfds(pid: int, members: set[int]) -> Iterator[Obstacle]:
    for fd, link in processes.descriptors(pid).items():
        if link.startswith(("anon_inode:[pidfd]", "pidfd:")):
            # The pid is -1 once the process is gone, and CRIU can dump such a pidfd.
            found = re.search(rb"^Pid:\s*(\d+)", processes.read(f"/proc/{pid}/fdinfo/{fd}"), re.M)
            if found and (other := int(found[1])) not in members:
                what = f"a pidfd of process {other}, which is outside the workload"
                yield Obstacle("files", f"{pid} holds descriptor {fd} on {what}", causes.PIDFD)


def _of_lost_names(pid: int) -> Iterator[Obstacle]:
    """Yield the open or mapped files whose name was deleted, while another link to them remains."""
    seen = set()
    for entry in processes.held_files(pid):
        with suppress(FileNotFoundError):
            if (path := _lost_name(pid, entry)) and path not in seen:
                seen.add(path)
                detail = f"{pid} holds {path}, which was deleted while another name for it remains"
                yield Obstacle("files", detail, causes.LOST_NAME)


def _lost_name(pid: int, entry: str) -> str | None:
    link = os.readlink(entry)
    if link.startswith(_MAY_LOSE_NAMES) or not (path := processes.former_path(pid, link)):
        return None
    status = os.stat(entry)
    if not (stat.S_ISREG(status.st_mode) and status.st_nlink):
        return None
    return None if _filesystem(entry) in (*_FILESYSTEMS, _AIO_RING) else path


def _of_descriptor(pid: int, fd: int, link: str) -> tuple[str, str, Cause] | None:
    status = os.stat(f"/proc/{pid}/fd/{fd}")
    if stat.S_ISSOCK(status.st_mode):
        found = _of_socket(pid, sockets.protocol(pid, fd), b"%d" % status.st_ino)
        # A socket that was closed meanwhile is missing from the kernel's tables too.
        is_open = os.readlink(f"/proc/{pid}/fd/{fd}") == link
        return ("sockets", *found) if found and is_open else None
    if found := _unsupported(link, status):
        return "files", *found
    if found := _FILESYSTEMS.get(_filesystem(f"/proc/{pid}/fd/{fd}")):
        return "files", found[0].format(link), found[1]
    return None


def _of_socket(pid: int, protocol: str, inode: bytes) -> tuple[str, Cause] | None:
    def rows(table: str) -> Iterator[list[bytes]]:
        return map(bytes.split, processes.read(f"/proc/{pid}/net/{table}").splitlines())

    if not _DUMPABLE_SOCKETS.fullmatch(protocol):
        cause = causes.MPTCP if protocol.startswith("MPTCP") else causes.SOCKET
        return f"a socket of the protocol {protocol}", cause
    if protocol == "NETLINK" and any(row[9] == inode and int(row[4]) for row in rows("netlink")):
        return "a netlink socket with unread messages", causes.NETLINK
    if protocol.startswith("UNIX") and not any(row[6:7] == [inode] for row in rows("unix")):
        return "a Unix socket of another network namespace", causes.OTHER_NETWORK
    return None


def _of_mappings(pid: int, reported: set[str]) -> Iterator[Obstacle]:
    for line in processes.read(f"/proc/{pid}/maps").splitlines():
        span, _, _, _, _, *name = os.fsdecode(line).split(None, 5)
        if name and name[0].startswith(("anon_inode:", "/dev/")) and name[0] not in reported:
            reported.add(name[0])
            start, end = (int(address, 16) for address in span.split("-"))
            with suppress(FileNotFoundError):
                status = os.stat(f"/proc/{pid}/map_files/{start:x}-{end:x}")
                if found := _unsupported(name[0], status):
                    yield Obstacle("memory", f"{pid} maps {found[0]}", found[1])


def _unsupported(link: str, status: os.stat_result) -> tuple[str, Cause] | None:
    if link.startswith("anon_inode:") and not _DUMPABLE_INODES.search(link):
        name = link.partition(":")[2].strip("[]")
        return name, causes.IO_URING if name == "io_uring" else causes.DESCRIPTOR
    is_plain = os.major(status.st_rdev) in _PLAIN_DEVICES
    is_device = stat.S_ISBLK(status.st_mode) or (stat.S_ISCHR(status.st_mode) and not is_plain)
    # The GPU step has the driver close its own devices.
    if is_device and not footprint.DEVICE.search(link):
        return f"the device {link}", causes.DESCRIPTOR
    return None


def _filesystem(path: str) -> int:
    result = (ctypes.c_long * _STATFS_WORDS)()
    syscalls.libc.statfs(os.fsencode(path), result)  # A failure leaves the type at 0.
    return int(result[0])
