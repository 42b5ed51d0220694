"""Mounting a snapshot's mapped files, together with the other replicas of it on this worker."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from snapfs.errors import SnapfsError
from snapfs.mount.shared import SharedMount, Ticket
from snapfs.reader import Snapshot
from snapfs.restore import registry
from snapfs.restore.linux import syscalls
from snapfs.restore.replica import Replica

log = logging.getLogger(__name__)

LOCKS = "shared-mounts.lock"  # In the state folder. Only byte ranges of it are locked.
# Replicas that start together look for a mount one at a time, which takes milliseconds. A replica
# waits this many seconds for its turn, in case another one's supervisor is stopped.
TURN_TIMEOUT = 2.0
TURN_INTERVAL = 0.005
_TURN_OFFSET = 1 << 60  # Above the byte of any mount.


@contextmanager
def mounted(state: str, replica: Replica, subtree: bytes, path: str) -> Iterator[None]:
    snapshot, notes = replica.source, replica.entry.notes
    assert isinstance(snapshot, Snapshot)
    with ExitStack() as stack:
        locks = os.open(os.path.join(state, LOCKS), os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, locks)
        with _turn(locks):
            mount = _join(replica, snapshot, path, locks) or SharedMount(
                snapshot, path, locks, None
            )
            stack.enter_context(closing(mount))
            notes.shared_mount = mount.ticket
            replica.save()
        mount.serve_in_turn(subtree, replica.fail)
        try:
            yield
        finally:
            with _turn(locks), suppress(OSError):  # The descriptor's number may be used again.
                notes.shared_mount = None
                replica.save()


def _join(replica: Replica, snapshot: Snapshot, path: str, locks: int) -> SharedMount | None:
    for other in registry.others(replica.entry):
        if other.snapshot == snapshot.id and other.notes.shared_mount:
            number, lock_offset = other.notes.shared_mount
            try:
                if (fd := syscalls.copy_fd(other.supervisor[0], number)) is not None:
                    return SharedMount(snapshot, path, locks, Ticket(fd, lock_offset))
            except (OSError, SnapfsError) as error:
                log.info("can't share the mapped files of replica %s: %s", other.replica, error)
    return None


@contextmanager
def _turn(locks: int) -> Iterator[None]:
    deadline = time.monotonic() + TURN_TIMEOUT
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _TURN_OFFSET)
            break
        except BlockingIOError:
            time.sleep(TURN_INTERVAL)
    try:
        yield
    finally:
        fcntl.lockf(locks, fcntl.LOCK_UN, 1, _TURN_OFFSET)
