"""Mounting a snapshot's mapped files, together with the other replicas of it on this worker."""

import logging
import os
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


@contextmanager
def mounted(state: str, replica: Replica, subtree: bytes, path: str) -> Iterator[None]:
    snapshot, notes = replica.source, replica.entry.notes
    assert isinstance(snapshot, Snapshot)
    with ExitStack() as stack:
        locks = os.open(os.path.join(state, LOCKS), os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, locks)
        with _explained(), registry.turn(replica.entry):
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
            with (
                registry.turn(replica.entry),
                suppress(OSError),
            ):  # The descriptor's number may be used again.
                notes.shared_mount = None
                replica.save()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except SnapfsError as error:
        raise SnapfsError(
            f"the snapshot's mapped files need a mount here: {error} If every worker has those "
            "files, give them to --exclude."
        ) from error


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
