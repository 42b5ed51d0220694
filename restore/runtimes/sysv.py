"""A plain process's System V shared memory, semaphores and message queues.

CRIU dumps these only as a whole IPC namespace that differs from its own, and gives each replica a
new namespace with a copy of them. So a cold start gets a namespace of its own, and all in it is the
workload's. A process that shares snapfs's namespace is dumped by a CRIU in another namespace, if it
has a segment attached. The objects of other programs are then removed from the images.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import IpcDescEntry, IpcEntry, IpcMsg
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes, syscalls

VARIABLE = "SNAPFS_IPC"

_GETPID = 11  # The command of semctl(2) that returns the last process to have changed a semaphore.
_ALIGNMENT = 8  # CRIU pads the data after an entry to a multiple of this.
_CLOCK_LAG = 0.02  # The clock that stamps an object moves only at each tick, of at most 10 ms.


def is_private() -> bool:
    """Tell whether a cold start gets an IPC namespace of its own."""
    if (value := os.environ.get(VARIABLE) or "private") not in ("private", "host"):
        raise RestoreError(f"{VARIABLE} is {value!r}. Set it to private or host.")
    return value == "private"


def uses_hosts_memory(dump: Dump) -> bool:
    """Tell whether the workload has a segment attached in an IPC namespace that isn't its own."""
    is_shared = processes.namespace(dump.pid, "ipc") == processes.namespace("self", "ipc")
    return is_shared and bool(_attached(dump))


def remove_foreign(dump: Dump) -> None:
    """Remove the objects from the frozen workload's images that it shows no sign of using."""
    own = _own_objects([process.host for process in dump.processes()], _attached(dump))
    for name in os.listdir(dump.images):
        if (kind := name.rpartition("-")[0]) in own:
            _keep(dump.images, name, kind, own[kind])


def _own_objects(pids: Iterable[int], attached: set[int]) -> dict[str, set[int]]:
    """Return the ids of the objects that these processes use, for each kind of image."""
    starts = {pid: _start_time(ticks) for pid in pids if (ticks := processes.started(pid))}

    def is_ours(pid: int, when: int) -> bool:
        # An object outlives the process that it names, whose pid may have been reused since.
        return pid in starts and when >= starts[pid]

    shm = list(_table("shm"))
    segments = attached | {row["shmid"] for row in shm if is_ours(row["cpid"], row["ctime"])}
    # Programs commonly give a segment and its semaphores the same key. 0 is IPC_PRIVATE.
    keys = {row["key"] for row in shm if row["shmid"] in segments} - {0}
    return {
        "ipcns-shm": segments,
        "ipcns-sem": {
            row["semid"]
            for row in _table("sem")
            if row["key"] in keys
            or any(is_ours(pid, max(row["otime"], row["ctime"])) for pid in _last_users(row))
        },
        "ipcns-msg": {
            row["msqid"]
            for row in _table("msg")
            if row["key"] in keys
            or is_ours(row["lspid"], row["stime"])
            or is_ours(row["lrpid"], row["rtime"])
        },
    }


def _start_time(ticks: int) -> int:
    """Turn a process's start into whole seconds since 1970, as an object's times are."""
    return int(processes.wall_time_ns(ticks) / 10**9 - _CLOCK_LAG)


def _last_users(row: dict[str, int]) -> Iterator[int]:
    """Yield the pid that last changed each semaphore of a set."""
    return (syscalls.libc.semctl(row["semid"], at, _GETPID) for at in range(row["nsems"]))


def _attached(dump: Dump) -> set[int]:
    """Return the ids of the attached segments. A mapping shows that id as its inode."""
    maps = b"".join(processes.read(f"/proc/{process.host}/maps") for process in dump.processes())
    rows = (line.split() for line in maps.splitlines() if b"/SYSV" in line)
    return {int(row[4]) for row in rows if row[5].startswith(b"/SYSV")}


def _table(kind: str) -> list[dict[str, int]]:
    names, *rows = map(bytes.split, processes.read(f"/proc/sysvipc/{kind}").splitlines())
    return [dict(zip(map(bytes.decode, names), map(int, row), strict=False)) for row in rows]


def _keep(folder: str, name: str, kind: str, ids: Collection[int]) -> None:
    with open(os.path.join(folder, name), "r+b") as file:
        objects = list(_objects(kind, file.read()))
        file.seek(len(images.header(kind)))
        file.writelines(raw for number, raw in objects if number in ids)
        file.truncate()
    for number, _ in objects:
        if kind == "ipcns-shm" and number not in ids:
            with images.reading(folder, pagemap := f"pagemap-shmem-{number}.img") as data:
                pages = images.pages_file_name(next(images.entries("pagemap", data)))
            for unused in (pagemap, pages):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, unused))


def _objects(kind: str, data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the id of each object in an image, and its bytes with the data that follows them."""
    at = images.first_entry(kind, data)
    while at < len(data):
        entry, at = images.entry_at(data, start := at)
        if kind == "ipcns-sem":
            at += _padded(2 * entry.number(IpcEntry.NSEMS))
        for _ in range(entry.number(IpcEntry.QNUM) if kind == "ipcns-msg" else 0):
            message, at = images.entry_at(data, at)
            at += _padded(message.number(IpcMsg.MSIZE))
        yield entry.message(IpcEntry.DESC).number(IpcDescEntry.ID), data[start:at]


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
