"""A seccomp filter that refuses the kernel features that CRIU can't dump: io_uring and MPTCP.

Runtimes use both wherever they find them, and fall back to epoll and TCP on a kernel that has
neither. So the filter answers as such a kernel does. It is no security boundary: it allows every
call that it doesn't recognise.

A filter is inherited by every child, can't be removed, and is part of a snapshot.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Callable

from snapfs.restore.linux import syscalls

# Without this flag, Linux before 5.16 turns on costly Spectre mitigations for a filtered process.
FLAG_SPEC_ALLOW = 4

_SET_MODE_FILTER = 1
_SYS_SECCOMP = {"x86_64": 317, "aarch64": 277}.get(os.uname().machine)
_SYS_IO_URING_SETUP = 425  # It has this number on every architecture.
# The number of `socket` for each AUDIT_ARCH value, since a 64-bit kernel also runs 32-bit programs.
# An i386 program can use `socketcall` instead, whose arguments a filter can't see.
_SYS_SOCKET = {
    0xC000003E: 41,  # x86-64 and x32
    0x40000003: 359,  # i386
    0xC00000B7: 198,  # arm64
    0x40000028: 281,  # arm
}
_X32_BIT = 0x40000000  # A call of the x32 ABI has the number that x86-64 uses, plus this bit.
_AF_INET, _AF_INET6, _IPPROTO_MPTCP = 2, 10, 262

# Offsets in `struct seccomp_data`. Those of the arguments are of their lower 32 bits.
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _THIRD_ARGUMENT = 0, 4, 16, 32
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x50000

# An operation, how many instructions a jump skips if its test is true and if not, and an operand.
_INSTRUCTION = struct.Struct("HBBI")


def program() -> bytes:
    """Return the filter in classic BPF."""
    code = [_instruction(_LOAD, _ARCHITECTURE)]
    for architecture, socket_call in _SYS_SOCKET.items():
        code += _if_equal(architecture, _rules(socket_call))
    return b"".join([*code, _instruction(_RETURN, _ALLOW)])


def obstacle() -> str | None:
    """Return why this worker can't install the filter, or None if it can."""
    if _SYS_SECCOMP is None:
        return f"snapfs has no seccomp filter for {os.uname().machine}"
    # A kernel that supports the mode and the flag goes on to read the missing program.
    number = _install(None)
    return None if number == errno.EFAULT else _refusal(number)


def installer() -> Callable[[], None]:
    """Return a function that puts its process under the filter. It is safe to call after a fork.

    The process must have CAP_SYS_ADMIN. The alternative, `no_new_privs`, would break setuid
    programs. After a failure the function warns on stderr, and the process runs unfiltered.
    """
    code = program()

    def install() -> None:
        buffer = ctypes.create_string_buffer(code)
        header = struct.pack("HP", len(code) // _INSTRUCTION.size, ctypes.addressof(buffer))
        if number := _install(header):
            os.write(2, f"snapfs: warning: {unfiltered(_refusal(number))}\n".encode())

    return install


def unfiltered(cause: str) -> str:
    """Return the warning for a workload that was meant to run under the filter."""
    return f"{cause}, so the workload may use io_uring or MPTCP, which would prevent its snapshot."


def _refusal(number: int) -> str:
    return f"the kernel refuses a seccomp filter ({os.strerror(number)})"


def _install(header: bytes | None) -> int:
    """Call seccomp(2), and return its errno, or 0."""
    if _SYS_SECCOMP is None:
        return errno.ENOSYS
    words = map(ctypes.c_long, (_SYS_SECCOMP, _SET_MODE_FILTER, FLAG_SPEC_ALLOW))
    return ctypes.get_errno() if syscalls.libc.syscall(*words, header) else 0


def _rules(socket_call: int) -> list[bytes]:
    """Return the code for one architecture.

    It reads arguments only for `socket`, so the kernel can cache the verdict on every other call.
    """
    allow = _instruction(_RETURN, _ALLOW)
    for_ip = [
        _instruction(_LOAD, _THIRD_ARGUMENT),
        *_if_equal(_IPPROTO_MPTCP, [_instruction(_RETURN, _ERRNO | errno.EPROTONOSUPPORT)]),
        allow,
    ]
    for_socket = [
        _instruction(_LOAD, _FIRST_ARGUMENT),
        *_if_equal(_AF_INET, for_ip),
        *_if_equal(_AF_INET6, for_ip),
        allow,
    ]
    return [
        _instruction(_LOAD, _NUMBER),
        _instruction(_AND, 0xFFFFFFFF ^ _X32_BIT),
        *_if_equal(_SYS_IO_URING_SETUP, [_instruction(_RETURN, _ERRNO | errno.ENOSYS)]),
        *_if_equal(socket_call, for_socket),
        allow,
    ]


def _if_equal(value: int, then: list[bytes]) -> list[bytes]:
    """Return code that runs `then`, which must end in a return, if the loaded value is `value`."""
    return [_INSTRUCTION.pack(_JUMP_IF_EQUAL, 0, len(then), value), *then]


def _instruction(operation: int, operand: int) -> bytes:
    return _INSTRUCTION.pack(operation, 0, 0, operand)
