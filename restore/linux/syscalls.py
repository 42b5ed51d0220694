"""The system calls that Python 3.11 lacks, a plain `poll`, and a `pwrite` that finishes.

Builds of Python for an old C library, such as conda's and uv's, also lack the calls for pidfds and
memfds. So snapfs makes those calls through this module on every build.
"""

import ctypes
import errno
import os
import resource
import select
import signal
import struct
from collections.abc import Iterable

CLONE_FS = 0x200
CLONE_FILES = 0x400
CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x80000
MS_SHARED = 0x100000
MNT_DETACH = 2

_SYS_CLONE = {"x86_64": 56, "ppc64le": 120}.get(os.uname().machine, 220)
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = 424, 434, 438
_SYS_OPEN_TREE, _SYS_MOUNT_SETATTR = 428, 442
_MFD_CLOEXEC = _OPEN_TREE_CLONE = 1
_AT_EMPTY_PATH = 0x1000
_MOUNT_ATTR_NODEV, _MOUNT_ATTR_NOSYMFOLLOW = 0x4, 0x200000

P_PIDFD = 3  # For `os.waitid`.
AT_FDCWD = -100

HANDLE = struct.Struct("Ii")  # The header of a file handle: its size and type.
_MAX_HANDLE_SIZE = 128

libc = ctypes.CDLL(None, use_errno=True)


def unshare(flags: int) -> None:
    _checked(libc.unshare(flags))


def setns(fd: int, kind: int) -> None:
    _checked(libc.setns(fd, kind))


def syncfs(fd: int) -> None:
    _checked(libc.syncfs(fd))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    _checked(libc.mount(*texts, ctypes.c_ulong(flags), os.fsencode(options)), target)


def open_confined(folder: str) -> int:
    """Open a private mount of a folder, below which no link is followed and no device opens."""
    numbers = map(ctypes.c_long, (_SYS_OPEN_TREE, AT_FDCWD))
    flags = ctypes.c_long(_OPEN_TREE_CLONE | os.O_CLOEXEC)
    fd = _checked(libc.syscall(*numbers, os.fsencode(folder), flags), folder)
    change = struct.pack("4Q", _MOUNT_ATTR_NODEV | _MOUNT_ATTR_NOSYMFOLLOW, 0, 0, 0)
    call, tree, empty, size = map(ctypes.c_long, (_SYS_MOUNT_SETATTR, fd, _AT_EMPTY_PATH, 32))
    try:
        _checked(libc.syscall(call, tree, b"", empty, change, size), folder)
    except OSError:
        os.close(fd)
        raise
    return fd


def clone(flags: int) -> int:
    """Fork with `flags`. Python's fork handlers don't run, so there must be no other thread."""
    keeping_the_gil = ctypes.PyDLL(None, use_errno=True)
    words = map(ctypes.c_long, (_SYS_CLONE, flags | signal.SIGCHLD, 0, 0, 0, 0))
    return _checked(keeping_the_gil.syscall(*words))


def pidfd_open(pid: int) -> int:
    return _checked(libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))))


def memfd_create(name: str) -> int:
    return _checked(libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC))


def copy_fd(pid: int, fd: int) -> int | None:
    """Return a copy of another process's descriptor, or None if it has just closed that."""
    process = pidfd_open(pid)
    try:
        copy: int = libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_GETFD, process, fd, 0)))
        return None if copy < 0 and ctypes.get_errno() == errno.EBADF else _checked(copy)
    finally:
        os.close(process)


def file_handle(path: str, flags: int = 0) -> bytes | None:
    """Return a file's handle with its header, or None if the kernel gives none of this kind."""
    room = HANDLE.size + _MAX_HANDLE_SIZE
    handle = ctypes.create_string_buffer(HANDLE.pack(_MAX_HANDLE_SIZE, 0), room)
    mount_id = ctypes.byref(ctypes.c_int())
    failed = libc.name_to_handle_at(AT_FDCWD, os.fsencode(path), handle, mount_id, flags)
    return None if failed else leading_handle(handle.raw)


def leading_handle(data: bytes) -> bytes:
    """Return the file handle with which `data` starts."""
    return data[: HANDLE.size + HANDLE.unpack_from(data)[0]]


def allow_most_files() -> None:
    """Raise this process's limit of open files as far as it may."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def trim_heap() -> None:
    """Give the kernel back the memory that malloc has kept for later."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def readable(fds: Iterable[int], timeout: float | None = None) -> list[int]:
    """Wait until some descriptors can be read. Unlike `select`, this works above FD_SETSIZE."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(None if timeout is None else max(timeout, 0) * 1000)]


def pwrite_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


def _checked(result: int, path: str | None = None) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), path)
    return result
