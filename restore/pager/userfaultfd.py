"""The kernel's userfaultfd: read what a process waits for, and place pages in it.

Calls go through ctypes, which releases the GIL while the kernel copies. They return the bytes
done, or minus an errno, because most errors here are ordinary outcomes.
"""

import ctypes
import errno
import os
import re
import struct
import time
from typing import NamedTuple

from snapfs.restore.addresses import PAGE
from snapfs.restore.linux.syscalls import libc

FAULT, FORK, REMAP, REMOVE, UNMAP = range(0x12, 0x17)

_WAKE, _COPY, _ZEROPAGE, _CONTINUE = 0x8010AA02, 0xC028AA03, 0xC020AA04, 0xC020AA07
_EVENT = struct.Struct("=B7xQQQ")

# While the process changes its mappings the kernel refuses copies. That lasts a thread switch.
RETRY_PAUSE = 0.0002

_Arguments = ctypes.c_int64 * 5
_PyBuffer = ctypes.c_void_p * 12  # Room for a Py_buffer, whose first field is the address.


class Event(NamedTuple):
    kind: int
    # FAULT: flags, address. FORK: the child's descriptor. REMAP: from, to, size. Else: start, end.
    first: int
    second: int
    third: int


def read(fd: int) -> Event | None:
    """Take one event, a fault if there is any. Any other lets the thread that caused it go on."""
    try:
        return Event._make(_EVENT.unpack(os.read(fd, _EVENT.size)))
    except BlockingIOError:
        return None


def is_changing(fd: int) -> bool:
    """Tell whether a call is under way that has an event, whether that has been queued or not.

    The kernel counts such calls from before they take effect until their events have been read.
    It refuses every request meanwhile, even this empty one.
    """
    return _call(fd, _ZEROPAGE, 0, 0, 0) == -errno.EAGAIN


def counts_calls(release: str) -> bool:
    """Before Linux 5.15, the end of any one call made `is_changing` false."""
    return [int(number) for number in re.findall(r"\d+", release)[:2]] >= [5, 15]


def is_registered(fd: int, address: int) -> bool:
    """Tell whether a page lies in one of this descriptor's mappings.

    Raises `BlockingIOError` while a call is under way, and `ProcessLookupError` if the process is
    gone. The request is one for shared memory, so it changes nothing here.
    """
    for _ in range(2):  # If a call has only just taken the page, a second try says EAGAIN.
        answer = -_call(fd, _CONTINUE, address, PAGE, 0)
        if answer in (errno.EAGAIN, errno.ESRCH):
            raise OSError(answer, os.strerror(answer))
        if answer != errno.ENOENT:
            return True
    return False


def copy(fd: int, address: int, source: int, size: int) -> int:
    """Place pages from the address `source` of this process, and wake whoever waits for them."""
    return _call(fd, _COPY, address, source, size, 0)


def zero(fd: int, address: int, size: int) -> int:
    """Map the kernel's shared page of zeros, which costs no memory."""
    return _call(fd, _ZEROPAGE, address, size, 0)


def wake(fd: int, address: int, size: int = PAGE) -> None:
    """Make the threads that wait for these pages try again."""
    _call(fd, _WAKE, address, size)


def is_gone(fd: int) -> bool:
    """Tell whether the process has exited or run another program. No event says so."""
    return _call(fd, _CONTINUE, 1 << 20, PAGE, 0) == -errno.ESRCH  # Does nothing to a living one.


def settle(fd: int, address: int, source: int, size: int) -> int:
    """Copy the start of a range, and return how many bytes need no copy any more.

    0 means that an event must be read first. Raises `ProcessLookupError` if the process is gone,
    and `FileNotFoundError` if the first page lies in none of this descriptor's mappings.
    """
    doubted = False
    while (done := copy(fd, address, source, size)) == -errno.ENOENT:
        if size > PAGE:  # The range crosses the end of a mapping: mprotect sends no event.
            size = max(size // 2 // PAGE, 1) * PAGE
        elif doubted:
            break
        else:  # If an mremap has only just taken the page, a second try says EAGAIN.
            doubted = True
    if done == -errno.EAGAIN:
        return 0
    if done == -errno.EEXIST:
        return PAGE
    if done < 0:
        raise OSError(-done, os.strerror(-done))
    return done


def copy_all(fd: int, address: int, data: bytes | bytearray | memoryview) -> None:
    """Place whole pages in a range that the process leaves alone meanwhile, as in a loan."""
    source, size, at = address_of(data), memoryview(data).nbytes, 0
    while at < size:
        try:
            done = settle(fd, address + at, source + at, size - at)
        except FileNotFoundError:  # The process has used the range, and has unmapped it.
            done = PAGE
        if not done:
            time.sleep(RETRY_PAUSE)
        at += done


def address_of(data: bytes | bytearray | memoryview) -> int:
    """Return where a buffer lies, read-only or not. The caller keeps it alive."""
    view = _PyBuffer()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(data), view, 0)
    address: int = view[0] or 0
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def _call(fd: int, request: int, *words: int) -> int:
    arguments = _Arguments(*words)
    failed = libc.ioctl(fd, ctypes.c_ulong(request), arguments)
    done: int = arguments[len(words)]  # The kernel's answer follows the arguments.
    return -ctypes.get_errno() if failed and done <= 0 else done
