"""Storing a file's bytes in the kernel's page cache before they are read, with FUSE_NOTIFY_STORE.

The kernel locks each page that it has sent a read for, and a push waits for that lock in a sleep
that no signal ends. So only worker processes push. If the server did, and was killed in that sleep,
it could never exit, and no other server would take over to answer the read.
"""

import os
import struct
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from snapfs.chunker.ids import Bytes
from snapfs.workers.job import Context, NoWorker
from snapfs.workers.pool import Workers

# <linux/fuse.h>: `fuse_out_header` and `fuse_notify_store_out`.
_NOTICE = struct.Struct("=IiQQQI4x")
_NOTIFY_STORE = 4
# A worker that is killed still finishes its current call, so calls are short.
_CALL_BYTES = 1 << 20


class Pusher:
    def __init__(self, fd: int, workers: Workers, threads: int) -> None:
        """`fd` is the mount's descriptor of /dev/fuse."""
        self._fd, self._workers = fd, workers
        self.threads = threads
        self.pool = ThreadPoolExecutor(threads, "stream")
        self._changed = threading.Condition()
        self._pushing = 0
        self._is_closed = False

    @property
    def is_ready(self) -> bool:
        return self._workers.is_ready and not self._is_closed

    def start(self) -> None:
        self._workers.start()

    def push(self, inode: int, offset: int, parts: Sequence[Bytes]) -> None:
        """Push whole pages, or the last of a file. Raise `NoWorker` if that wasn't done."""
        arena = self._workers.arena
        views = [arena.share(part) for part in parts if part]
        spans = [(arena.offset(view), len(view)) for view in views if view is not None]
        with self._changed:
            if self._is_closed or len(spans) < len(views):
                raise NoWorker
            self._pushing += 1
        try:
            self._workers.offer(job, inode, offset, spans, fds=[self._fd])
        finally:
            with self._changed:
                self._pushing -= 1
                self._changed.notify_all()

    def close(self, timeout: float) -> None:
        """Wait for the pushes that are under way. Reads must still be answered meanwhile."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._pushing, timeout)


def job(context: Context, inode: int, offset: int, spans: list[tuple[int, int]]) -> None:
    for views in _calls([context.memory[at : at + size] for at, size in spans]):
        size = sum(map(len, views))
        header = _NOTICE.pack(_NOTICE.size + size, _NOTIFY_STORE, 0, inode, offset, size)
        os.writev(context.fds[0], [header, *views])
        offset += size


def _calls(views: list[memoryview]) -> Iterator[list[memoryview]]:
    """Cut bytes into calls of exactly `_CALL_BYTES`, apart from the last."""
    call: list[memoryview] = []
    room = _CALL_BYTES
    for view in views:
        while view:
            call.append(view[:room])
            view, room = view[room:], room - len(call[-1])
            if not room:
                yield call
                call, room = [], _CALL_BYTES
    if call:
        yield call
