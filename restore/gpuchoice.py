"""Which of the worker's GPUs `--gpus` names.

The choice is made once for each start. The checks, the driver's moves and the container's device
nodes all follow it, so they can't disagree. A GPU has an index in `nvidia-smi`, a UUID and perhaps
a CDI name, and the choice turns each of these into the minor number of its device node.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from snapfs.gpu import devices
from snapfs.gpu.devices import Device, Inventory
from snapfs.gpu.errors import GpuError
from snapfs.restore import cdi
from snapfs.restore.description import Json
from snapfs.restore.errors import RestoreError


class GpuChoice(NamedTuple):
    wanted: str  # As --gpus gave it.
    is_all: bool
    minors: set[int] | None  # None stands for every GPU of the worker.
    edits: list[Json]  # What CDI adds to the container. This is empty without a specification.

    def among(self, present: Sequence[Device]) -> list[Device]:
        return [gpu for gpu in present if self.minors is None or gpu["minor"] in self.minors]


def choose(wanted: str, inventory: Callable[[], Inventory]) -> GpuChoice:
    """Resolve a comma-separated list of names. `inventory` is slow, so "all" doesn't call it."""
    names = [name.strip().removeprefix(f"{cdi.KIND}=") for name in wanted.split(",")]
    specified = cdi.devices()
    minors: set[int] = set()
    if is_all := "all" in names:
        entries = ["all"] if "all" in specified else list(specified)
    else:
        try:
            present = inventory()["devices"]
        except GpuError as error:
            if not specified:
                raise RestoreError(f"the container needs a GPU, and {error}") from error
            present = []  # A specification also serves a driver that is not on the loader's path.
        entries = []
        for name in names:
            if gpu := _named(name, present):
                minors.add(gpu["minor"])
                entries += [_entry(name, gpu, specified)] if specified else []
            elif name in specified:
                entries.append(name)
            else:
                known = dict.fromkeys([*(str(gpu["index"]) for gpu in present), *specified, "all"])
                raise RestoreError(
                    f"this worker has no GPU {name!r}. Give --gpus one of: {', '.join(known)}."
                )
    edits: list[Json] = []
    for entry in entries:
        edits += [item for item in specified[entry] if item not in edits]
    return GpuChoice(wanted, is_all, minors | cdi.minors(edits) or None, edits)


def _named(name: str, present: Sequence[Device]) -> Device | None:
    uuids = devices.select(present, name)
    if len(uuids) > 1:
        raise RestoreError(f"{name!r} begins the UUIDs of several GPUs. Give --gpus more of it.")
    return next((gpu for gpu in present if gpu["uuid"] in uuids), None)


def _entry(name: str, gpu: Device, specified: Mapping[str, list[Json]]) -> str:
    """Find a GPU in CDI by its device node, since the indices there may be out of date."""
    fits = [entry for entry, edits in specified.items() if cdi.is_whole_gpu(edits, gpu["minor"])]
    if not fits:
        raise RestoreError(
            f"GPU {name} is /dev/nvidia{gpu['minor']}, which the CDI specification doesn't offer. "
            "Make the specification again (`nvidia-ctk cdi generate`)."
        )
    return name if name in fits else fits[0]
