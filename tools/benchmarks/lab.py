"""Where contenders run and how they are measured.

A contender is a function of a `Trial`. It prepares, does the measured work inside
`with trial.timed():`, and checks its answer. Each trial has an empty folder and an empty cache.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tools import servers
from tools.link import PROFILES, Link

SNAPFS = (sys.executable, "-m", "snapfs")
WORKLOADS = Path(__file__).resolve().parent.parent / "workloads"

# A contender that takes more than this many seconds runs only once, since repeats would not change
# the comparison.
SLOW = 15.0
# No single step of any contender takes this long unless it has hung.
TIMEOUT = 900


@dataclass
class Result:
    name: str
    values: list[float] = field(default_factory=list)
    requests: list[int] = field(default_factory=list)
    moved_bytes: list[int] = field(default_factory=list)
    peak_memory: int = 0
    elapsed: float = 0  # Seconds that the last trial took, whatever `values` measure.

    @property
    def median(self) -> float:
        return statistics.median(self.values) if self.values else float("nan")


@dataclass
class Target:
    what: str
    measured: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "×"  # noqa: RUF001


@dataclass
class Comparison:
    title: str
    # Lower is better. The names of snapfs's own results start with "snapfs".
    results: dict[str, Result]
    targets: list[Target] = field(default_factory=list)
    unit: str = "s"
    chart: bool = False


class Trial:
    def __init__(self, lab: "Lab", result: Result, cleanup: ExitStack) -> None:
        self.lab, self.result, self.cleanup = lab, result, cleanup
        self.folder = Path(tempfile.mkdtemp(dir=lab.folder))
        cleanup.callback(shutil.rmtree, self.folder)
        self.env = lab.env | lab.server.environment(lab.link.endpoint)
        self.env["SNAPFS_CACHE"] = str(self.folder / "cache")
        self._watched: list[int] = []

    @contextmanager
    def timed(self) -> Iterator[None]:
        stop = threading.Event()
        sampler = threading.Thread(target=self._sample, args=(stop,))
        sampler.start()
        self.lab.link.reset()
        start = time.perf_counter()
        try:
            yield
            self.result.elapsed = time.perf_counter() - start
            self.result.values.append(self.result.elapsed)
            counters = self.lab.link.counters()
            self.result.requests.append(counters.requests)
            self.result.moved_bytes.append(counters.fetched_bytes + counters.uploaded_bytes)
        finally:
            stop.set()
            sampler.join()

    def watch(self, pid: int) -> None:
        """Count a process's peak resident memory as the contender's own."""
        self._watched.append(pid)

    def note_memory(self, pid: int) -> None:
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{pid}/status").read_text()
            peak = int(status.split("VmHWM:")[1].split()[0]) << 10
            self.result.peak_memory = max(self.result.peak_memory, peak)

    def run(self, *command: object, watch: bool = True) -> str:
        """Run a command to its end, and return what it printed."""
        return _run(command, self.env, self.watch if watch else None)

    def start(self, *command: object, watch: bool = True) -> subprocess.Popen:
        """Start a command that is killed when the trial ends."""
        process = self.cleanup.enter_context(background(command, self.env, self.folder))
        if watch:
            self.watch(process.pid)
        return process

    def result_of(self, process: subprocess.Popen):
        """Wait for a started command, and return the JSON that it printed."""
        expect(process.wait(TIMEOUT), 0)
        lines = process.log.read_text().splitlines()
        return json.loads(next(line for line in lines if line.startswith("{")))

    def snapfs(self, *arguments: object):
        return json.loads(self.run(*SNAPFS, "--json", *arguments))

    def tracing(self) -> list[str]:
        """Return the flags that make snapfs write its timeline, if that was asked for."""
        if not self.lab.traces:
            return []
        self.lab.traces.mkdir(parents=True, exist_ok=True)
        name = "-".join("".join(c if c.isalnum() else " " for c in self.result.name).split())
        return ["--trace", str(self.lab.traces.resolve() / f"{name}.json")]

    def _sample(self, stop: threading.Event) -> None:
        while True:
            last = stop.wait(0.05)
            for pid in tuple(self._watched):
                self.note_memory(pid)
            if last:
                return


class Lab:
    """One scenario's MinIO, link and folder.

    Commands that run through the lab itself are preparation, so they bypass the link.
    """

    def __init__(self, folder: Path, stack: ExitStack, runs: int, only, traces) -> None:
        self.folder, self.cleanup = folder, stack
        self._runs, self._only, self.traces = runs, only, traces
        self.server = stack.enter_context(servers.minio(folder / "minio"))
        self.link = stack.enter_context(Link(self.server.port))
        self.store = self.server.bucket()
        self.bucket = self.store.split("/")[2]
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "SNAPFS_"))}
        self.env = kept | self.server.environment()
        self.env |= {
            "SNAPFS_STORE": self.store,
            "SNAPFS_CACHE": str(folder / "cache"),
            "SNAPFS_STATE": str(folder / "state"),
            "SNAPFS_CONFIG": os.devnull,
            "AWS_CONFIG_FILE": str(folder / "no-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "no-credentials"),
            "no_proxy": "127.0.0.1",
        }

    def run(self, *command: object) -> str:
        return _run(command, self.env, None)

    def snapfs(self, *arguments: object):
        return json.loads(self.run(*SNAPFS, "--json", *arguments))

    @contextmanager
    def trial(self, result: Result | None = None) -> Iterator[Trial]:
        with ExitStack() as cleanup:
            yield Trial(self, result or Result("preparation"), cleanup)

    def race(
        self, profile: str | None, contenders: dict[str, Callable[[Trial], None]], runs: int = 0
    ) -> dict[str, Result]:
        """Run the contenders in turns, on a link shaped by `profile`. None leaves it unshaped."""
        self.link.shape(**PROFILES[profile] if profile else {})
        results = {name: Result(name) for name in contenders}
        for _ in range(runs or self._runs):
            for name, contender in contenders.items():
                result = results[name]
                if (self._only or "") not in name or result.elapsed > SLOW:
                    continue
                os.sync()  # Flush now, so that one contender's writes don't slow the next.
                with self.trial(result) as trial:
                    contender(trial)
                print(f"  {name}: {result.values[-1]:.3f}", file=sys.stderr, flush=True)
        return results


@contextmanager
def open_lab(runs: int, only: str | None = None, traces: Path | None = None) -> Iterator[Lab]:
    with ExitStack() as stack:
        # /tmp is often too small, and is often in memory.
        folder = tempfile.TemporaryDirectory(prefix="snapfs-bench-", dir="/var/tmp")
        yield Lab(Path(stack.enter_context(folder)), stack, runs, only, traces)


@contextmanager
def background(command, env: dict[str, str], folder: Path) -> Iterator[subprocess.Popen]:
    """Run a command in a session of its own, with its output in a file in `folder`."""
    # Open the log for appending. Otherwise plain CRIU refuses to restore a process whose log has
    # grown since the dump.
    with open(folder / f"{os.urandom(6).hex()}.log", "ab") as log:
        process = subprocess.Popen(
            [*map(str, command)],
            env=env, cwd="/", stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            start_new_session=True,
        )  # fmt: skip
    process.log = Path(log.name)
    try:
        yield process
    except Exception as error:
        error.add_note(f"{command[0]} printed:\n{process.log.read_text(errors='replace')[-2000:]}")
        raise
    finally:
        process.kill()
        process.wait()


def wait_until(condition: Callable[[], object], what: str):
    """Return the condition's first true value. An `OSError` counts as "not yet"."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.004)
    raise TimeoutError(f"gave up waiting for {what}")


def expect(answer: object, right: object) -> None:
    if answer != right:
        raise AssertionError(f"wrong answer: {answer!r}, not {right!r}")


def _run(command, env: dict[str, str], on_start: Callable[[int], None] | None) -> str:
    # The output goes to files, because a daemon that the command leaves behind would hold a pipe
    # open.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        words = [*map(str, command)]
        process = subprocess.Popen(
            words, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=errors
        )
        # `wait(timeout)` polls, which would add up to 50 ms to every figure.
        timer = threading.Timer(TIMEOUT, process.kill)
        timer.start()
        try:
            if on_start:
                on_start(process.pid)
            status = process.wait()
        finally:
            timer.cancel()
            process.kill()
        out.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{' '.join(words)} exited with {status}:\n{errors.read()[-3000:]}")
        return out.read()
