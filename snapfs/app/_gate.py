"""Keeps new TCP connections out from the first `before_snapshot` hook to the last `after_restore`.

A restored server accepts connections as soon as its threads run, which is before its hooks have
run. So each of its listening sockets gets a BPF filter that drops every packet. CRIU saves the
filter with the socket, it works with any server framework, and a client that connects too early
just retransmits its SYN.
"""

import ctypes
import os
import socket
import struct

SO_ATTACH_FILTER = SO_GET_FILTER = 26
SO_DETACH_FILTER = 27
DROP_ALL = struct.pack("HBBI", 0x06, 0, 0, 0)  # One BPF instruction: return 0.

# The calls go through libc, because wrapping the program's descriptor in a `socket.socket` could
# change its blocking mode.
_libc = ctypes.CDLL(None)


def close() -> list[int]:
    """Attach the filter to each TCP listener that has none, and return those descriptors."""
    program = ctypes.create_string_buffer(DROP_ALL)
    option = struct.pack("HP", 1, ctypes.addressof(program))
    descriptors = [int(name) for name in os.listdir("/proc/self/fd")]
    return [
        descriptor
        for descriptor in descriptors
        if _get(descriptor, socket.SO_ACCEPTCONN) == 1
        and _get(descriptor, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
        and not _is_filtered(descriptor)
        and _set(descriptor, SO_ATTACH_FILTER, option)
    ]


def reopen(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        _set(descriptor, SO_DETACH_FILTER, bytes(4))


def _get(descriptor: int, option: int) -> int:
    value, size = ctypes.c_int(), ctypes.c_int(4)
    _libc.getsockopt(descriptor, socket.SOL_SOCKET, option, ctypes.byref(value), ctypes.byref(size))
    return value.value


def _is_filtered(descriptor: int) -> bool:
    length = ctypes.c_int(0)  # Given a length of 0, the kernel returns the filter's length.
    failed = _libc.getsockopt(
        descriptor, socket.SOL_SOCKET, SO_GET_FILTER, None, ctypes.byref(length)
    )
    return bool(failed or length.value)


def _set(descriptor: int, option: int, value: bytes) -> bool:
    return not _libc.setsockopt(descriptor, socket.SOL_SOCKET, option, value, len(value))
