"""A seccomp filter that refuses the kernel features that CRIU can't dump."""

import ctypes
import errno
import struct
from collections.abc import Callable

from snapfs.restore.linux import syscalls

_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_SYS_IO_URING_SETUP = 425
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x50000


def installer() -> Callable[[], None]:
    """Return a function that puts its process under the filter. It is safe to call after a fork."""
    program = [
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 1, _SYS_IO_URING_SETUP),
        (_RETURN, 0, 0, _ERRNO | errno.ENOSYS),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in program))

    def install() -> None:
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        syscalls.libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header)

    return install
