"""Marks OpenSSL's generators for reseeding at a checkpoint, in the images and in the original."""

import logging
import os
from collections import defaultdict
from contextlib import suppress
from functools import partial

from snapfs.restore import parallel
from snapfs.restore.dump import Dump
from snapfs.restore.steps.reseed.memory import DumpedMemory
from snapfs.restore.steps.reseed.openssl import NO_PID, Generator

log = logging.getLogger(__name__)

# A block of this size is still in the CPU's cache when it is searched.
BLOCK = 1 << 20
# The workload is frozen during the search, and one thread can't use all of the memory's bandwidth.
THREADS = 4


def mark(dump: Dump, memory: DumpedMemory) -> dict[int, list[Generator]]:
    """Mark all generators, and return them by `Process.own`. The workload must be frozen."""
    path = partial(os.path.join, dump.images)

    def search(block: tuple[str, int]) -> None:
        for generator in memory.generators(*block, memory.read(*block, BLOCK)):
            hits.append((block[0], generator))

    hits: list[tuple[str, Generator]] = []
    sizes = {name: os.path.getsize(path(name)) for name in memory.owners}
    blocks = ((name, at) for name, size in sizes.items() for at in range(0, size, BLOCK))
    parallel.each("reseed", THREADS, blocks, search)
    found = defaultdict(list)
    for name, generator in hits:
        with open(path(name), "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), NO_PID, generator.offset)
        found[memory.owners[name]].append(generator)
    for process in dump.processes():
        if offsets := [generator.offset for generator in found.get(process.own, ())]:
            _mark_original(process.host, list(memory.addresses(process.own, offsets)))
    return found


def _mark_original(pid: int, addresses: list[int]) -> None:
    """Make the process that was dumped reseed too.

    Otherwise, anyone who can read the snapshot could work out the keys that it makes next.
    """
    try:
        with (
            suppress(FileNotFoundError, ProcessLookupError),
            open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory,
        ):
            for address in addresses:
                os.pwrite(memory.fileno(), NO_PID, address)
    except OSError as error:
        log.warning(
            "can't reseed OpenSSL in process %d itself: %s. Its replicas are reseeded, but a "
            "reader of the snapshot can predict the keys that it makes next. Restart it.",
            pid,
            error.strerror,
        )
