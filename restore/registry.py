"""The registry of a worker's replicas and services: a private folder for each, with its entry.

Only the supervisor writes an entry, and it may be killed at any time. So a reader believes
"running" only while that very process lives: same boot, same pid, same start time.
"""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import msgspec

from snapfs.restore.description import ContainerSettings, Description
from snapfs.restore.linux import deadlines, processes
from snapfs.restore.linux.oom import FOR_MEMORY, Tally, has_unseen_kill, new_tally
from snapfs.restore.linux.processes import Identity

SUPERVISOR_KILLED = "its supervisor was killed"

# Only a service sleeps, restarts, or drains its last requests after it has been replaced.
State = Literal["starting", "running", "sleeping", "restarting", "draining", "exited", "failed"]

CHECKPOINTS = "checkpoints"  # In the state folder, with a folder for each one under way.

# A turn usually takes milliseconds. A replica waits this many seconds for one, and then goes on
# without, in case another one's supervisor is stopped.
TURN_TIMEOUT = 5.0
TURN_INTERVAL = 0.005

# These files are in a replica's folder. A replica outlives an upgrade, so their names stay.
_ENTRY = "record.json"
_LOSS_REASON = "last-words"  # Why the supervisor died, as its guard saw it.


class Notes(msgspec.Struct, omit_defaults=True):
    """What a later checkpoint or clean-up must find again, possibly in another process."""

    container: ContainerSettings | None = None
    upper: str | None = None  # The folder that holds what a container has written.
    cgroups: list[str] = []  # Where a container's cgroups may be.
    stored: str | None = None  # The id of a cold start's first snapshot.
    pipes: list[int] = []  # The inodes of the pipes that are its standard streams.
    temporary: list[str] = []  # The temporary files that the workload may leave behind.
    private: list[str] = []  # Those of which it has a private copy, since another has their name.
    mountpoints: list[str] = []  # The empty folders that were made on the host for its mounts.
    # The descriptor and the lock of the mount that serves its mapped files, for other replicas.
    shared_mount: tuple[int, int] | None = None
    # For a container engine's container: the process that holds copies of its userfaultfds.
    holder: Identity | None = None


class RegistryEntry(msgspec.Struct, kw_only=True):
    replica: str
    folder: str
    ref: str
    snapshot: str | None = None  # The id of what it was started from.
    store: str
    runtime: str
    restored: bool
    created: float
    state: State = "starting"
    pid: int = 0  # Of the workload on the host. 0 until it runs.
    status: int | None = None  # Its exit status, as a shell gives it.
    reason: str | None = None  # Why snapfs ended it.
    filled_bytes: int = 0
    lazy_bytes: int = 0
    boot: str
    supervisor: Identity
    guard: Identity | None = None
    oom: Tally | None = None  # None if an earlier release started the replica.
    cleaned: bool = False  # Whether the runtime and the steps have cleaned up.
    description: Description = msgspec.field(default_factory=Description)
    notes: Notes = msgspec.field(default_factory=Notes)
    service: str | None = None  # The id of the service that this replica is part of.
    ports: list[str] = []  # Where a service or the server of `serve` listens.
    # The rest is for a service, whose own process stands in `supervisor`.
    replicas: int = 0  # How many it runs while it is awake.
    name: str | None = None
    restarts: int = 0

    @property
    def has_ended(self) -> bool:
        return self.state in ("exited", "failed")

    @property
    def log_folder(self) -> str:
        """A service's replicas all write to its log, which outlasts them."""
        return os.path.join(os.path.dirname(self.folder), self.service or self.replica)

    def is_alive(self, who: Identity) -> bool:
        """Tell whether this replica's supervisor or guard still runs."""
        return self.boot == processes.boot_id() and processes.still_runs(who)

    def daemons(self) -> list[int]:
        """Return the workload's orphans. A container has none, since its workload is the init."""
        if self.runtime != "criu" or self.guard is None:
            return []
        orphans = processes.children(self.guard[0])
        return [pid for pid in orphans if pid != self.pid and processes.started(pid) is not None]

    def watchdog(self) -> deadlines.Watchdog:
        """Watch the supervisor. In every release, it wakes several times a second."""
        name = f"the supervisor of replica {self.replica}"
        return deadlines.Watchdog(name, lambda: [self.supervisor[0]])


def create(
    state: str, ref: str, store: str, runtime: str, restored: bool, **more: Any
) -> RegistryEntry:
    """Register a new replica that this process supervises. `more` are other fields of its entry."""
    replica = os.urandom(6).hex()
    entry = RegistryEntry(
        replica=replica,
        folder=os.path.join(private_folder(state, "replicas"), replica),
        ref=ref,
        store=store,
        runtime=runtime,
        restored=restored,
        created=time.time(),
        boot=processes.boot_id(),
        supervisor=processes.identify(os.getpid()),
        oom=new_tally(),
        **more,
    )
    os.mkdir(entry.folder, 0o700)
    save(entry)
    return entry


def save(entry: RegistryEntry) -> None:
    path = os.path.join(entry.folder, _ENTRY)
    with open(path + ".new", "w", encoding="ascii") as file:
        # msgspec's own JSON encoder refuses paths that are not valid UTF-8.
        file.write(json.dumps(msgspec.to_builtins(entry)))
    os.replace(path + ".new", path)


def load(folder: str) -> RegistryEntry | None:
    """Return an entry as things stand now, or None if the folder holds none."""
    entry = _read(folder)
    if entry is None or entry.is_alive(entry.supervisor):
        return entry
    entry = _read(folder)  # The supervisor may have saved it once more before it exited.
    if entry is not None and not entry.has_ended:
        rebooted = entry.boot != processes.boot_id()
        entry.state = "failed"
        entry.reason = "the machine restarted" if rebooted else why_lost(folder)
    return entry


def by_id(state: str, replica: str) -> RegistryEntry | None:
    return load(os.path.join(state, "replicas", replica))


def why_lost(folder: str) -> str:
    """Return the reason for a replica whose supervisor has died."""
    path = os.path.join(folder, _LOSS_REASON)
    with suppress(OSError), open(path, encoding="ascii", errors="replace") as file:
        if reason := file.read():
            return reason
    entry = _read(folder)
    if entry and entry.oom and has_unseen_kill(entry.oom):
        return f"{SUPERVISOR_KILLED} {FOR_MEMORY}"
    return SUPERVISOR_KILLED


def note_lost_supervisor(folder: str) -> str:
    """Return why a supervisor has just died, and save that, so later kills can't change it."""
    reason = why_lost(folder)
    with suppress(OSError), open(os.path.join(folder, _LOSS_REASON), "w", encoding="ascii") as file:
        file.write(reason)
    return reason


def every(state: str) -> list[RegistryEntry]:
    """Return this worker's replicas, oldest first."""
    parent = os.path.join(state, "replicas")
    found = (load(os.path.join(parent, name)) for name in processes.listing(parent))
    return sorted(filter(None, found), key=lambda entry: entry.created)


def others(entry: RegistryEntry, *, ended_too: bool = False) -> list[RegistryEntry]:
    """Return the other replicas on this worker whose supervisors still run, or all of them."""
    found = every(os.path.dirname(os.path.dirname(entry.folder)))
    found = [other for other in found if other.replica != entry.replica]
    return [other for other in found if ended_too or other.is_alive(other.supervisor)]


@contextmanager
def turn(entry: RegistryEntry) -> Iterator[None]:
    """Run a block that looks at what this worker's replicas share, and changes it, on its own."""
    fd = os.open(os.path.dirname(entry.folder), os.O_RDONLY)
    try:
        deadline = time.monotonic() + TURN_TIMEOUT
        while time.monotonic() < deadline:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(TURN_INTERVAL)
        yield
    finally:
        os.close(fd)


def remove(entry: RegistryEntry) -> None:
    remove_folder(entry.folder)


def remove_unreadable(state: str) -> None:
    """Remove the folders whose entry was lost in a power cut.

    A folder that was made since this boot stays, because its entry may be about to be written.
    """
    parent = os.path.join(state, "replicas")
    booted = processes.wall_time_ns()
    for folder in (os.path.join(parent, name) for name in processes.listing(parent)):
        with suppress(FileNotFoundError):
            if _read(folder) is None and os.stat(folder).st_mtime_ns < booted:
                remove_folder(folder)


def remove_folder(path: str) -> None:
    import shutil  # It is slow to load, and no start needs it.

    shutil.rmtree(path, ignore_errors=True)


def private_folder(state: str, name: str) -> str:
    path = os.path.join(state, name)
    os.makedirs(path, 0o700, exist_ok=True)
    return path


def _read(folder: str) -> RegistryEntry | None:
    try:
        with open(os.path.join(folder, _ENTRY), "rb") as file:
            return msgspec.convert(json.load(file), RegistryEntry)
    except (FileNotFoundError, NotADirectoryError, ValueError, msgspec.ValidationError):
        return None  # A power cut can leave the file empty.
