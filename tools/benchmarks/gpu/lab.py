"""The lab of the GPU benchmark: its servers, its stores, and the figures that it has so far."""

import argparse
import json
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from snapfs.gpu.driver import Driver
from tools import servers
from tools.benchmarks import bucket
from tools.benchmarks.gpu.memory import own_memory
from tools.benchmarks.lab import Lab, Result, Trial, background, ram_disk, time_limit, wait_until
from tools.benchmarks.workload import ask

# The working set is recorded with one prompt, and the timed request uses another.
RECORDED, TIMED = "/9707,11,847,829,374", "/785,6722,315,9625,374,264"
# The seconds that the driver may take to free the video memory of a process that has ended.
RELEASE_DEADLINE = 30
# Free video memory varies by less than this many bytes while nothing starts or ends.
VIDEO_NOISE = 64 << 20


@dataclass
class Original:
    """A server that was started cold. Its replicas must give its `answer`."""

    process: subprocess.Popen
    port: int
    answer: dict | None = None
    memory: int = 0  # The bytes of host memory that it had after that answer.


class GpuLab(Lab):
    """Every store is a directory on the RAM disk, which nginx also serves as a bucket."""

    deadline = 240

    def __init__(
        self, args: argparse.Namespace, driver: Driver, folder: Path, stack: ExitStack
    ) -> None:
        super().__init__(folder, stack, args.runs, (), args.traces and folder / "traces")
        self.args, self._driver = args, driver
        self.results: dict[str, Result] = {}
        self.weights = folder / "weights"
        self.is_compiled = False  # Whether a start has filled the compiler's disk cache.
        self.link = stack.enter_context(bucket.serving(folder / "server"))
        self.link.tls.trust(self.env)
        self.cache_disk = stack.enter_context(ram_disk())
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            self.env[name] = str(folder / name)
        made = self.run(sys.executable, args.server, "weights", args.size, self.weights)
        self.model = json.loads(made.splitlines()[-1])

    def start(self, stack: ExitStack, *flags: object) -> Original:
        """Start a server that ends with `stack`, and don't wait for it."""
        (port,) = servers.free_ports(1)
        command = sys.executable, self.args.server, "serve", self.weights, "--port", port, *flags
        process = stack.enter_context(background(command, self.env, self.folder))
        return Original(process, port)

    def await_answer(self, original: Original) -> None:
        with time_limit(self.deadline):
            original.answer = json.loads(ask(original.port, TIMED, original.process))
        original.memory = own_memory(original.process.pid)
        self.is_compiled = True
        if not original.answer["cuda_graphs"]:
            self.fail("CUDA graphs", f"a server ran without them: {original.answer}")

    @contextmanager
    def store(self) -> Iterator[Path]:
        """Yield the path of a new store, and free its memory afterwards."""
        path = self.link.objects / "snapfs"
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def over_https(self, store: Path) -> dict[str, str]:
        """Return the settings that reach a store through nginx."""
        url = f"s3://{bucket.NAME}/{store.name}"
        return servers.environment(self.link.endpoint) | {"SNAPFS_STORE": url}

    @contextmanager
    def trial(self, result: Result | None = None) -> Iterator[Trial]:
        """Give a trial an empty cache, and leave none of its weights on the GPU for the next."""
        with self.releasing_video(), super().trial(result) as trial:
            cache = self.cache_disk / trial.folder.name
            trial.cleanup.callback(shutil.rmtree, cache, ignore_errors=True)
            trial.env["SNAPFS_CACHE"] = str(cache)
            yield trial

    def free_video(self) -> int:
        return sum(device["free"] for device in self._driver.inventory()["devices"])

    @contextmanager
    def releasing_video(self) -> Iterator[None]:
        """After the block, wait until the video memory that it took is free again."""
        before = self.free_video()
        yield
        try:
            with time_limit(RELEASE_DEADLINE):
                wait_until(lambda: self.free_video() >= before - VIDEO_NOISE, "free video memory")
        except RuntimeError:
            self.fail("Freeing video memory", f"{before - self.free_video() >> 20} MiB stay in use")

    def measure(self, contenders: dict[str, Callable[[Trial], None]], runs: int = 0) -> None:
        self.results |= self.take_turns(contenders, runs)

    def note(self, name: str, value: float) -> None:
        self.results.setdefault(name, Result(name)).values.append(value)
        print(f"  {name}: {value:.3f}", file=sys.stderr, flush=True)

    def fail(self, name: str, why: str) -> None:
        self.results[name] = Result(name, failure=why[:200])
        print(f"  {name} failed: {why}", file=sys.stderr, flush=True)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Record the block's failure and carry on, so that it costs only the block's figures."""
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.fail(name, repr(error))
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
