"""Serving a long sequential read from all cores.

The server's one thread can answer about 1 GB/s of the kernel's reads. So ahead of a long sequential
reader, blocks of the file are pushed into the page cache, and the reader finds them there without
asking. To still learn how far the reader has come, the stream leaves out one page now and then.

A reader that catches up would go on with ordinary reads, which take the time that the server needs
to plan the next blocks. So its read is held for a moment, until the rest of its block is pushed.
"""

import mmap
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from snapfs.chunker.ids import Bytes
from snapfs.errors import SnapfsError
from snapfs.mount.push import Pusher
from snapfs.reader import File, NotReady
from snapfs.reader.ahead import SLACK, ReadAhead
from snapfs.workers.job import NoWorker

BLOCK = 8 << 20
# A run this long becomes a stream. Its window is this many times the run so far.
START, GROWTH = 4 << 20, 8
# Workers start when a run is this long and the file has this much left, to be up in time.
EXPECT_AFTER, EXPECT_LEFT = 2 << 20, 256 << 20
# One in this many blocks lacks its first page.
MARKER_STEP = 4
# The longest time for which the reads of one block are held, in seconds.
HOLD = 0.1
# If this many bytes are asked for although they were pushed, the reader bypasses the page cache or
# the kernel is short of memory. Pushing then ends for this opening of the file.
MAX_WASTED = 4 << 20


class _Block:
    def __init__(self, number: int) -> None:
        self.start = number * BLOCK
        self.push_from = self.start + (0 if number % MARKER_STEP else mmap.PAGESIZE)
        self.is_fixed = False  # Once the push begins, `push_from` can't change.
        self.held_until: float | None = None
        self.pushed: Future[bool] = Future()


class ReadStream:
    """Follows the reads of one open file."""

    def __init__(self, file: File, inode: int, pusher: Pusher | None) -> None:
        self._file, self._inode, self._pusher = file, inode, pusher
        self._ahead = ReadAhead(file)
        self._blocks: dict[int, _Block] = {}  # By number: from the reader's to the window's end.
        self._origin = self._next = self._wasted = 0
        self._lock = threading.Lock()

    def note(self, offset: int, size: int) -> None:
        """Call this once before each read. It raises `NotReady` if the read should be held."""
        number, pusher = offset // BLOCK, self._pusher
        is_within = self._blocks and min(self._blocks) <= number <= self._next
        if not (is_within and pusher and pusher.is_ready):
            self.close()
            self._ahead.note(offset, size)
            # A pushed page is never asked for, so a recording would miss it.
            if not pusher or self._file.snapshot.touched is not None:
                return
            if self._ahead.run >= EXPECT_AFTER and self._file.size - offset >= EXPECT_LEFT:
                pusher.start()
            if self._ahead.run < START or not pusher.is_ready:
                return
            self._origin, self._next = offset - self._ahead.run, number
        self._advance(pusher, offset, size)

    def close(self) -> None:
        """Drop the blocks that haven't begun."""
        for number in list(self._blocks):
            self._blocks.pop(number).pushed.cancel()

    def _advance(self, pusher: Pusher, offset: int, size: int) -> None:
        number = offset // BLOCK
        for passed in [other for other in self._blocks if other < number - 1]:
            self._blocks.pop(passed).pushed.cancel()
        window = min((offset - self._origin) * GROWTH, pusher.threads * BLOCK)
        while self._next * BLOCK < min(offset + max(window, BLOCK), self._file.size):
            self._blocks[self._next] = block = _Block(self._next)
            block.pushed = pusher.pool.submit(self._push, pusher, block)
            self._next += 1
        if (current := self._blocks.get(number)) is None:
            return
        if current.pushed.done():
            if current.pushed.result() and offset >= current.push_from:
                self._wasted += size
            if self._wasted > MAX_WASTED:
                self._pusher = None
            return
        with self._lock:
            if not current.is_fixed:
                # The kernel's own read-ahead is about to lock the pages that follow.
                current.push_from = max(current.push_from, offset + size + SLACK)
        current.held_until = current.held_until or time.monotonic() + HOLD
        # A read of pages that are being pushed must not be held, because the push waits for it.
        if (
            offset + size <= current.push_from
            and (left := current.held_until - time.monotonic()) > 0
        ):
            pushed = current.pushed

            def subscribe(callback: Callable[[], None]) -> None:
                pushed.add_done_callback(lambda _: callback())

            raise NotReady(subscribe, left)

    def _push(self, pusher: Pusher, block: _Block) -> bool:
        """Return whether the block was pushed. If not, the kernel's reads report any error."""
        with suppress(SnapfsError, NoWorker, OSError):
            parts = self._file.read_parts(block.start, BLOCK, "ahead")
            with self._lock:
                block.is_fixed = True
            start = block.push_from + -block.push_from % mmap.PAGESIZE
            if parts := _without_first(parts, start - block.start):
                pusher.push(self._inode, start, parts)
            return True
        return False


def _without_first(parts: list[Bytes], size: int) -> list[Bytes]:
    left: list[Bytes] = []
    for part in parts:
        if size < len(part):
            left.append(memoryview(part)[max(size, 0) :])
        size -= len(part)
    return left
