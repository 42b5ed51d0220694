"""One mount that several processes have, each in its own mount namespace, and one of them serves.

The kernel keeps one copy of a FUSE file's pages for each connection. So replicas share the pages
of a mapped file only if they mount the same connection. Each holds its descriptor, and the one
that has a lock answers its requests. When that one ends or is killed, the next gets the lock, and
has the kernel send it the requests that were left unanswered.
"""

import fcntl
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from snapfs.mount import dense
from snapfs.mount.connection import Connection
from snapfs.mount.embedded import filesystem_of
from snapfs.reader import Snapshot

if TYPE_CHECKING:
    from snapfs.mount.loop import RequestLoop

# For files this large in all, a page fault reads more around itself. Each request then costs the
# server's one thread less for each byte, and a sparse reader fetches more than it needs.
LARGE, LARGE_READ_AHEAD = 1 << 30, 1 << 20


class Ticket(NamedTuple):
    """What another process needs in order to join a mount."""

    fd: int  # The connection, as a descriptor of the process that has the ticket.
    lock_offset: int  # The byte of the lock file that the serving process holds.


class SharedMount:
    def __init__(self, snapshot: Snapshot, path: str, locks: int, joining: Ticket | None) -> None:
        """Mount at `path`. The descriptor of `joining` now belongs to this object.

        `locks` is a descriptor of a file that all processes that may share the mount have open.
        """
        self._snapshot, self._locks, self._has_joined = snapshot, locks, bool(joining)
        self._connection = Connection(
            path, snapshot.id, allow_other=True, running=joining.fd if joining else None
        )
        offset = joining.lock_offset if joining else int.from_bytes(os.urandom(7))
        self._lock_offset = offset
        self._changing = threading.Lock()
        self._loop: RequestLoop | None = None
        self._is_closed = False
        self._pool = ThreadPoolExecutor(dense.THREADS, "dense")

    @property
    def ticket(self) -> Ticket | None:
        """None on a kernel before 6.9, where no process could take over from another."""
        if not self._connection.can_resend:
            return None
        return Ticket(self._connection.fd, self._lock_offset)

    def serve_in_turn(self, subtree: bytes, fail: Callable[[str], None]) -> None:
        def serve() -> None:
            try:
                fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, self._lock_offset)
                self._serve(subtree)
            except Exception as error:
                if not self._is_closed:
                    fail(f"its mapped files can't be served: {error}")

        threading.Thread(target=serve, name="shared-mount", daemon=True).start()

    def close(self) -> None:
        """Stop serving and unmount. The caller then closes `locks`, which wakes the next server."""
        with self._changing:
            self._is_closed = True
        try:
            if self._loop:
                self._loop.stop(has_successor=True)
                self._loop.wait()
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._connection.close()

    def _serve(self, subtree: bytes) -> None:
        filesystem = filesystem_of(self._snapshot.reader, self._snapshot, subtree)
        from snapfs.mount.loop import RequestLoop

        filesystem.dense_pool = self._pool
        size = sum(node.entry.size for node in self._snapshot.walk(subtree))
        self._snapshot.expect(size)
        if size >= LARGE:
            self._connection.set_read_ahead(LARGE_READ_AHEAD)
        with self._changing:
            if self._is_closed:
                return
            if self._has_joined:
                self._connection.resend()
            self._loop = RequestLoop(self._connection.fd, filesystem)
        self._loop.wait()
