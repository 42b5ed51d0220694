"""Finding one of this worker's replicas, by a name or by one of its processes."""

from collections.abc import Iterator
from contextlib import contextmanager

from snapfs.errors import NotFoundError, SnapfsError, UsageError
from snapfs.restore import registry
from snapfs.restore.linux import processes
from snapfs.restore.registry import RegistryEntry
from snapfs.settings import Settings


def by_name(settings: Settings, name: str) -> RegistryEntry:
    """Return the one replica that has this id, the start of this id, or this ref."""
    every = registry.every(settings.state)
    refs = name, f"{name}:latest"
    found = (
        [entry for entry in every if entry.ref in refs]
        or [entry for entry in every if name and entry.replica.startswith(name.lower())]
        or [entry for entry in every if entry.ref.partition("@")[0] in refs]
    )
    if not found:
        raise NotFoundError(f"there is no replica {name[:200]}. `snapfs ps` lists them.")
    if len(found) > 1:
        ids = ", ".join(entry.replica for entry in found[:10])
        raise UsageError(f"{name} could mean {len(found)} replicas: {ids}. Give one of these ids.")
    return found[0]


@contextmanager
def running(settings: Settings, name: str) -> Iterator[RegistryEntry]:
    """Yield the running replica that `name` means."""
    entry = by_name(settings, name)
    if entry.state != "running":
        raise SnapfsError(f"replica {entry.replica} isn't running. `snapfs ps` shows its state.")
    yield entry


def by_process(settings: Settings, pid: int) -> RegistryEntry | None:
    """Return the replica that a process is part of."""
    for entry in registry.every(settings.state):
        if entry.guard and entry.is_alive(entry.guard):
            # A cold start's first process is the supervisor's child. Others are below the guard.
            roots = filter(None, (entry.guard[0], entry.pid))
            if any(process.host == pid for root in roots for process in processes.tree(root)):
                return entry
    return None
