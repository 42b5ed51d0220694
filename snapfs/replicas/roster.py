"""This worker's replicas: finding one, reading its log, and ending it whatever state it is in."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress

from snapfs.errors import NotFoundError, SnapfsError, UsageError
from snapfs.restore import control, output, records
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes, syscalls
from snapfs.restore.linux.processes import Identity
from snapfs.restore.records import Record
from snapfs.settings import Settings

# What a supervisor gets for its clean-up, hooks aside. Freeing much memory takes seconds.
CLEAN_UP_TIMEOUT = 30.0
# A supervisor that is alive takes a request at once.
ANSWER_TIMEOUT = 5.0
FOLLOW_INTERVAL = 0.1
_BLOCK = 1 << 16


def find(settings: Settings, name: str) -> Record:
    """Return the one replica that has this id, the start of this id, or this ref."""
    every = records.every(settings.state)
    refs = name, f"{name}:latest"
    found = (
        [record for record in every if record["ref"] in refs]
        or [record for record in every if name and record["replica"].startswith(name.lower())]
        or [record for record in every if record["ref"].partition("@")[0] in refs]
    )
    if not found:
        raise NotFoundError(f"there is no replica {name[:200]}. `snapfs ps` lists them.")
    if len(found) > 1:
        ids = ", ".join(record["replica"] for record in found[:10])
        raise UsageError(f"{name} could mean {len(found)} replicas: {ids}. Give one of these ids.")
    return found[0]


def around(settings: Settings, pid: int) -> Record | None:
    """Return the replica that a process is part of."""
    guards = {
        record["guard"][0]: record
        for record in records.every(settings.state)
        if "guard" in record and records.alive(record, record["guard"])
    }
    # A cold start's first process is the supervisor's child, and all others are below the guard.
    for guard, record in guards.items():
        members = processes.tree(guard) + (processes.tree(record["pid"]) if record["pid"] else [])
        if any(process.host == pid for process in members):
            return record
    return None


def read_log(record: Record, follow: bool) -> Iterator[bytes]:
    older, current = output.log_paths(record["folder"])
    with suppress(FileNotFoundError), open(older, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(_BLOCK), b"")
    with suppress(FileNotFoundError):
        while True:
            with open(current, "rb", buffering=0) as file:
                while True:
                    more = follow and records.alive(record, record["supervisor"])
                    rotated = more and _replaced(file.fileno(), current)
                    yield from iter(lambda: file.read(_BLOCK), b"")
                    if not more:
                        return
                    if rotated:
                        break
                    time.sleep(FOLLOW_INTERVAL)


def stop(settings: Settings, record: Record, grace: float) -> Record:
    """End a replica, clear all that is left of it, and return its last record."""
    patience = 0.0
    with suppress(RestoreError):
        control.ask(record, "stop", timeout=ANSWER_TIMEOUT, grace=grace)
        patience = grace + CLEAN_UP_TIMEOUT + settings.hook_deadline
    if not _ended(record, record["supervisor"], patience):
        _kill(record, record["supervisor"])
    if "guard" in record:
        _kill(record, record["guard"])
    record = records.load(record["folder"]) or record
    if not record["cleaned"] and os.path.exists(record["folder"]):
        from snapfs.replicas import parts
        from snapfs.restore.supervisor import clean

        clean(record, parts.runtime(record["runtime"], settings), parts.steps(settings))
    records.remove(record)
    records.remove_unreadable(settings.state)
    return record


def _replaced(fd: int, path: str) -> bool:
    try:
        return not os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def _kill(record: Record, who: Identity) -> None:
    if not _ended(record, who, CLEAN_UP_TIMEOUT, signal.SIGKILL):
        raise SnapfsError(
            f"process {who[0]} of replica {record['replica']} is stuck in the kernel. "
            "Look at `dmesg`, and run `snapfs stop` again later."
        )


def _ended(record: Record, who: Identity, timeout: float, send: int = 0) -> bool:
    try:
        pidfd = syscalls.pidfd_open(who[0])
    except OSError:  # It is gone, or the number now belongs to a thread.
        return not records.alive(record, who)
    try:
        # Only once it is open: from here on the descriptor can't come to mean another process.
        if not records.alive(record, who):
            return True
        with suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(pidfd, send)
        return bool(syscalls.readable([pidfd], min(timeout, 86_400)))
    finally:
        os.close(pidfd)
