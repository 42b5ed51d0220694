"""Keeps clients out of a replica until the host's `post-restore` has passed, whatever it runs.

A restored server accepts as soon as its threads run. So the staged images give each TCP listener a
filter that drops every packet, and it is taken off from outside afterwards. A listener that has a
filter already is left alone: that is `snapfs.app`'s own, or the program's.
"""

import ctypes
import os
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress

from snapfs.restore.criu import images
from snapfs.restore.criu.images import OpenFile
from snapfs.restore.criu.protobuf import encode
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes, syscalls

_GET_FILTER, _DETACH_FILTER = 26, 27
# BPF's "return 0", twice, which tells it from the filter of `snapfs.app`.
_RETURN, _LENGTH = 0x06, 2
_IN_KERNEL = struct.pack("HBBI", _RETURN, 0, 0, 0) * _LENGTH
_OPTIONS, _FILTER = 14, 16  # Fields of a socket's entry, and of its options.
_IN_IMAGE = encode({_FILTER: struct.pack("<Q", _RETURN << 48) * _LENGTH})


def close(folder: str) -> None:
    """Edit the staged images in `folder`."""
    images.write(folder, "files.img", "files", map(_filtered, images.files(folder)))


def reopen(pids: Iterable[int]) -> None:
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
    if file.type != images.INET or details.number(6) != images.LISTENING:
        return file.raw
    options = details.message(_OPTIONS)
    if _FILTER in options.fields:
        return file.raw
    old, new = (encode({_OPTIONS: raw}) for raw in (options.raw, options.raw + _IN_IMAGE))
    return encode({1: file.type, 2: file.id, 4: details.raw.replace(old, new, 1)})


def _detach(pid: int, number: int) -> None:
    """Not through `socket.socket`, which may change the blocking mode that the workload shares."""
    if (fd := syscalls.borrow(pid, number)) is None:
        return
    try:
        program = ctypes.create_string_buffer(len(_IN_KERNEL))
        length = ctypes.c_int(_LENGTH)  # In instructions, not bytes.
        syscalls.libc.getsockopt(fd, socket.SOL_SOCKET, _GET_FILTER, program, ctypes.byref(length))
        if program.raw == _IN_KERNEL:
            syscalls.libc.setsockopt(fd, socket.SOL_SOCKET, _DETACH_FILTER, bytes(4), 4)
    finally:
        os.close(fd)
