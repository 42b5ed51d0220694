"""`snapfs stop`: ending a replica from outside, whatever state it and its supervisor are in."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress

from snapfs.errors import SnapfsError, UnsupportedError
from snapfs.replicas import control, lookup
from snapfs.replicas.failures import explained
from snapfs.restore import registry
from snapfs.restore.linux import syscalls
from snapfs.restore.linux.processes import Identity
from snapfs.restore.parallel import each
from snapfs.restore.registry import RegistryEntry
from snapfs.settings import Settings

# The time that a supervisor gets for its clean-up, besides hooks. Freeing much memory is slow.
CLEAN_UP_TIMEOUT = 30.0


def stop_named(
    settings: Settings, names: Sequence[str] | None, grace: float
) -> list[RegistryEntry]:
    """Stop the replicas with these names, or all, within one grace period."""
    found, errors = [], []
    for name in names or ():
        try:
            found += lookup.all_by_name(settings, name)
        except SnapfsError as error:
            errors.append(error)
    if names is None:
        found = lookup.outermost(registry.every(settings.state))

    def try_to_stop(entry: RegistryEntry) -> None:
        try:
            with explained():
                last[entry.replica] = stop(settings, entry, grace)
        except SnapfsError as error:
            errors.append(error)

    last = {entry.replica: entry for entry in found}
    each("stop", len(last), list(last.values()), try_to_stop)
    if errors:
        raise type(errors[0])("\n".join(map(str, errors)))
    return list(last.values())


def stop(settings: Settings, entry: RegistryEntry, grace: float) -> RegistryEntry:
    """End a replica or a service, remove all that is left of it, and return its last entry."""
    try:
        control.ask(entry, "stop", grace=grace, timeout=control.ANSWER_TIMEOUT)
        timeout = grace + CLEAN_UP_TIMEOUT + settings.hook_deadline
    except UnsupportedError:  # It is alive, so killing it would take away the workload's grace.
        raise
    except SnapfsError:
        timeout = 0
    if not ends_within(entry, entry.supervisor, timeout):
        _kill(entry, entry.supervisor)
    if entry.guard:
        _kill(entry, entry.guard)
    entry = registry.load(entry.folder) or entry
    for member in lookup.members(settings, entry):  # A service that was killed may leave some.
        stop(settings, member, grace)
    if not entry.cleaned and os.path.exists(entry.folder):
        # These are slow to load, and are needed only after a supervisor has died.
        from snapfs.replicas import components
        from snapfs.replicas.cleanup import clean

        clean(entry, components.runtime(settings, entry.runtime), components.steps(settings))
    registry.remove(entry)
    registry.remove_unreadable(settings.state)
    return entry


def _kill(entry: RegistryEntry, who: Identity) -> None:
    if not ends_within(entry, who, CLEAN_UP_TIMEOUT, signal.SIGKILL):
        raise SnapfsError(
            f"process {who[0]} of replica {entry.replica} is stuck in the kernel. "
            "Look at `dmesg`, and run `snapfs stop` again later."
        )


def ends_within(entry: RegistryEntry, who: Identity, timeout: float, send: int = 0) -> bool:
    try:
        pidfd = syscalls.pidfd_open(who[0])
    except OSError:  # It is gone, or the number now belongs to a thread.
        return not entry.is_alive(who)
    try:
        # The identity is checked after the open, because a pidfd can't move to another process.
        if not entry.is_alive(who):
            return True
        with suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(pidfd, send)
        return bool(syscalls.readable([pidfd], min(timeout, 86_400)))
    finally:
        os.close(pidfd)
