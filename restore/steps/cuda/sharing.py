"""Finding the copy of shared weights that another replica has on a GPU, and offering our own.

Each supervisor that has a copy, or is loading one, listens on a socket in its replica's folder. It
answers a connection with the copy's descriptors once that is complete. The driver frees the memory
with the last descriptor and mapping, so a copy needs no owner and no clean-up.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from snapfs.restore.errors import StalledError
from snapfs.restore.linux import deadlines, processes, sockets

# The lock is held for a few system calls. If its holder takes this many seconds, it is stopped, and
# going on without the lock can only cost a second copy.
LOCK_SECONDS = 2.0
LOCK_INTERVAL = 0.002


class SharedCopy:
    def __init__(self, folder: str, snapshot: str, number: int, gpu: str) -> None:
        """Name a snapshot's area on one GPU, for the replica that has this `folder`.

        A process could map its copy writable. So different snapshots never share one, even if their
        weights are equal.
        """
        self._folder, self._name = folder, f"w-{snapshot[:24]}-{number}-{gpu}"
        self._listener: socket.socket | None = None
        self._failed: set[str] = set()  # The replicas that gave no answer.

    def exists(self) -> bool:
        if found := self._connect():
            found[1].close()
        return bool(found)

    def claim(self) -> bool:
        """Return whether this replica is to load the copy. If so, others wait for `offer`."""
        with _locked(os.path.dirname(self._folder)):
            if not self.exists():
                self._listener = sockets.listen(self._folder, self._name)
        return bool(self._listener)

    def receive(self, count: int) -> list[int] | None:
        """Wait for another replica's descriptors. Return None if it ends or stalls first."""
        if not (found := self._connect()):
            return None
        (other, holder), fds = found, []
        with holder, suppress(OSError, StalledError):
            pid = holder.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # The first field.
            watchdog = deadlines.Watchdog("another supervisor", lambda: [pid])
            while watchdog.readable(holder.fileno()) and (more := socket.recv_fds(holder, 1, 1)[1]):
                fds += more
        if len(fds) == count:
            return fds
        self._failed.add(other)
        for fd in fds:
            os.close(fd)
        return None

    def offer(self, fds: Sequence[int]) -> None:
        """Give out a complete copy, until this process ends. The descriptors must stay open."""
        listener = self._listener or sockets.listen(self._folder, self._name)

        def serve() -> None:
            while True:
                with suppress(OSError), listener.accept()[0] as client:
                    client.settimeout(LOCK_SECONDS)
                    for fd in fds:
                        socket.send_fds(client, [b"."], [fd])

        threading.Thread(target=serve, name="shared weights", daemon=True).start()

    def _connect(self) -> tuple[str, socket.socket] | None:
        parent = os.path.dirname(self._folder)
        for other in sorted(set(processes.listing(parent)) - self._failed):
            holder = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            with (
                suppress(OSError),
                sockets.address(os.path.join(parent, other), self._name) as path,
            ):
                holder.connect(path)
                return other, holder
            holder.close()
        return None


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    fd, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + LOCK_SECONDS
    try:
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(LOCK_INTERVAL)
        yield
    finally:
        os.close(fd)
