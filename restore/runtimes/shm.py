"""A plain process's files in /dev/shm, which CRIU leaves out of its dump.

They are memory, so they go into the snapshot, and come back in the replica's own /dev/shm.
"""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from snapfs.restore.criu import causes, staging
from snapfs.restore.description import ShmFile, ShmNode
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.replica import Replica

SHM = "/dev/shm/"

# CRIU makes a hard link with this prefix for an open file whose original name was unlinked, such as
# a named semaphore.
_RELINKED = "link_remap."


def save(dump: Dump, paths: set[str]) -> list[ShmFile]:
    """Add the frozen workload's files in /dev/shm to the dump.

    A replica has a private /dev/shm, so all files there are saved. Any other workload shares
    /dev/shm with the host, so only the files in `paths` are saved.
    """
    import shutil  # It is slow to load, and a restore doesn't need it.

    root = f"/proc/{dump.pid}/root"
    relinked = {path for path in paths if os.path.basename(path).startswith(_RELINKED)}
    saved: list[ShmFile] = []
    try:
        if outside := [path for path in relinked if not path.startswith(SHM)]:
            raise _lost_name(dump, os.path.dirname(min(outside)))
        for names in _inodes(root + SHM):
            if dump.entry or any(SHM + name in paths for name in names):
                folder = dump.trees.setdefault(b"shm", os.path.join(dump.folder, "shm"))
                os.makedirs(folder, 0o700, exist_ok=True)
                shutil.copyfile(root + SHM + names[0], os.path.join(folder, str(len(saved))))
                status = os.stat(root + SHM + names[0])
                owner = status.st_uid, status.st_gid
                saved.append(ShmFile(names=names, mode=stat.S_IMODE(status.st_mode), owner=owner))
    finally:
        for path in relinked:
            with suppress(FileNotFoundError):
                os.unlink(root + path)
    return saved


def note_nodes(dump: Dump, paths: set[str]) -> list[ShmNode]:
    """Return the folders and FIFOs in /dev/shm that the workload's paths need, parents first."""
    names: set[str] = set()
    for path in paths:
        while path.startswith(SHM):
            names.add(path.removeprefix(SHM))
            path = os.path.dirname(path)
    nodes = []
    for name in sorted(names):
        with suppress(FileNotFoundError):
            status = os.lstat(f"/proc/{dump.pid}/root{SHM}{name}")
            if stat.S_ISDIR(status.st_mode) or stat.S_ISFIFO(status.st_mode):
                owner = status.st_uid, status.st_gid
                nodes.append(ShmNode(name=name, mode=status.st_mode, owner=owner))
    return nodes


def restore(replica: Replica, nodes: Sequence[ShmNode], saved: Sequence[ShmFile]) -> None:
    for node in nodes:
        replica.inside.call(partial(_make, node))
    for index, shared in enumerate(saved):
        fd = replica.inside.call(partial(_create, shared))
        try:
            staging.copy(replica.source.open(b"shm/%d" % index), fd)
        finally:
            os.close(fd)


def _lost_name(dump: Dump, folder: str) -> RestoreError:
    """Return the error for a file that CRIU has linked into `folder`, which no replica has."""
    from snapfs.restore.runtimes import obstacles  # A restore doesn't need it.

    found = (item.detail for item in obstacles.find(dump.pid) if item.cause is causes.LOST_NAME)
    vague = f"the workload holds a file in {folder} that was deleted while another name remains"
    return RestoreError(f"{next(found, vague)}. {causes.LOST_NAME.fix}")


def _inodes(top: str) -> Iterable[list[str]]:
    """Return the names of each regular file below `top`, on its filesystem."""
    inodes: dict[int, list[str]] = {}
    device = os.stat(top).st_dev
    for parent, folders, names in os.walk(top):
        # `os.path.ismount` can't be used here: it resolves /proc/PID/root, and so would compare
        # with the host's folder of the same name.
        folders[:] = [name for name in folders if os.lstat(f"{parent}/{name}").st_dev == device]
        for path in (os.path.join(parent, name) for name in sorted(names)):
            with suppress(FileNotFoundError):
                if stat.S_ISREG((status := os.lstat(path)).st_mode) and status.st_dev == device:
                    inodes.setdefault(status.st_ino, []).append(path.removeprefix(top))
    return inodes.values()


def _in_shm(name: str) -> str:
    if not (path := os.path.normpath(SHM + name)).startswith(SHM):
        raise RestoreError(f"the snapshot's description is damaged: {path} is not in {SHM}.")
    return path


def _make(node: ShmNode) -> None:
    path = _in_shm(node.name)
    # The folder already exists if snapfs's state folder is in /dev/shm.
    if not os.path.exists(path):
        (os.mkdir if stat.S_ISDIR(node.mode) else os.mkfifo)(path)
        os.chown(path, *node.owner)
        os.chmod(path, stat.S_IMODE(node.mode))


def _create(shared: ShmFile) -> int:
    first, *others = paths = list(map(_in_shm, shared.names))
    for path in paths:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    fd = os.open(first, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    os.fchown(fd, *shared.owner)
    os.fchmod(fd, shared.mode)
    for path in others:
        os.link(first, path)
    return fd
