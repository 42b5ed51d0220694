"""A CUDA context on the fake driver: the driver's thread within a workload.

Video memory is a file outside the process. A checkpoint really moves it into a new anonymous
mapping and closes the devices, and a restore really reads that mapping and removes it. States and
error codes are those that driver 580 gives. A file `faults/VERB` makes the next such call fail.
"""

import contextlib
import ctypes
import hashlib
import mmap
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

RUNNING, LOCKED, CHECKPOINTED, FAILED = range(4)
INVALID_VALUE, ILLEGAL_STATE, NOT_READY, NOT_SUPPORTED = 1, 401, 600, 801
MOVES = {
    "lock": (RUNNING, LOCKED),
    "checkpoint": (LOCKED, CHECKPOINTED),
    "restore": (CHECKPOINTED, LOCKED),
    "unlock": (LOCKED, RUNNING),
}
FOLDER = Path(os.environ["FAKE_GPU"])


class Gpu(NamedTuple):
    node: str
    model: str


def gpus():
    """Return the GPUs that this process can open, by UUID. A container needs a node for each."""
    found = {}
    for line in (FOLDER / "gpus").read_text().splitlines()[1:]:
        name, _, _, _, minor, model = line.split(maxsplit=5)
        if "FAKE_GPU_CONTAINER" not in os.environ or os.path.exists(f"/dev/nvidia{minor}"):
            found[uuid.UUID(name[4:]).hex] = Gpu(f"nvidia{minor}", model)
    return found


def open_device(name):
    return os.open(FOLDER / "dev" / name, os.O_RDWR | os.O_CREAT)


class Context:
    def __init__(self, content, flaws):
        self.state = RUNNING
        self.changed = threading.Condition()
        self.flaws = flaws
        self.gpu = next(iter(gpus()))
        self.attach(content)
        pools = 2 if "managed" in flaws else 1
        self.managed = [self.map_uvm() for _ in range(pools)]
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(f"\0cuda-uvmfd-{os.stat('/proc/self/ns/pid').st_ino}-{os.getpid()}\0")
        self.listener.listen()
        for first in (900, 902):
            for end, fd in enumerate(os.pipe()):
                os.dup2(fd, first + end)
                os.close(fd)
        threading.Thread(target=self.serve, daemon=True).start()
        if "nvml" in flaws:
            open_device("nvidiactl")
        if "fork" in flaws:
            ctypes.CDLL("libcuda.so.1")
            os.register_at_fork(after_in_child=lambda: os.closerange(900, 904))

    def map_uvm(self):
        libc = ctypes.CDLL(None)
        return libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_PRIVATE, self.devices[1], 0)

    def attach(self, content):
        self.video = FOLDER / "video" / uuid.uuid4().hex
        with self.video.open("wb") as file:
            file.write(content)
        seen = gpus().values() if "sees-all" in self.flaws else [gpus()[self.gpu]]
        names = ("nvidiactl", "nvidia-uvm", *(gpu.node for gpu in seen))
        self.devices = [open_device(name) for name in names]

    def serve(self):
        Path("/proc/thread-self/comm").write_text("cuda00001400006")
        with open(900, closefd=False) as requests:
            for line in requests:
                caller, verb, *arguments = line.split()
                code = self.call(verb, arguments)
                os.write(903, f"{caller} {code} {self.state}\n".encode())

    def call(self, verb, arguments):
        fault = self.fault(verb)
        if verb in MOVES and self.state != MOVES[verb][0]:
            return ILLEGAL_STATE
        if fault == "hang":
            threading.Event().wait()
        if fault == "busy":
            time.sleep(int(arguments[0]) / 1000 or 1e6)
            return NOT_READY
        if fault.startswith("fatal "):
            self.state = FAILED
        if fault[-1:].isdigit():
            return int(fault.split()[-1])
        if verb in ("checkpoint", "restore") and (code := getattr(self, verb)(*arguments)):
            return code
        with self.changed:
            self.state = MOVES[verb][1] if verb in MOVES else self.state
            self.changed.notify_all()
        # With "late", the state has already changed, but the reply waits until the test allows it.
        while fault == "late" and not (FOLDER / "faults" / "over").exists():
            time.sleep(0.01)
        return 0

    def fault(self, verb):
        path = FOLDER / "faults" / verb
        with contextlib.suppress(FileNotFoundError):
            first, *later = path.read_text().split(",")
            path.write_text(",".join(later)) if later else path.unlink()
            return first
        return ""

    def checkpoint(self):
        if {"managed", "ipc"} & self.flaws:
            return NOT_SUPPORTED
        with self.video.open("rb", buffering=0) as file:
            self.saved = mmap.mmap(-1, self.video.stat().st_size, mmap.MAP_PRIVATE)
            file.readinto(self.saved)
        self.video.unlink()
        self.recorded = gpus()
        for fd in self.devices:
            os.close(fd)
        return 0

    def restore(self, *pairs):
        """Pairs must map every recorded GPU, open or not, to a GPU of its own of the same model."""
        old, new = (pairs[::2], pairs[1::2]) if pairs else (list(self.recorded),) * 2
        moves, present = dict(zip(old, new, strict=True)), gpus()
        if sorted(old) != sorted(self.recorded) or len(present.keys() & new) != len(new):
            return INVALID_VALUE
        if any(self.recorded[gpu].model != present[moves[gpu]].model for gpu in old):
            return INVALID_VALUE
        self.gpu = moves[self.gpu]
        self.attach(self.saved)
        self.saved.close()
        return 0

    def compute(self):
        with self.changed:
            self.changed.wait_for(lambda: self.state == RUNNING)
            with self.video.open("rb") as file:
                return f"{self.gpu} {hashlib.file_digest(file, 'sha256').hexdigest()}"
