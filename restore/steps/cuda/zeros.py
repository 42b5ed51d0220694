"""Dropping the zeros from suspended GPU state, so that CRIU doesn't dump them.

Much of video memory, such as an empty KV cache, is often zeros. Private anonymous memory reads as
zeros after MADV_DONTNEED, so the driver sees the same bytes. Only the process itself can give that
advice, so one of its threads is borrowed with ptrace. A child process does this, because it must
give the thread back even if snapfs is killed.

The state's ranges may include memory that the workload allocated during the driver's call. And if
snapfs has been killed, the driver may have restored the state and unmapped it. So the ranges are
only a hint. All threads are stopped from before the mappings and their bytes are checked until
after the drop, which therefore changes nothing that the process can read.
"""

import ctypes
import json
import logging
import mmap
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from snapfs.gpu import footprint
from snapfs.gpu.driver import python
from snapfs.restore.addresses import PAGE, joined
from snapfs.restore.linux import cores, processes, ptrace
from snapfs.restore.linux.syscalls import libc

log = logging.getLogger(__name__)

# Zeros are dropped in aligned blocks of this size, which is that of the huge zero page.
BLOCK = 2 << 20
# Dumping fewer zeros than this takes about as long as dropping them.
MIN_GAIN = 64 << 20
# More threads than this would only compete for the memory's bandwidth.
MAX_THREADS = 16
# The child gives up after this many seconds, which is enough to read a few hundred GiB on one core.
TIMEOUT = 60

_SYS_MADVISE = 28  # On x86-64.
_Iovec = ctypes.c_size_t * 2


def drop(state: Mapping[int, Sequence[footprint.Range]]) -> None:
    """Make each process free the zeros in its ranges. A failure only loses the saving."""
    with ExitStack() as stack:
        children = {}
        for pid, ranges in state.items():
            if ptrace.CAN_BORROW and sum(end - start for start, end in ranges) >= MIN_GAIN:
                try:
                    child = python(__name__, pid, json.dumps(ranges), stderr=subprocess.PIPE)
                    children[pid] = stack.enter_context(child)
                except OSError as error:
                    _warn(pid, str(error))
        for pid, child in children.items():
            reason = child.communicate()[1].decode(errors="replace").strip()
            if child.returncode:
                _warn(pid, reason or signal.strsignal(abs(child.returncode)))


def _warn(pid: int, reason: str | None) -> None:
    log.warning("the zeros in process %d's GPU state are dumped with the rest: %s", pid, reason)


def _drop_from(pid: int, ranges: Sequence[footprint.Range]) -> None:
    blocks = [
        address
        for start, end in ranges
        for address in range(start + -start % BLOCK, end - BLOCK + 1, BLOCK)
    ]
    # The first page rules out nearly every block of data, and the process needn't stop for that.
    blocks = _zero_at(pid, blocks, PAGE)
    if len(blocks) * BLOCK < MIN_GAIN:
        return
    stopped = ptrace.stop(pid)
    _require_plain_memory(pid, ranges)
    count = min(cores.usable(), MAX_THREADS)
    with ThreadPoolExecutor(count) as pool:
        shares = pool.map(lambda first: _zero_at(pid, blocks[first::count], BLOCK), range(count))
        runs = joined(sorted((address, BLOCK) for share in shares for address in share))
    with ptrace.borrowed(pid, stopped) as call:
        for address, size in runs:
            if failed := call(_SYS_MADVISE, address, size, mmap.MADV_DONTNEED):
                raise OSError(-failed, f"madvise: {os.strerror(-failed)}")
        # The driver reads the huge zero page nearly twice as fast as the small one, and CRIU
        # restores this advice. A kernel without huge pages refuses it, which does no harm.
        for start, end in ranges:
            call(_SYS_MADVISE, start, end - start, mmap.MADV_HUGEPAGE)


def _require_plain_memory(pid: int, ranges: Sequence[footprint.Range]) -> None:
    """Raise unless the ranges are private anonymous memory that no device can be using."""
    pinned = re.search(rb"\nVmPin:\s+[1-9]", processes.read(f"/proc/{pid}/status"))
    if pinned or footprint.devices(pid):
        raise OSError("a device may be using its memory.")
    plain = joined(
        (start, end - start)
        for start, end, access, path in footprint.mappings(pid)
        if access == "rw-p" and not path
    )
    for start, end in ranges:
        if not any(address <= start and end <= address + size for address, size in plain):
            raise OSError("its mappings have changed.")


def _zero_at(pid: int, addresses: Sequence[int], size: int) -> list[int]:
    """Return the addresses at which a process has `size` bytes of zeros."""
    buffer, zeros = ctypes.create_string_buffer(size), bytes(size)
    ours = _Iovec(ctypes.addressof(buffer), size)
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    # Both calls release the GIL.
    return [
        address
        for address in addresses
        if libc.process_vm_readv(pid, ours, one, _Iovec(address, size), one, no_flags) == size
        and not libc.memcmp(buffer, zeros, ctypes.c_size_t(size))
    ]


if __name__ == "__main__":
    signal.alarm(TIMEOUT)
    try:
        _drop_from(int(sys.argv[1]), json.loads(sys.argv[2]))
    except OSError as error:
        sys.exit(str(error))
