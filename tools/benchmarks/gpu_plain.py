"""The GPU benchmark's peer: the CUDA checkpoint API around a plain `criu restore`.

    gpu_plain.py PID CRIU ARGUMENT...

To make this peer as fast as possible, the driver initialises while CRIU reads the images. The
script prints the seconds that the driver's restore call took, with every page already in memory. It
then stays alive as the first process of the PID namespace.
"""

import subprocess
import sys
import time

criu = subprocess.Popen(sys.argv[2:], stdout=sys.stderr)

from cuda.bindings import driver  # noqa: E402 - the slow import overlaps with CRIU


def call(name, *arguments):
    if code := getattr(driver, name)(*arguments)[0]:
        sys.exit(f"{name} gave {code.name}")


call("cuInit", 0)
if criu.wait():
    sys.exit("criu failed")
start = time.perf_counter()
call("cuCheckpointProcessRestore", int(sys.argv[1]), None)
print(time.perf_counter() - start, flush=True)
call("cuCheckpointProcessUnlock", int(sys.argv[1]), None)
sys.stdin.read()
