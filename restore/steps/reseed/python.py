"""Detects a Python process whose replicas would all draw the same random numbers."""

import os

from snapfs.restore.linux.processes import Process
from snapfs.restore.steps.hooks import workload
from snapfs.restore.steps.reseed.marking import BLOCK
from snapfs.restore.steps.reseed.memory import DumpedMemory

# This is the name of a global in random.py, so it is on the heap once `random` is imported, which
# numpy.random does too. The list of mapped files can't be used instead, because many builds link
# `_random` into the interpreter.
_NAME_IN_RANDOM = b"SG_MAGICCONST\0"


def repeats(images: str, memory: DumpedMemory, process: Process) -> bool:
    """Tell whether a dumped process has loaded `random`, and has no `snapfs.app` to reseed it."""
    if workload.find([process.host]):
        return False
    # Early imports lie at high addresses, so a search from the end skips most of a large process.
    return any(
        _NAME_IN_RANDOM in memory.read(name, offset, BLOCK + len(_NAME_IN_RANDOM))
        for name, owner in memory.owners.items()
        if owner == process.own
        for offset in reversed(range(0, os.path.getsize(os.path.join(images, name)), BLOCK))
    )
