"""Time a GPU server's first answer: cold, with the CUDA checkpoint API and CRIU, and with snapfs.

The weights, the raw images and the store are all on one RAM disk, so that no contender waits for
storage. Every answer must match the original process's answer bit for bit, without recompiling any
graph.
"""

import argparse
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from snapfs.gpu import devices
from snapfs.gpu.driver import Driver
from snapfs.gpu.errors import GpuError
from snapfs.restore.criu import program as criu
from tools.benchmarks import report
from tools.benchmarks.lab import SNAPFS, Comparison, Result, Target, background, expect

HERE = Path(__file__).resolve().parent
SIZES = ("tiny", "2b", "7b")
# The working set is recorded with one prompt, and the timed request uses another.
RECORDED, TIMED = "/9707,11,847,829,374", "/785,6722,315,9625,374,264"
# No step takes this long unless it has hung.
TIMEOUT = 300

COLD, CACHED = "Cold start with `torch.compile`", "The same, with the compiler's disk cache"
PLAIN = "CUDA checkpoint API and plain `criu restore`"
OURS, UNRECORDED = "snapfs, with a working set", "snapfs, without one"
FLOOR = "The driver's restore call alone"


class Bench:
    def __init__(self, size: str, folder: Path, args: argparse.Namespace) -> None:
        self.size, self.folder, self.args = size, folder, args
        names = COLD, CACHED, PLAIN, UNRECORDED, OURS, FLOOR
        self.times = {name: Result(name) for name in names}
        self.env = os.environ | {
            f"SNAPFS_{name.upper()}": str(folder / name) for name in ("store", "cache", "state")
        }
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]

    def run(self) -> list[Comparison]:
        server = sys.executable, self.args.server
        model = json.loads(self.call(*server, "weights", self.size, self.folder / "weights"))
        first = self.start_cold("first", COLD)
        second = self.start_cold("second", CACHED)
        weights = self.snapfs("publish", "weights", self.folder / "weights")
        self.snapfs("extract", "first", self.folder / "raw")
        for _ in range(self.args.runs):
            self.restore(UNRECORDED, first)
        ready = f"http://127.0.0.1:{self.port}{RECORDED}"
        self.stop(self.snapfs("restore", "first", "--detach", "--record", "--ready", ready))
        for _ in range(self.args.runs):
            self.restore(OURS, first)
            self.restore_plain(first)
        if self.args.traces:
            self.args.traces.mkdir(parents=True, exist_ok=True)
            self.restore(None, first, "--trace", self.args.traces / f"{self.size}.json")
        title = f"{model['parameters'] / 1e9:.2f}B parameters, {model['weights']} weights"
        return [self.speed(title), storage(title, first, second, weights)]

    def start_cold(self, ref: str, name: str) -> dict:
        """Start the server, time it, and checkpoint it. The compiler's caches begin empty."""
        caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        env = self.env | {cache: str(self.folder / cache) for cache in caches}
        command = sys.executable, self.args.server, "serve", self.folder / "weights"
        start = time.perf_counter()
        with background([*command, "--port", self.port], env, self.folder) as server:
            answer = self.ask(server)
            self.note(name, time.perf_counter() - start)
            expect(answer["cuda_graphs"], True)
            saved = self.snapfs("checkpoint", ref, "--pid", server.pid)
        return saved | {"pid": server.pid, "answer": answer}

    def restore(self, name: str | None, original: dict, *flags: object) -> None:
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        with self.timed(
            name, original, *SNAPFS, "--json", "restore", "first", "--detach", *flags
        ) as (process):
            self.stop(json.loads(process.stdout.readline()))

    def restore_plain(self, original: dict) -> None:
        command = [
            *("unshare", "--pid", "--fork", "--mount-proc", "--kill-child"),
            *(sys.executable, HERE / "gpu_plain.py", original["pid"], criu.find(), "restore"),
            *(*criu.COMMON_FLAGS, "--tcp-close", "--restore-detached"),
            *("--images-dir", self.folder / "raw/memory", "--work-dir", self.folder),
        ]
        with self.timed(PLAIN, original, *command) as process:
            self.note(FLOOR, float(process.stdout.readline()))

    @contextmanager
    def timed(self, name: str | None, original: dict, *command) -> Iterator[subprocess.Popen]:
        """Time from a command's start to the server's first answer, and check that answer."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        start = time.perf_counter()
        with subprocess.Popen([*map(str, command)], env=self.env, cwd="/", **pipes) as process:
            try:
                answer = self.ask(process)
                self.note(name, time.perf_counter() - start)
                expect(answer, original["answer"])
            except BaseException:
                process.kill()
                raise
            yield process

    def ask(self, starter: subprocess.Popen) -> dict:
        deadline = time.monotonic() + TIMEOUT
        while not starter.poll() and time.monotonic() < deadline:
            connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
            try:
                connection.request("GET", TIMED)
                return json.load(connection.getresponse())
            except ConnectionError:
                time.sleep(0.005)
            finally:
                connection.close()
        raise RuntimeError(f"no answer from {' '.join(starter.args)}")

    def stop(self, replica: dict) -> None:
        self.call(*SNAPFS, "stop", replica["replica"])

    def close(self) -> None:
        for replica in json.loads(self.call(*SNAPFS, "--json", "ps")):
            self.stop(replica)

    def snapfs(self, *arguments: object):
        start = time.perf_counter()
        result = json.loads(self.call(*SNAPFS, "--json", *arguments))
        print(f"  {arguments[0]} took {time.perf_counter() - start:.1f} s", file=sys.stderr)
        return result

    def call(self, *command: object) -> str:
        return subprocess.check_output(
            [*map(str, command)], env=self.env, stdin=subprocess.DEVNULL, text=True, timeout=TIMEOUT
        )

    def note(self, name: str | None, seconds: float) -> None:
        if name:
            self.times[name].values.append(seconds)
        print(f"  {name or 'traced'}: {seconds:.3f} s", file=sys.stderr)

    def speed(self, title: str) -> Comparison:
        median = {name: result.median for name, result in self.times.items()}
        targets = [
            Target("Sooner than plain CRIU", median[PLAIN] / median[OURS], at_least=2),
            Target("Sooner than a cold start", median[COLD] / median[OURS], at_least=10),
            Target("Against the driver's call", median[OURS] / median[FLOOR], at_most=1.5),
        ]
        return Comparison(f"First answer: {title}", self.times, targets, chart=True)


def storage(title: str, first: dict, second: dict, weights: dict) -> Comparison:
    sizes = {
        "Raw image": first["bytes"],
        "snapfs, first start": first["uploaded_bytes"],
        "snapfs, added by a second start": second["uploaded_bytes"],
        "Weight files": weights["bytes"],
        "snapfs, added by the weight files": weights["uploaded_bytes"],
    }
    stored, added = first["uploaded_bytes"], second["uploaded_bytes"]
    targets = [
        Target("Stored, of the raw image", 100 * stored / first["bytes"], at_most=70, unit="%"),
        Target("Added by a second start", 100 * added / stored, at_most=10, unit="%"),
    ]
    results = {name: Result(name, [size / 2**20]) for name, size in sizes.items()}
    return Comparison(f"Bytes stored: {title}", results, targets, unit="MiB")


@contextmanager
def ram_disk() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="snapfs-bench-", dir="/var/tmp") as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96G", "bench", folder], check=True)
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench-gpu", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add(
        "sizes", nargs="*", metavar="SIZE", help="tiny, 2b or 7b (2b and 7b); 7b takes 80 GB of RAM"
    )
    add("--runs", type=int, default=3, help="turns for each contender (3)")
    add("--out", type=Path, default=Path("bench-results"), metavar="DIR", help="for gpu.{md,json}")
    add("--traces", type=Path, metavar="DIR", help="keep the timeline of one more restore here")
    add(
        "--server", type=Path, default=HERE.parent / "examples/gpu_server.py", metavar="FILE",
        help="a program with the commands and the answers of the example server",
    )  # fmt: skip
    args = parser.parse_args()
    if unknown := [size for size in args.sizes if size not in SIZES]:
        parser.error(f"no size is called {unknown[0]}: choose from {', '.join(SIZES)}")
    if args.runs < 1:
        parser.error("--runs takes 1 or more")
    if os.geteuid():
        sys.exit("tools/bench-gpu restores processes, which takes root. Run it with sudo.")
    args.server, args.traces = args.server.resolve(), args.traces and args.traces.resolve()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        with Driver(TIMEOUT) as driver:
            worker = driver.inventory()
    except GpuError as error:
        sys.exit(f"tools/bench-gpu: {error}")
    machine = f"{devices.models(worker['devices'])}, driver {worker['driver']}"
    args.out.mkdir(parents=True, exist_ok=True)
    comparisons = []
    for size in args.sizes or SIZES[1:]:
        with ram_disk() as folder, closing(Bench(size, folder, args)) as bench:
            found = [report.summary(comparison) for comparison in bench.run()]
        print(report.tables(found), flush=True)
        comparisons += found
        (args.out / "gpu.md").write_text(f"{machine}\n\n{report.tables(comparisons)}")
        (args.out / "gpu.json").write_text(json.dumps({"gpu": machine, "results": comparisons}))


if __name__ == "__main__":
    main()
