"""The kernel's userfaultfd: read what a process waits for, and place pages in it.

The ioctls go through ctypes, which releases the GIL while the kernel copies. `copy` and `zero`
return a number of bytes or a negative errno, because most of their errors are ordinary outcomes.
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

# The kernel's UFFD_EVENT_* numbers.
FAULT, FORK, REMAP, REMOVE, UNMAP = range(0x12, 0x17)

# The kernel's UFFDIO_* requests, and its `struct uffd_msg`.
_WAKE, _COPY, _ZEROPAGE, _CONTINUE = 0x8010AA02, 0xC028AA03, 0xC020AA04, 0xC020AA07
_UNREGISTER = 0x8010AA01
_EVENT = struct.Struct("=B7xQQQ")

# The kernel refuses copies while the process changes its mappings, which lasts about as long as
# a switch between threads.
RETRY_PAUSE = 0.0002

_Arguments = ctypes.c_int64 * 5
_PyBuffer = ctypes.c_void_p * 12  # Room for a Py_buffer, whose first field is the address.


class Event(NamedTuple):
    kind: int
    # The meaning of the other fields depends on the kind:
    #   FAULT: flags, address          FORK: the child's userfaultfd
    #   REMAP: from, to, size          REMOVE and UNMAP: start, end
    first: int
    second: int
    third: int


def read(fd: int) -> Event | None:
    """Read one event. Faults come first. Reading any other event unblocks its thread."""
    try:
        return Event._make(_EVENT.unpack(os.read(fd, _EVENT.size)))
    except BlockingIOError:
        return None


def is_changing(fd: int) -> bool:
    """Tell whether a call that causes an event is under way, even if the event isn't queued yet.

    The kernel counts such a call from before it takes effect until its event has been read.
    Meanwhile it refuses every request to place pages, even the empty one that is made here.
    """
    return _call(fd, _ZEROPAGE, 0, 0, 0) == -errno.EAGAIN


def counts_calls(release: str) -> bool:
    """Tell whether `is_changing` is reliable on this release of Linux when calls overlap.

    Before 5.15 the kernel kept a flag instead of a count, and the end of any one call cleared it.
    """
    return [int(number) for number in re.findall(r"\d+", release)[:2]] >= [5, 15]


def is_registered(fd: int, address: int) -> bool:
    """Tell whether a page lies in one of this descriptor's mappings.

    Raises `BlockingIOError` while a call is under way, and `ProcessLookupError` if the process is
    gone. The probe is UFFDIO_CONTINUE, which is for shared memory and has no effect on ours.
    """
    for _ in range(2):  # If a call has only just unmapped the page, a second try gives EAGAIN.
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


def unregister(fd: int, address: int, size: int) -> bool:
    """Leave a range's faults to the kernel, waiting ones too. Return whether that succeeded."""
    return not _call(fd, _UNREGISTER, address, size)


def wake(fd: int, address: int, size: int = PAGE) -> None:
    """Make the threads that wait for these pages try again."""
    _call(fd, _WAKE, address, size)


def is_gone(fd: int) -> bool:
    """Tell whether the process has exited or called exec. No event reports either."""
    # This request has no effect on a process that is still there.
    return _call(fd, _CONTINUE, 1 << 20, PAGE, 0) == -errno.ESRCH


def try_copy(fd: int, address: int, source: int, size: int) -> int:
    """Copy as much of a range as one request can, and return how many bytes are now in place.

    0 means that an event must be read first. Raises `ProcessLookupError` if the process is gone,
    and `FileNotFoundError` if the first page lies in none of this descriptor's mappings.
    """
    retried = False
    while (done := copy(fd, address, source, size)) == -errno.ENOENT:
        # The range may cross the end of a mapping, since mprotect splits one without an event.
        if size > PAGE:
            size = max(size // 2 // PAGE, 1) * PAGE
        elif retried:
            break
        else:  # If an mremap has only just moved the page, a second try gives EAGAIN.
            retried = True
    if done == -errno.EAGAIN:
        return 0
    if done == -errno.EEXIST:
        return PAGE
    if done < 0:
        raise OSError(-done, os.strerror(-done))
    return done


def copy_all(fd: int, address: int, data: bytes | bytearray | memoryview) -> None:
    """Place whole pages in a range that the process doesn't move meanwhile. See `Space.lend`."""
    source, size, at = address_of(data), memoryview(data).nbytes, 0
    while at < size:
        try:
            done = try_copy(fd, address + at, source + at, size - at)
        except FileNotFoundError:  # The process has used the range, and has unmapped it.
            done = PAGE
        if not done:
            time.sleep(RETRY_PAUSE)
        at += done


def address_of(data: bytes | bytearray | memoryview) -> int:
    """Return the address of a buffer, even a read-only one. The caller must keep it alive."""
    view = _PyBuffer()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(data), view, 0)
    address: int = view[0] or 0
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def _call(fd: int, request: int, *words: int) -> int:
    arguments = _Arguments(*words)
    failed = libc.ioctl(fd, ctypes.c_ulong(request), arguments)
    done: int = arguments[len(words)]  # The kernel writes its result after the arguments.
    return -ctypes.get_errno() if failed and done <= 0 else done
