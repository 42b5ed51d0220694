"""Two system calls, made so that they work in whichever Python and C library a workload brings."""

import os
from contextlib import suppress

_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}
_MFD_CLOEXEC = 1
_PR_SET_NAME, _PR_GET_NAME = 15, 16
_NAME_SIZE = 16


def memfd_create(name: str) -> int:
    """Builds for an old C library lack Python's own function, and static builds lack ctypes."""
    if native := getattr(os, "memfd_create", None):
        return int(native(name))
    import ctypes

    # By number, since the C library of an old image has no such function either.
    number = ctypes.c_long(_SYS_MEMFD_CREATE[os.uname().machine])
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.syscall(number, name.encode(), ctypes.c_long(_MFD_CLOEXEC))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def rename_thread(name: bytes) -> bytes:
    """Give the calling thread a name that /proc shows, and return its old one.

    Without ctypes this does nothing. No snapshot of such a Python is taken: `_gate` fails to load.
    """
    with suppress(ImportError, OSError):
        import ctypes

        libc, old = ctypes.CDLL(None), ctypes.create_string_buffer(_NAME_SIZE)
        libc.prctl(_PR_GET_NAME, old)
        libc.prctl(_PR_SET_NAME, name)
        return old.value
    return name
