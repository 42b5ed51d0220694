"""The child process that makes the driver's calls: one JSON line in, one JSON line out.

The parent kills this process when it no longer needs it. So if stdin reaches its end, the parent
has died. This process then resumes the CUDA processes that the last request listed as watched,
which would otherwise stay locked, and gives back the memory that they have lent. The modules for
that are imported only then, because a restore waits for this process to start.
"""

import ctypes
import functools
import json
import os
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from snapfs.gpu import nvml
from snapfs.gpu.errors import DriverError, GpuError


class _RestoreArgs(ctypes.Structure):
    """The first fields of CUcheckpointRestoreArgs, as driver 580 and newer read them."""

    _fields_ = (("gpuPairs", ctypes.c_void_p), ("gpuPairsCount", ctypes.c_uint))


@functools.cache
def cuda() -> Any:
    try:
        from cuda.bindings import driver  # type: ignore[import-untyped]
    except ImportError as error:
        raise GpuError(
            f"GPU state needs the CUDA bindings ({error}). Install them: pip install cuda-bindings"
        ) from error
    # Without this check, a checkpoint would succeed and the workload could never run again.
    if not hasattr(driver, "cuCheckpointProcessRestore"):
        raise GpuError(
            "this release of the CUDA bindings can't restore a process. "
            "Upgrade it: pip install --upgrade cuda-bindings"
        )
    try:
        checked("cuInit", driver.cuInit(0))
    except (RuntimeError, DriverError) as error:
        raise GpuError(f"CUDA doesn't start on this worker ({error}). Try nvidia-smi.") from error
    return driver


def checked(name: str, result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DriverError(f"{name} gave {result[0].name}", result[0].name)
    return result[-1]


def _call(verb: str, pid: int, *arguments: object) -> Any:
    name = f"cuCheckpointProcess{verb}"
    return checked(name, getattr(cuda(), name)(pid, *arguments))


def state(pid: int) -> str:
    name: str = _call("GetState", pid).name
    return name.removeprefix("CU_PROCESS_STATE_").lower()


def lock(pid: int, seconds: float) -> None:
    arguments = cuda().CUcheckpointLockArgs()
    arguments.timeoutMs = max(1, int(seconds * 1000))  # 0 would disable the timeout.
    _call("Lock", pid, arguments)


def checkpoint(pid: int) -> None:
    _call("Checkpoint", pid, None)


def restore(pid: int, moves: dict[str, str]) -> None:
    if all(old == new for old, new in moves.items()):
        _call("Restore", pid, None)
        return
    # The bindings for CUDA 12 know the structure's size but not its fields, so they are written
    # directly. Each pair is the 16 bytes of the old UUID and then those of the new one.
    digits = "".join(uuid.removeprefix("GPU-") for pair in moves.items() for uuid in pair)
    pairs = ctypes.create_string_buffer(bytes.fromhex(digits.replace("-", "")))
    arguments = cuda().CUcheckpointRestoreArgs()
    fields = _RestoreArgs.from_address(arguments.getPtr())
    fields.gpuPairs, fields.gpuPairsCount = ctypes.addressof(pairs), len(moves)
    _call("Restore", pid, arguments)


def unlock(pid: int) -> None:
    _call("Unlock", pid, None)


CALLS: dict[str, Any] = {
    call.__name__: call for call in (nvml.inventory, state, lock, checkpoint, restore, unlock)
}


def answer(call: Callable[..., object], arguments: list[Any]) -> dict[str, Any]:
    try:
        return {"value": call(*arguments)}
    except DriverError as error:
        return {"error": str(error), "code": error.code}
    except GpuError as error:
        return {"error": str(error)}
    # The bindings raise these for a function that they or the driver lack.
    except (AttributeError, RuntimeError) as error:
        return {"error": f"the NVIDIA driver or the CUDA bindings are too old ({error})."}


def _enforce_deadline(watched: list[int], answered: threading.Event, deadline: float) -> None:
    """Once the parent has died, kill the watched processes if the current call is overdue.

    While the parent lives, it enforces each call's deadline itself.
    """
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    if not answered.wait(deadline):
        from snapfs.gpu.checkpoint import kill

        kill(watched)
        os._exit(1)


def main(deadline: float, starts_cuda: bool, backups: list[Any]) -> None:
    # The driver's libraries may print to stdout, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if starts_cuda:
        with suppress(GpuError):  # The first call that needs CUDA reports the error.
            cuda()
    watched: list[int] = []
    answered = threading.Event()
    threading.Thread(
        target=_enforce_deadline, args=(watched, answered, deadline), daemon=True
    ).start()
    with suppress(BrokenPipeError):
        for line in sys.stdin:
            name, arguments, watched[:] = json.loads(line)
            print(json.dumps(answer(CALLS[name], arguments)), file=replies)
    answered.set()
    if watched:
        from snapfs.gpu.checkpoint import resume
        from snapfs.gpu.driver import Driver

        # Every call gets the long deadline: CRIU may still be dumping these processes, and the
        # driver's calls block while a process is frozen.
        with Driver(deadline, short=deadline) as driver:
            try:
                resume(driver, watched)
            except GpuError as error:
                print(f"snapfs: {error}", file=sys.stderr)
    if backups:
        from snapfs.gpu import blocks

        for control, slabs in backups:
            # A process that hasn't lent its memory ignores this, and one that has ended needs none.
            with suppress(OSError):
                blocks.send(control, slabs, deadline)
    # A normal exit would flush `replies`, and fail again if a reply could not be written.
    os._exit(0)


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2] == "1", json.loads(sys.argv[3]))
