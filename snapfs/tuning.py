"""Settings of the interpreter and the allocator, for processes that are snapfs's own.

They are not applied to a program that only calls the API.
"""

import ctypes
import os
import sys
from contextlib import suppress

# A thread that returns from a system call waits up to this long for the GIL if another thread is
# running Python. The default of 5 ms would be added to each step of each request, read and fault.
SWITCH_INTERVAL = 0.0005

# By default glibc returns a freed buffer of a chunk's size to the kernel, which then has to clear
# and map its pages again for the next chunk. With these thresholds, glibc keeps such buffers for
# reuse. All threads share one arena, since they allocate under the GIL anyway.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_MALLOC = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 16 << 20, _ARENA_MAX: 1}


def for_any_process() -> None:
    # The float codec imports numpy, whose BLAS would start a spinning thread on each core. `putenv`
    # leaves `os.environ` unchanged, so a workload doesn't inherit this variable.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    with suppress(AttributeError):  # Other C libraries may lack `mallopt`.
        for option, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(option, value)


def for_serving() -> None:
    """Prepare a process in which many threads move bytes while a workload waits."""
    for_any_process()
    sys.setswitchinterval(SWITCH_INTERVAL)
