"""`snapfs logs`: reading a replica's log, across the rotations that its supervisor makes."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO

from snapfs.restore import log
from snapfs.restore.registry import RegistryEntry

FOLLOW_INTERVAL = 0.1
_BLOCK = 1 << 16


def read(entry: RegistryEntry, follow: bool, tail: int | None = None) -> Iterator[bytes]:
    """Yield the log from its start, or from where its last `tail` lines begin."""
    older, current = log.paths(entry.log_folder)
    with ExitStack() as stack, suppress(FileNotFoundError):
        parts: list[BinaryIO] = []
        with suppress(FileNotFoundError):
            parts.append(stack.enter_context(open(older, "rb", buffering=0)))
        parts.append(stack.enter_context(open(current, "rb", buffering=0)))
        if tail is not None:
            _seek_last_lines(parts, tail)
        while True:
            more = follow and entry.is_alive(entry.supervisor)
            rotated = more and _is_replaced(parts[-1].fileno(), current)
            for part in parts:
                while block := part.read(_BLOCK):
                    yield block
            if not more:
                return
            if rotated:
                stack.close()
                parts = [stack.enter_context(open(current, "rb", buffering=0))]
            else:
                time.sleep(FOLLOW_INTERVAL)


def _seek_last_lines(parts: list[BinaryIO], count: int) -> None:
    """Read backwards from the end. A last line counts whether or not it has its newline."""
    is_last_block = True
    for part in reversed(parts):
        end = part.seek(0, os.SEEK_END)
        while end and count:
            start = part.seek(max(end - _BLOCK, 0))
            block = os.pread(part.fileno(), end - start - is_last_block, start)
            before, *lines = block.rsplit(b"\n", min(count, _BLOCK))
            count, end, is_last_block = count - len(lines), start, False
            if not count:
                part.seek(start + len(before) + 1)


def _is_replaced(fd: int, path: str) -> bool:
    try:
        return not os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False
