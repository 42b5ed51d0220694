"""The GPU benchmark's peer: the CUDA checkpoint API around plain CRIU.

    plain.py PID CRIU dump ARGUMENT...
    plain.py PID CRIU restore ARGUMENT...

To make a restore as fast as possible, the driver initialises while CRIU reads the images. The
script prints the seconds that the driver's restore call took, with every page already in memory. It
then stays alive as the first process of the PID namespace.
"""

import functools
import json
import signal
import subprocess
import sys
import time


@functools.cache
def bindings():
    from cuda.bindings import driver  # In a restore, this slow import overlaps with CRIU.

    return driver


def call(name: str, *arguments: object) -> None:
    if code := getattr(bindings(), name)(*arguments)[0]:
        sys.exit(f"{name} gave {code.name}")


def dump(pid: int, command: list[str]) -> None:
    call("cuInit", 0)
    call("cuCheckpointProcessLock", pid, bindings().CUcheckpointLockArgs())
    call("cuCheckpointProcessCheckpoint", pid, None)
    sys.exit(subprocess.call(command))


def restore(pid: int, command: list[str]) -> None:
    criu = subprocess.Popen(command)
    call("cuInit", 0)
    if criu.wait():
        sys.exit("criu failed")
    start = time.perf_counter()
    call("cuCheckpointProcessRestore", pid, None)
    print(json.dumps({"seconds": time.perf_counter() - start}), flush=True)
    call("cuCheckpointProcessUnlock", pid, None)
    signal.pause()


if __name__ == "__main__":
    {"dump": dump, "restore": restore}[sys.argv[3]](int(sys.argv[1]), sys.argv[2:])
