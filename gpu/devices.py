"""Describes GPUs, and chooses which of a worker's GPUs replaces each GPU of a snapshot."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TypedDict

from snapfs.gpu.errors import GpuError

# The first driver that can restore a process onto a different GPU from the one it ran on.
MOVING_DRIVER = 580

# The driver takes about a second to restore this much video memory.
LARGE_SHARE = 4 << 30
USE_BLOCKS = (
    "A torch program restores much sooner if it loads its model inside `with app.weights():`, "
    "and allocates its caches inside `with app.scratch():`."
)


class Device(TypedDict):
    uuid: str
    model: str
    index: int  # As `nvidia-smi` shows it.
    minor: int  # The N of /dev/nvidiaN, which often differs from the index.
    free: int  # Bytes of video memory.
    mig: bool
    clients: list[tuple[int, int]]  # Each CUDA process's pid and its bytes of video memory.
    mps_clients: list[int]


class Inventory(TypedDict):
    driver: str
    devices: list[Device]  # In the order of `nvidia-smi`.


class Need(TypedDict):
    """A GPU that a restore must replace, even if the workload kept nothing on it."""

    uuid: str
    model: str
    memory: int


def installed(folder: str = "/proc/driver/nvidia") -> tuple[str, list[str]] | None:
    """Return the driver's version and the GPUs' models, if any, without a call to the driver."""
    try:
        with open(f"{folder}/version", encoding="utf-8") as file:
            version = next(w for w in file.readline().split() if w.replace(".", "").isdigit())
        models = []
        for address in os.listdir(f"{folder}/gpus"):
            with open(f"{folder}/gpus/{address}/information", encoding="utf-8") as file:
                models.append(file.readline().partition(":")[2].strip())
    except (OSError, StopIteration):
        return None
    return version, sorted(models)


def major(driver: str) -> int:
    return int(driver.partition(".")[0])


def select(devices: Sequence[Device], choice: str | None) -> list[str]:
    """Return the UUIDs that a value of CUDA_VISIBLE_DEVICES names: by index, or by a prefix."""
    words = [] if choice is None else [word.strip() for word in choice.split(",")]
    return [
        device["uuid"]
        for device in devices
        if choice is None
        or str(device["index"]) in words
        or any(word.startswith("GPU-") and device["uuid"].startswith(word) for word in words)
    ]


def pair(
    driver: str,
    needs: Sequence[Need],
    worker: Inventory,
    allowed: Collection[str],
    unopened: Sequence[Need] = (),
) -> dict[str, str]:
    """Map the UUID of each GPU of a snapshot to a different one of the worker's, or raise.

    `needs` are the GPUs that the workload had open, and `unopened` are the others that it could
    have opened. The driver moves nothing unless it gets a pair for each of both.

    Only GPUs in `allowed` receive video memory. Each GPU maps to itself where that is possible.
    """
    if driver != worker["driver"]:
        raise GpuError(
            f"the snapshot needs NVIDIA driver {driver}, and this worker has {worker['driver']}. "
            "Restore on a worker with that driver, or make a new snapshot on this one."
        )
    spare = [device for device in worker["devices"] if not device["mig"]]
    if _counted(needs) - _counted(spare):
        mig = len(worker["devices"]) - len(spare)
        raise GpuError(
            f"the snapshot needs {models(needs)}, and this worker has {models(spare)}"
            + (f" apart from {mig} in MIG mode, which the driver can't restore onto" if mig else "")
            + ". Restore on a worker with such GPUs, or make a new snapshot on this one."
        )
    pairs = {}
    # Place the largest need first. Any GPU that fits it also fits the smaller needs, so this greedy
    # order never misses a solution.
    for need in sorted(needs, key=lambda need: -need["memory"]):
        fits = [device for device in spare if device["model"] == need["model"]]
        if major(driver) < MOVING_DRIVER:
            fits = [device for device in fits if device["uuid"] == need["uuid"]]
            if not fits:
                raise GpuError(
                    f"the snapshot needs the same GPU {need['uuid']}, which this worker lacks: "
                    f"driver {driver} can't move a process. Use driver {MOVING_DRIVER} or newer."
                )
        if need["memory"]:
            fits = _with_room(need, [device for device in fits if device["uuid"] in allowed])
        chosen = max(fits, key=lambda device: (device["uuid"] == need["uuid"], device["free"]))
        spare.remove(chosen)
        pairs[need["uuid"]] = chosen["uuid"]
    if major(driver) < MOVING_DRIVER:  # Such a driver takes no pairs.
        return pairs
    left = [device for device in worker["devices"] if device["uuid"] not in pairs.values()]
    if _counted(unopened) - _counted(left):
        raise GpuError(
            f"the snapshot was taken with {models([*needs, *unopened])} in reach, and a replica "
            f"here would have {models(worker['devices'])}. The driver needs a replacement even for "
            "a GPU that the workload didn't use. Restore with as many GPUs, or make a new snapshot "
            "on this worker or in a container that has only the GPUs it uses."
        )
    # The GPUs that can stay go first, so that no other takes their place.
    staying = {device["uuid"] for device in left}
    for need in sorted(unopened, key=lambda need: need["uuid"] not in staying):
        fits = [device for device in left if device["model"] == need["model"]]
        chosen = max(fits, key=lambda device: device["uuid"] == need["uuid"])
        left.remove(chosen)
        pairs[need["uuid"]] = chosen["uuid"]
    return pairs


def besides(needs: Sequence[Need], devices: Sequence[Device]) -> list[Need]:
    """Return the devices that are not among `needs`, each with no video memory."""
    known = {need["uuid"] for need in needs}
    others = (device for device in devices if device["uuid"] not in known)
    return [Need(uuid=device["uuid"], model=device["model"], memory=0) for device in others]


def models(gpus: Sequence[Need] | Sequence[Device]) -> str:
    return " and ".join(f"{count} x {model}" for model, count in _counted(gpus).items()) or "no GPU"


def _counted(gpus: Sequence[Need] | Sequence[Device]) -> Counter[str]:
    return Counter(gpu["model"] for gpu in gpus)


def _with_room(need: Need, devices: Sequence[Device]) -> list[Device]:
    if not devices:
        raise GpuError(
            f"the snapshot needs one more {need['model']} than were chosen. "
            "Name more GPUs in CUDA_VISIBLE_DEVICES, or in --gpus for a container."
        )
    most = max(device["free"] for device in devices)
    if most < need["memory"]:
        raise GpuError(
            f"the snapshot needs {need['memory'] >> 20} MiB of free video memory on a "
            f"{need['model']}, and this worker has {most >> 20} MiB. "
            "Stop another workload: `nvidia-smi` lists them."
        )
    return [device for device in devices if device["free"] >= need["memory"]]
