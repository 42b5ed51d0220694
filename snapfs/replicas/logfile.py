"""`snapfs logs`: reading a replica's log, across the rotations that its supervisor makes."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from snapfs.restore import output
from snapfs.restore.registry import RegistryEntry

FOLLOW_INTERVAL = 0.1
_BLOCK = 1 << 16


def read(entry: RegistryEntry, follow: bool) -> Iterator[bytes]:
    older, current = output.log_paths(entry.folder)
    with suppress(FileNotFoundError), open(older, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(_BLOCK), b"")
    with suppress(FileNotFoundError):
        while True:
            with open(current, "rb", buffering=0) as file:
                while True:
                    more = follow and entry.is_alive(entry.supervisor)
                    rotated = more and _is_replaced(file.fileno(), current)
                    yield from iter(lambda: file.read(_BLOCK), b"")
                    if not more:
                        return
                    if rotated:
                        break
                    time.sleep(FOLLOW_INTERVAL)


def _is_replaced(fd: int, path: str) -> bool:
    try:
        return not os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False
