"""Two system calls, wrapped to work with whichever Python and C library a workload uses."""

import os
from contextlib import suppress

_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}
_MFD_CLOEXEC = 1
_PR_SET_NAME, _PR_GET_NAME = 15, 16
_NAME_SIZE = 16


def memfd_create(name: str) -> int:
    """Create a memfd with Python's own function if there is one, and otherwise through ctypes.

    Both ways are needed: builds of Python for an old C library lack the function, and static builds
    lack ctypes.
    """
    if native := getattr(os, "memfd_create", None):
        return int(native(name))
    import ctypes

    # Make the system call by its number, since the C library of an old image has no wrapper for it.
    number = ctypes.c_long(_SYS_MEMFD_CREATE[os.uname().machine])
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.syscall(number, name.encode(), ctypes.c_long(_MFD_CLOEXEC))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def rename_thread(name: bytes) -> bytes:
    """Give the calling thread a name that /proc shows, and return its old one.

    Without ctypes this does nothing. That is safe: such a Python can't import `_gate`, so any
    snapshot of it fails.
    """
    with suppress(ImportError, OSError):
        import ctypes

        libc, old = ctypes.CDLL(None), ctypes.create_string_buffer(_NAME_SIZE)
        libc.prctl(_PR_GET_NAME, old)
        libc.prctl(_PR_SET_NAME, name)
        return old.value
    return name
