"""The state machine that takes a workload's CUDA processes off their GPUs, and back on.

    running --lock--> locked --checkpoint--> checkpointed
    running <-unlock- locked <---restore---- checkpointed

All processes complete one transition before any starts the next, since they may wait for each other
on the GPU. A call that fails or hangs may or may not have changed its process's state, so `resume`
asks the driver for each state and doesn't rely on earlier results. Processes that can't be resumed
are killed, because a locked process would look alive but never answer a request.
"""

import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from snapfs.gpu import footprint
from snapfs.gpu.devices import Device, Inventory, Need, besides, major
from snapfs.gpu.driver import Driver
from snapfs.gpu.errors import DriverError, EndedError, GpuError

# The first driver with the checkpoint API.
OLDEST_DRIVER = 570
# A CUDA context alone takes hundreds of MiB. So a new mapping that is smaller than this is not GPU
# state, but memory that the workload allocated.
SMALLEST_STATE = 4 << 20


class Suspended(NamedTuple):
    driver: str
    needs: list[Need]
    unopened: list[Need]  # The other GPUs that the processes could have opened.
    # For each pid, the address ranges that now hold the process's video memory.
    state: dict[int, list[footprint.Range]]


def check(driver: Driver, pids: Sequence[int]) -> tuple[Inventory, list[int]]:
    """Return the worker's GPUs and the processes that use CUDA. Raise if one is known to fail."""
    worker = driver.inventory()
    if major(worker["driver"]) < OLDEST_DRIVER:
        raise GpuError(
            f"NVIDIA driver {worker['driver']} can't checkpoint. Use {OLDEST_DRIVER} or newer."
        )
    return worker, [pid for pid in pids if _uses_cuda(driver, pid, _opened(pid, worker["devices"]))]


def suspend(driver: Driver, pids: Sequence[int]) -> Suspended | None:
    """Checkpoint those of the processes that use CUDA, if any do.

    Whether this returns or raises, `resume(driver, driver.watched)` undoes it.
    """
    worker, users = check(driver, pids)
    gpus = {pid: _opened(pid, worker["devices"]) for pid in users}
    for pid in users:
        _lock(driver, pid)
    state = {pid: _checkpoint(driver, pid, gpus[pid]) for pid in users}
    if not users:
        return None
    needs = _needs(gpus, state)
    return Suspended(
        worker["driver"], needs, besides(needs, _in_reach(users, worker["devices"])), state
    )


def resume(
    driver: Driver,
    pids: Sequence[int],
    moves: Mapping[str, str] | None = None,
    arriving: Callable[[], bool] = bool,
    arrived: Callable[[], object] = bool,
) -> None:
    """Make processes run, from whatever state they are in, or kill them all and say why.

    The driver may start to restore while the GPU state is still being fetched. `arriving()` is true
    for as long as that goes on, and `arrived()` waits for its end. No process is unlocked before
    `arrived()` has returned.
    """
    living = list(pids)
    try:
        states = {pid: _state(driver, pid, known=True) for pid in pids}
        living = [pid for pid in pids if states[pid]]
        for pid in living:
            if states[pid] == "checkpointed":
                _restore(driver, pid, moves or {}, arriving)
            elif states[pid] not in ("running", "locked"):
                raise GpuError(f"the driver has left process {pid} in its {states[pid]} state.")
        arrived()
        for pid in living:
            if states[pid] != "running":
                driver.unlock(pid)
    except BaseException as error:
        kill(living)
        if not isinstance(error, GpuError):
            raise
        raise EndedError(
            f"the workload was ended, since its GPU state could not be restored: {_explain(error)}"
        ) from error
    finally:
        driver.watched = []


def kill(pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _state(driver: Driver, pid: int, known: bool = False) -> str | None:
    """Return a process's CUDA state, or None if it has ended or doesn't use CUDA.

    With `known`, the process is known to use CUDA, so a driver that says otherwise is an error.
    """
    try:
        return driver.state(pid)
    except DriverError as error:
        without_cuda = error.code == "CUDA_ERROR_NOT_INITIALIZED" and not known
        if without_cuda or not footprint.mappings(pid):
            return None
        raise


def _opened(pid: int, devices: Sequence[Device]) -> list[Device]:
    names = footprint.devices(pid)
    return [device for device in devices if f"nvidia{device['minor']}" in names]


def _in_reach(pids: Sequence[int], devices: Sequence[Device]) -> list[Device]:
    """Return the GPUs that the driver records in a checkpoint of these processes.

    CUDA_VISIBLE_DEVICES hides none from it, but a container's lack of a device node does.
    """
    folders = [footprint.own_nodes(pid) for pid in pids]
    return [
        device
        for device in devices
        if any(nodes is None or f"nvidia{device['minor']}" in nodes for nodes in folders)
    ]


def _uses_cuda(driver: Driver, pid: int, gpus: Sequence[Device]) -> bool:
    """Return whether a process uses CUDA, and raise if its checkpoint is known to fail.

    No process is locked yet, so a refusal at this point does the workload no harm.
    """
    if any(gpu["mig"] for gpu in gpus):
        raise GpuError(
            f"process {pid} uses a GPU in MIG mode, which the driver can't checkpoint. "
            "Give it a whole GPU."
        )
    if any(pid in gpu["mps_clients"] for gpu in gpus):
        raise GpuError(
            f"process {pid} shares its GPU through MPS, which the driver can't checkpoint. "
            "Start it with no MPS daemon running."
        )
    try:
        state = _state(driver, pid)
    except DriverError as error:
        raise GpuError(f"can't reach process {pid}'s GPU state: {_explain(error)}") from error
    if state is None:
        _require_closed(pid, uses_cuda=False)
    elif state != "running":
        raise GpuError(_already_suspended(pid, state))
    return state is not None


def _lock(driver: Driver, pid: int) -> None:
    driver.watched.append(pid)
    try:
        driver.lock(pid)
    except DriverError as error:
        if error.code == "CUDA_ERROR_ILLEGAL_STATE":
            driver.watched.remove(pid)  # Another program locked it, so we must not unlock it.
            raise GpuError(_already_suspended(pid, "locked")) from error
        raise GpuError(f"can't lock process {pid}'s GPU state: {_explain(error)}") from error


def _checkpoint(driver: Driver, pid: int, gpus: Sequence[Device]) -> list[footprint.Range]:
    before = footprint.mappings(pid)
    try:
        driver.checkpoint(pid)
    except DriverError as error:
        # The driver's error never names the cause. The driver itself maps /dev/nvidia-uvm once for
        # each GPU, so any further mapping of it is managed memory that the workload allocated.
        if sum(mapping.path.endswith("/dev/nvidia-uvm") for mapping in before) > len(gpus):
            cause = (
                f"{error}. It uses managed (UVM) memory, which the driver can't checkpoint: "
                "allocate with cudaMalloc, or free that memory first."
            )
        else:
            cause = _explain(error)
        raise GpuError(f"can't checkpoint process {pid}'s GPU state: {cause}") from error
    _require_closed(pid, uses_cuda=True)
    # The driver adds one mapping for each GPU in use. Any further new mappings are the workload's
    # own memory, and a restore must not hand them to the processes that fetch GPU state.
    used = sum(pid in dict(gpu["clients"]) for gpu in gpus) or len(gpus)
    new = footprint.grown(before, footprint.mappings(pid))[:used]
    return sorted((start, end) for start, end in new if end - start >= SMALLEST_STATE)


def _restore(
    driver: Driver, pid: int, moves: Mapping[str, str], arriving: Callable[[], bool]
) -> None:
    try:
        driver.restore(pid, moves, arriving)
    except DriverError as error:
        if error.code == "CUDA_ERROR_INVALID_VALUE" and list(moves) != list(moves.values()):
            raise GpuError(
                f"{error}. The driver refused to move it to other GPUs. Restore on the GPUs that "
                "it ran on, or make a new snapshot on this worker."
            ) from error
        raise


def _require_closed(pid: int, uses_cuda: bool) -> None:
    """Raise if a process has a GPU device open: CRIU would fail on it without naming the cause."""
    if not (names := footprint.devices(pid)):
        return
    paths = [mapping.path for mapping in footprint.mappings(pid)]
    if not uses_cuda and "nvidia-uvm" in names and any("/libcuda.so" in path for path in paths):
        cause = (
            "It was forked from a process that had started CUDA. "
            "Start it with multiprocessing's spawn method, or end it first."
        )
    else:
        cause = (
            "NVML leaves such descriptors. Call nvmlShutdown() first, "
            "and stop any monitor, such as nvidia-smi, that runs within the workload."
        )
    raise GpuError(f"process {pid} holds /dev/{min(names)} open, which can't be dumped. {cause}")


def _needs(
    gpus: Mapping[int, Sequence[Device]], state: Mapping[int, Sequence[footprint.Range]]
) -> list[Need]:
    needs: dict[str, Need] = {}
    for pid, ranges in state.items():
        used = [dict(gpu["clients"]).get(pid, 0) for gpu in gpus[pid]]
        if used and not any(used):  # Within a container, NVML may name processes by other pids.
            used = [sum(end - start for start, end in ranges) // len(used)] * len(used)
        for gpu, memory in zip(gpus[pid], used, strict=True):
            need = Need(uuid=gpu["uuid"], model=gpu["model"], memory=0)
            needs.setdefault(gpu["uuid"], need)["memory"] += memory
    return list(needs.values())


def _already_suspended(pid: int, state: str) -> str:
    return (
        f"process {pid}'s GPU state is {state} already. Wait for the other checkpoint, "
        f"or resume it: cuda-checkpoint --toggle --pid {pid}"
    )


_SHARED_MEMORY = (
    "The driver can't handle video memory that processes share through CUDA IPC, as NCCL and "
    "torch.multiprocessing do, nor managed (UVM) memory. Release it before the checkpoint."
)
_CAUSES = {
    "CUDA_ERROR_NOT_READY": "Its work on the GPU did not finish in time. Try when it is idle.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Video or host memory ran out. Stop another workload.",
    "CUDA_ERROR_NOT_SUPPORTED": _SHARED_MEMORY,
    "CUDA_ERROR_OPERATING_SYSTEM": _SHARED_MEMORY,
    "CUDA_ERROR_INVALID_VALUE": _SHARED_MEMORY,
}


def _explain(error: GpuError) -> str:
    if not isinstance(error, DriverError):
        return str(error)
    return f"{error}. {_CAUSES.get(error.code, 'Look in `dmesg` for the cause.')}"
