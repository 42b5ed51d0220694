"""A CUDA workload with `weights` and `scratch` blocks, on the fake driver or a real one.

    blocks_workload.py ANSWERS FILE [FLAW...]

It keeps FILE in shared weights, and has a counter in private weights and a cache of ones. Another
thread reads all three without a pause. On SIGUSR1 it answers as `workload.py` does, and counts.
"""

import ctypes
import hashlib
import json
import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

SIGNALS = signal.SIGUSR1, signal.SIGUSR2
signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

if "FAKE_GPU" in os.environ:
    from fake import torch

    sys.modules["torch"] = torch
else:
    import torch

from snapfs import app  # noqa: E402 - its thread must start with the signals blocked

CACHE = 24 << 20
PART = 7 << 20
OPEN_BLOCKS = ExitStack()
cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    assert not (code := cuda[name](*arguments)), f"{name} gave {code}"


def enter_context():
    call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), 0)
    call("cuCtxSetCurrent", context)


class Buffer:
    def __init__(self, content):
        self.size = len(content)
        self.tensor = torch.empty(self.size, dtype=torch.uint8, device="cuda")
        enter_context()
        self.write(content)

    def write(self, content):
        call("cuMemcpyHtoD_v2", c_void_p(self.tensor.data_ptr()), content, c_size_t(self.size))
        call("cuCtxSynchronize")

    def read(self):
        content = ctypes.create_string_buffer(self.size)
        call("cuMemcpyDtoH_v2", content, c_void_p(self.tensor.data_ptr()), c_size_t(self.size))
        return content.raw


class Model:
    def __init__(self):
        with app.weights(shared=True), open(os.environ["WEIGHTS"], "rb") as file:
            freed = [Buffer(os.urandom(size)) for size in (500_000, 20 << 20)]
            with watching_the_allocator(), ThreadPoolExecutor(1) as loader:
                self.parts = list(loader.map(Buffer, iter(lambda: file.read(PART), b"")))
            self.parts.append(Buffer(b"tail"))
            with app.scratch():
                self.cache = Buffer(b"\1" * CACHE)
            del freed
        with app.weights():
            self.counter = Buffer(b"\0")

    @app.method
    def answer(self):
        enter_context()
        (count,) = self.counter.read()
        self.counter.write(bytes([count + 1]))
        content = b"".join(part.read() for part in self.parts).removesuffix(b"tail")
        cache = self.cache.read()
        cached = {bytes(CACHE): "zeros", b"\1" * CACHE: "ones"}.get(cache, "damaged")
        return {"weights": hashlib.sha256(content).hexdigest(), "cache": cached, "count": count}

    def keep_reading(self):
        enter_context()
        while True:
            for buffer in (self.parts[0], self.cache, self.counter):
                buffer.read()


class Empty:
    def __init__(self):
        with app.weights():
            pass

    def answer(self):
        return {}

    def keep_reading(self):
        pass


@contextmanager
def watching_the_allocator():
    """Keep taking torch's lock with the GIL held, as a thread that reports metrics does."""

    def watch():
        while not done.wait(0.0001):
            torch.cuda.memory_allocated()

    done = threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def main(answers, weights, *flaws):
    os.environ["WEIGHTS"] = weights
    model = Empty() if "empty" in flaws else Model()
    for _ in range(4 if "crowd" in flaws else 1):
        threading.Thread(target=model.keep_reading, daemon=True).start()
    if "files" in flaws:
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 6,) * 2)
    if "spins" in flaws:  # A thread that never comes back from a call.
        libc, lock = ctypes.CDLL(None), byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0)
        libc.pthread_spin_lock(lock)
        threading.Thread(target=libc.pthread_spin_lock, args=[lock], daemon=True).start()
    if "inside" in flaws:
        OPEN_BLOCKS.enter_context(app.scratch())
    if "ready" in flaws:
        app.ready()
    Path("/proc/self/comm").write_text("computes")
    while True:
        answer = Path(answers, f"{os.stat('/proc/self/ns/pid').st_ino}.{os.getpid()}")
        draft = answer.with_name(f"draft-{answer.name}")
        draft.write_text(json.dumps(model.answer()))
        draft.rename(answer)
        if signal.sigwait(SIGNALS) == signal.SIGUSR2:
            model.parts[-1].write(b"oops")


if __name__ == "__main__":
    main(*sys.argv[1:])
