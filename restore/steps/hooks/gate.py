"""Keeps clients out of a replica until the host's `post-restore` hook has succeeded.

A restored server accepts connections as soon as its threads run. So `close` edits the staged images
to give each TCP listener a socket filter that drops every packet, and `reopen` removes the filter
from outside the process. This works for any program. A listener that already has a filter, from
`snapfs.app` or from the program itself, is left alone.
"""

import ctypes
import os
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import TCP_LISTEN, FdTypes, InetSkEntry, SkOptsEntry
from snapfs.restore.criu.images import OpenFile
from snapfs.restore.criu.protobuf import encode
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes, syscalls

_SO_GET_FILTER, _SO_DETACH_FILTER = 26, 27
# The filter is BPF's "return 0" twice. The repetition distinguishes it from that of `snapfs.app`.
_BPF_RET, _LENGTH = 0x06, 2
_IN_KERNEL = struct.pack("HBBI", _BPF_RET, 0, 0, 0) * _LENGTH
_IN_IMAGE = encode({SkOptsEntry.SO_FILTER: struct.pack("<Q", _BPF_RET << 48) * _LENGTH})


def close(folder: str) -> None:
    """Add the filter to the listeners in the staged images in `folder`."""
    images.write(folder, "files.img", "files", map(_filtered, images.files(folder)))


def reopen(pids: Iterable[int]) -> None:
    """Remove the filter from the sockets of these running processes."""
    for pid in pids:
        for name in processes.listing(f"/proc/{pid}/fd"):
            try:
                with suppress(FileNotFoundError, ProcessLookupError):
                    if os.readlink(f"/proc/{pid}/fd/{name}").startswith("socket:"):
                        _detach(pid, int(name))
            except OSError as error:
                raise RestoreError(
                    f"can't let clients in after the post-restore hook: {error.strerror}. "
                    "snapfs needs CAP_SYS_PTRACE for that."
                ) from error


def _filtered(file: OpenFile) -> bytes:
    details = file.details
    if file.type != FdTypes.INETSK or details.number(InetSkEntry.STATE) != TCP_LISTEN:
        return file.raw
    options = details.message(InetSkEntry.OPTS)
    if SkOptsEntry.SO_FILTER in options.fields:
        return file.raw
    return file.edited({InetSkEntry.OPTS: options.raw + _IN_IMAGE}).raw


def _detach(pid: int, number: int) -> None:
    """Remove the filter from one socket of a process, if it is the filter that `close` added.

    This calls libc, because `socket.socket` may change the blocking mode, for the workload too.
    """
    if (fd := syscalls.copy_fd(pid, number)) is None:
        return
    try:
        program = ctypes.create_string_buffer(len(_IN_KERNEL))
        length = ctypes.c_int(_LENGTH)  # In instructions, not bytes.
        syscalls.libc.getsockopt(
            fd, socket.SOL_SOCKET, _SO_GET_FILTER, program, ctypes.byref(length)
        )
        if program.raw == _IN_KERNEL:
            syscalls.libc.setsockopt(fd, socket.SOL_SOCKET, _SO_DETACH_FILTER, bytes(4), 4)
    finally:
        os.close(fd)
