"""Finding one of this worker's replicas or services, by a name or by one of its processes."""

from collections.abc import Iterator
from contextlib import contextmanager

from snapfs.errors import NotFoundError, SnapfsError, UsageError
from snapfs.restore import registry
from snapfs.restore.linux import processes
from snapfs.restore.registry import RegistryEntry
from snapfs.settings import Settings


def by_name(settings: Settings, name: str) -> RegistryEntry:
    """Return the one replica or service that has this name, id, start of an id, or ref."""
    return all_by_name(settings, name)[0]


def all_by_name(settings: Settings, name: str) -> list[RegistryEntry]:
    """Do as `by_name`, and add the other versions of a service that is being replaced."""
    every = registry.every(settings.state)
    if versions := [entry for entry in every if entry.name == name]:
        return sorted(versions, key=lambda entry: entry.has_ended or entry.state == "draining")
    refs, listed = (name, f"{name}:latest"), outermost(every)
    found = (
        [entry for entry in listed if entry.ref in refs]
        or [entry for entry in every if name and entry.replica.startswith(name.lower())]
        or [entry for entry in listed if entry.ref.partition("@")[0] in refs]
    )
    if not found:
        raise NotFoundError(f"there is no replica {name[:200]}. `snapfs ps` lists them.")
    if len(found) > 1:
        ids = ", ".join(entry.replica for entry in found[:10])
        raise UsageError(f"{name} could mean {len(found)} replicas: {ids}. Give one of these ids.")
    return found


def outermost(entries: list[RegistryEntry]) -> list[RegistryEntry]:
    """Leave out the replicas for which their service stands."""
    ids = {entry.replica for entry in entries}
    return [entry for entry in entries if entry.service not in ids]


def members(settings: Settings, service: RegistryEntry) -> list[RegistryEntry]:
    every = registry.every(settings.state) if service.replicas else []
    return [entry for entry in every if entry.service == service.replica]


@contextmanager
def running(settings: Settings, name: str) -> Iterator[RegistryEntry]:
    """Yield a running replica that `name` means. A service is kept awake while the block runs."""
    entry = by_name(settings, name)
    with awake(settings, entry) as found:
        if found.state != "running":
            raise SnapfsError(
                f"replica {entry.replica} isn't running. `snapfs ps` shows its state."
            )
        yield found


@contextmanager
def awake(settings: Settings, entry: RegistryEntry) -> Iterator[RegistryEntry]:
    """Yield a replica as it is, or wake a service and yield one of its replicas."""
    service = registry.by_id(settings.state, entry.service) if entry.service else entry
    if not (service and service.replicas) or service.has_ended:
        yield entry
        return
    from snapfs.replicas import control

    with control.open_request(service, "wake"):
        yield next((one for one in members(settings, entry) if one.state == "running"), entry)


def by_process(settings: Settings, pid: int) -> RegistryEntry | None:
    """Return the replica that a process is part of."""
    for entry in registry.every(settings.state):
        if entry.guard and entry.is_alive(entry.guard):
            # A cold start's first process is the supervisor's child. Others are below the guard.
            roots = filter(None, (entry.guard[0], entry.pid))
            if any(process.host == pid for root in roots for process in processes.tree(root)):
                return entry
    return None
