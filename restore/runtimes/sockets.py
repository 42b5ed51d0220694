"""What a checkpoint and a restore do about a workload's sockets, for processes and runc alike."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from snapfs.restore.criu import images, ports, udp, unix
from snapfs.restore.dump import Dump
from snapfs.restore.linux import sockets
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Locate

log = logging.getLogger(__name__)


def dump_flags(dump: Dump) -> list[str]:
    """Return the flags that let CRIU dump the workload's Unix sockets without their peers.

    A flag has no effect on a socket whose peer is in the dump.
    """
    return [f"--external=unix[{inode}]" for inode in _held(dump)]


def detach(dump: Dump) -> None:
    """Edit the frozen workload's images: see `unix.detach`."""
    held = _held(dump)

    def new_name(inode: int, bound: bytes) -> bytes | None:
        path = _present_path(*held[inode], os.fsdecode(bound)) if inode in held else None
        return os.fsencode(path) if path else None

    unix.detach(dump.images, new_name)


@contextmanager
def adapted(replica: Replica, files: list[images.OpenFile], locate: Locate) -> Iterator[None]:
    """Fit the staged sockets to this worker, and hold their ports while the block restores them."""

    def is_there(name: bytes) -> bool:
        address = name if name.startswith(b"\0") else locate(name.partition(b"\0")[0])
        return address is not None and unix.takes_datagrams(address)

    with ports.reserved(replica.images, replica.inside, files), ExitStack() as claims:
        if any(unix.is_outside(file) or udp.is_connected(file) for file in files):
            staged = images.files(replica.images)  # The standard streams have changed since.
            edited = replica.inside.call(
                lambda: udp.rebind(unix.keep_peers(staged, is_there), claims)
            )
            images.write_files(replica.images, edited)
        yield


def _held(dump: Dump) -> dict[int, tuple[int, int]]:
    return sockets.unix_sockets(process.host for process in dump.processes())


def _present_path(pid: int, fd: int, bound: str) -> str | None:
    """Return the path of a socket's file, unless that is still `bound` or it has none."""
    try:
        last, status = sockets.bound_file(pid, fd)
    except OSError:
        return None
    root = f"/proc/{pid}/root"

    def candidates() -> Iterator[str]:
        yield from (bound, last)
        # The kernel doesn't know a file's other links. A program that links a socket to its public
        # name does so in the same folder, or from a private folder just below that.
        folder = os.path.dirname(last)
        for place in (folder, os.path.dirname(folder)):
            with suppress(OSError):
                yield from (os.path.join(place, name) for name in sorted(os.listdir(root + place)))

    if not status.st_nlink:
        return None
    for path in candidates():
        with suppress(OSError):
            if os.path.samestat(os.lstat(root + path), status):
                return None if path == bound else path
    log.warning(
        "the socket that was bound to %s has another name now, which snapfs can't find, so a "
        "replica's socket has none. Rename the socket instead of linking it.",
        bound,
    )
    return None
