"""Which snapshots the running containers of this node came from, or have stored.

A container's supervisor ends once all memory has arrived, so it can't report the snapshot's use for
as long as the container runs. It leaves a note here, and `snapfs node` reports the use for it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from snapfs.node import notes
from snapfs.restore.linux import processes
from snapfs.settings import Settings


class _Running(msgspec.Struct, kw_only=True):
    boot: str
    process: processes.Identity  # The container's first one.
    store: str
    snapshot: str


def add(settings: Settings, pid: int, snapshot: str) -> None:
    """Note a container's snapshot. A full disk loses the note, but must not fail the container."""
    boot, process = processes.boot_id(), processes.identify(pid)
    with suppress(OSError), _edited(settings) as found:
        found.append(_Running(boot=boot, process=process, store=settings.store, snapshot=snapshot))


def snapshots(settings: Settings) -> set[str]:
    """Return the ids of those in this store."""
    with suppress(OSError), _edited(settings) as found:
        return {each.snapshot for each in found if each.store == settings.store}
    return set()


@contextmanager
def _edited(settings: Settings) -> Iterator[list[_Running]]:
    """Yield the notes of the containers that still run, and forget the others."""
    with notes.edited(os.path.join(settings.state, "containers", "running.json")) as fields:
        noted: list[_Running] = []
        with suppress(msgspec.ValidationError):
            noted = msgspec.convert(fields.get("containers", []), list[_Running])
        boot = processes.boot_id()
        found = [each for each in noted if each.boot == boot and processes.still_runs(each.process)]
        yield found
        fields["containers"] = msgspec.to_builtins(found)
