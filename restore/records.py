"""What a worker remembers of its replicas: a private folder for each, with a record and a log.

Only the supervisor writes a record, and it may be killed at any time. So a reader believes
"running" only while that very process lives: same boot, same pid, same start time.
"""

import json
import os
import time
from contextlib import suppress
from typing import Any, Literal, NotRequired, TypedDict

from snapfs.restore.linux import oom, processes
from snapfs.restore.linux.processes import Identity, identify, still_runs

State = Literal["starting", "running", "exited", "failed"]

SUPERVISOR_KILLED = "its supervisor was killed"

CHECKPOINTS = "checkpoints"  # In the state folder, with a folder for each one under way.
_LAST_WORDS = "last-words"  # In a replica's folder: what its guard made of the supervisor's death.


class Record(TypedDict):
    replica: str
    folder: str
    ref: str
    snapshot: str | None  # The id of what it was started from.
    store: str
    runtime: str
    restored: bool
    created: float
    started: NotRequired[float]  # When it began to count as running.
    state: State
    pid: int  # Of the workload on the host. 0 until it runs.
    status: int | None  # Its exit status, as a shell gives it.
    reason: str | None  # Why snapfs ended it.
    filled_bytes: int
    lazy_bytes: int
    boot: str
    supervisor: Identity
    guard: NotRequired[Identity]
    oom: NotRequired[oom.Tally]  # Absent if an earlier release started it.
    cleaned: bool  # Whether the runtime and the steps have cleaned up.
    description: dict[str, Any]
    notes: dict[str, Any]  # What runtimes and steps must find again, each under its own key.


def create(state: str, ref: str, store: str, runtime: str, restored: bool) -> Record:
    """Make the record of a new replica that this process supervises."""
    replica = os.urandom(6).hex()
    record = Record(
        replica=replica,
        folder=os.path.join(private_folder(state, "replicas"), replica),
        ref=ref,
        snapshot=None,
        store=store,
        runtime=runtime,
        restored=restored,
        created=time.time(),
        state="starting",
        pid=0,
        status=None,
        reason=None,
        filled_bytes=0,
        lazy_bytes=0,
        boot=processes.boot_id(),
        supervisor=identify(os.getpid()),
        oom=oom.begin(),
        cleaned=False,
        description={},
        notes={},
    )
    os.mkdir(record["folder"], 0o700)
    save(record)
    return record


def save(record: Record) -> None:
    path = os.path.join(record["folder"], "record.json")
    with open(path + ".new", "w", encoding="ascii") as file:
        file.write(json.dumps(record))
    os.replace(path + ".new", path)


def load(folder: str) -> Record | None:
    """Return a record as things stand now, or None if the folder holds none."""
    record = _read(folder)
    if record is None or alive(record, record["supervisor"]):
        return record
    record = _read(folder)  # The supervisor may have had a last word since.
    if record is not None and record["state"] in ("starting", "running"):
        rebooted = record["boot"] != processes.boot_id()
        record["state"] = "failed"
        record["reason"] = "the machine restarted" if rebooted else why_lost(folder)
    return record


def why_lost(folder: str) -> str:
    """Return the reason for a replica whose supervisor has died."""
    path = os.path.join(folder, _LAST_WORDS)
    with suppress(OSError), open(path, encoding="ascii", errors="replace") as file:
        if reason := file.read():
            return reason
    record = _read(folder)
    if record and "oom" in record and oom.has_unseen_kill(record["oom"]):
        return f"{SUPERVISOR_KILLED} {oom.FOR_MEMORY}"
    return SUPERVISOR_KILLED


def note_lost_supervisor(folder: str) -> str:
    """Return why a supervisor has just died, and keep that: later kills must not change it."""
    reason = why_lost(folder)
    with suppress(OSError), open(os.path.join(folder, _LAST_WORDS), "w", encoding="ascii") as file:
        file.write(reason)
    return reason


def every(state: str) -> list[Record]:
    """Return this worker's replicas, oldest first."""
    parent = os.path.join(state, "replicas")
    found = (load(os.path.join(parent, name)) for name in processes.listing(parent))
    return sorted(filter(None, found), key=lambda record: record["created"])


def remove(record: Record) -> None:
    remove_folder(record["folder"])


def remove_unreadable(state: str) -> None:
    """Remove the folders whose record a power cut has taken. A new one has none yet, and stays."""
    parent = os.path.join(state, "replicas")
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    for folder in (os.path.join(parent, name) for name in processes.listing(parent)):
        with suppress(FileNotFoundError):
            if _read(folder) is None and os.stat(folder).st_mtime < booted:
                remove_folder(folder)


def remove_folder(path: str) -> None:
    import shutil  # Slow to load, and never needed before a start is over.

    shutil.rmtree(path, ignore_errors=True)


def alive(record: Record, who: Identity) -> bool:
    return record["boot"] == processes.boot_id() and still_runs(who)


def private_folder(state: str, name: str) -> str:
    path = os.path.join(state, name)
    os.makedirs(path, 0o700, exist_ok=True)
    return path


def _read(folder: str) -> Record | None:
    try:
        with open(os.path.join(folder, "record.json"), "rb") as file:
            record: Record = json.load(file)
    except (FileNotFoundError, NotADirectoryError, ValueError):  # A power cut can leave it empty.
        return None
    return record
