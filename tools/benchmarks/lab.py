"""Where contenders run and how they are measured.

A contender is a function of a `Trial`. It prepares, does the measured work inside
`with trial.timed():`, and checks its answer. Each trial has an empty folder and an empty cache.
"""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tools import servers
from tools.benchmarks.meter import CpuSeconds, Meter
from tools.link import PROFILES, Link

SNAPFS = (sys.executable, "-m", "snapfs")
WORKLOADS = Path(__file__).resolve().parent.parent / "workloads"

# A contender that takes more than this many seconds runs only once, since repeats would not change
# the comparison.
SLOW = 15.0
# The median of three runs lies between any two of them. So a third run is left out if it would take
# more than `QUICK` seconds, and the first two differ by less than `AGREEMENT`.
QUICK, AGREEMENT = 3.0, 0.05
# No single step of any contender takes this long unless it has hung.
TIMEOUT = 900
# The caller's SNAPFS_* variables apply, apart from these, which would lead out of the lab.
_OWN_SETTINGS = "STORE", "CACHE", "STATE", "CONFIG", "AWS_PROFILE"


@dataclass
class Result:
    name: str
    values: list[float] = field(default_factory=list)
    requests: list[int] = field(default_factory=list)
    moved_bytes: list[int] = field(default_factory=list)
    cpu: list[CpuSeconds] = field(default_factory=list)
    peak_memory: int = 0
    elapsed: float = 0  # Seconds that the last trial took, whatever `values` measure.
    failure: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.values) if self.values else float("nan")

    @property
    def file_name(self) -> str:
        return "-".join("".join(c if c.isalnum() else " " for c in self.name).split())

    def is_settled(self, runs: int) -> bool:
        """Tell whether the rest of `runs` runs would not be worth their time."""
        if (runs, len(self.values)) == (3, 2) and self.elapsed > QUICK:
            return max(self.values) < min(self.values) * (1 + AGREEMENT) or self.elapsed > SLOW
        return self.elapsed > SLOW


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
    size: int = 0  # The bytes that each contender handles. With it, the table shows rates.
    note: str = ""


class Trial:
    def __init__(self, lab: "Lab", result: Result, cleanup: ExitStack) -> None:
        self.lab, self.result, self.cleanup = lab, result, cleanup
        self.folder = Path(tempfile.mkdtemp(dir=lab.folder))
        cleanup.callback(shutil.rmtree, self.folder)
        self.env = lab.env | lab.measured_env | {"SNAPFS_CACHE": str(self.folder / "cache")}
        self._meter = Meter(excluded=lab.folder)
        self._waiters: list[threading.Thread] = []

    @contextmanager
    def timed(self) -> Iterator[None]:
        links = [self.lab.link, *self.lab.other_links]
        for link in links:
            link.reset()
        self._meter.start()
        start = time.perf_counter()
        try:
            yield
            self.result.elapsed = time.perf_counter() - start
            self.result.values.append(self.result.elapsed)
            counters = [link.counters() for link in links]
            self.result.requests.append(sum(each.requests for each in counters))
            moved = (each.fetched_bytes + each.uploaded_bytes for each in counters)
            self.result.moved_bytes.append(sum(moved))
            for waiter in self._waiters:
                waiter.join()
        finally:
            self.result.cpu.append(self._meter.stop())
            self.result.peak_memory = max(self.result.peak_memory, self._meter.peak_memory)

    def watch(self, pid: int) -> None:
        """Count the CPU time and memory of a process and its helpers as the contender's own.

        The process that is named last is taken for the deciding one.
        """
        self._meter.watch(pid)

    def run(self, *command: object, watch: bool = True) -> str:
        """Run a command to its end, and return what it printed."""
        return _run(command, self.env, self._meter if watch else None)

    def start_replica(
        self, *arguments: object, watch: bool = True, trace: bool = True
    ) -> subprocess.Popen:
        """Start a snapfs command that leaves a replica, which is stopped when the trial ends."""
        flags = "--detach", "--json", *(self.tracing() if trace else ())
        process = self.start(*SNAPFS, *arguments, *flags, watch=watch)

        def watch_supervisor() -> None:
            if process.wait() == 0:
                self.watch(self.result_of(process)["supervisor_pid"])

        def stop() -> None:
            process.terminate()  # If it is still starting the replica, it takes that with it.
            if process.wait() == 0:
                self.snapfs("stop", self.result_of(process)["replica"], "--grace=0")

        self.cleanup.callback(stop)
        if watch:
            self._waiters.append(threading.Thread(target=watch_supervisor))
            self._waiters[-1].start()
        return process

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

    def is_filled(self) -> bool:
        """Tell whether every replica has all of its memory."""
        return all(row["filled_bytes"] == row["lazy_bytes"] for row in self.snapfs("ps"))

    def tracing(self) -> list[str]:
        """Return the flags that make snapfs write its timeline, if that was asked for."""
        if not self.lab.traces:
            return []
        self.lab.traces.mkdir(parents=True, exist_ok=True)
        return ["--trace", str(self.lab.traces.resolve() / f"{self.result.file_name}.json")]


class Lab:
    """A folder, a store and the settings that reach it. A subclass provides the store.

    Commands that run through the lab itself are preparation, and are not measured.
    """

    link: Link  # Or anything else that can `reset` and read its `counters`.
    deadline = 4 * TIMEOUT  # Seconds for one whole trial.

    def __init__(self, folder: Path, stack: ExitStack, runs: int, only, traces) -> None:
        self.folder, self.cleanup = folder, stack
        self.runs, self._only, self.traces = runs, only, traces
        self.measured_env: dict[str, str] = {}  # What a trial's settings have in place of `env`'s.
        self.other_links: list[Link] = []  # Their requests and bytes count too.
        ignored = "AWS_", "SNAPFS_"
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(ignored)
        }
        self.env |= callers_settings() | {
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

    def wants(self, contender: str) -> bool:
        """Tell whether `--only` lets the contender with this name run."""
        return not self._only or any(text in contender for text in self._only)

    def prepare(self, step: Callable[[], object], *contenders: str) -> dict[str, Callable]:
        """Run a step that only these contenders need, unless none of them is wanted.

        If it fails, return replacements for them that report the failure. Otherwise return none.
        """

        def fail(error: Exception, _: Trial) -> None:
            raise RuntimeError(f"its preparation failed: {error}")

        try:
            if any(map(self.wants, contenders)):
                with time_limit(self.deadline):
                    step()
        except Exception as error:
            traceback.print_exc()
            return dict.fromkeys(contenders, partial(fail, error))
        return {}

    def take_turns(
        self, contenders: dict[str, Callable[[Trial], None]], runs: int = 0
    ) -> dict[str, Result]:
        """Run the contenders in turns. One that fails loses its figures, and the others go on."""
        results = {name: Result(name) for name in contenders}
        runs = runs or self.runs
        for _ in range(runs):
            for name, contender in contenders.items():
                result = results[name]
                if not self.wants(name) or result.failure or result.is_settled(runs):
                    continue
                os.sync()  # Flush now, so that one contender's writes don't slow the next.
                try:
                    with self.trial(result) as trial, time_limit(self.deadline):
                        contender(trial)
                except Exception as error:
                    traceback.print_exc()
                    results[name] = Result(name, failure=repr(error)[:200])
                else:
                    print(f"  {name}: {result.values[-1]:.3f}", file=sys.stderr, flush=True)
        return results


class LinkLab(Lab):
    """One scenario's MinIO, behind a link that preparation bypasses."""

    def __init__(self, folder: Path, stack: ExitStack, runs: int, only, traces) -> None:
        super().__init__(folder, stack, runs, only, traces)
        self.server = stack.enter_context(servers.minio(folder / "minio"))
        self.link = stack.enter_context(Link(self.server.port))
        self.store = self.server.bucket()
        self.bucket = self.store.split("/")[2]
        self.env |= self.server.environment() | {"SNAPFS_STORE": self.store}
        self.measured_env = self.server.environment(self.link.endpoint)

    def objects(self) -> set[str]:
        """Return the keys of all objects in the bucket."""
        pages = self.server.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return {item["Key"] for page in pages for item in page.get("Contents", ())}

    def race(
        self, profile: str | None, contenders: dict[str, Callable[[Trial], None]], runs: int = 0
    ) -> dict[str, Result]:
        """Run the contenders in turns, on a link shaped by `profile`. None leaves it unshaped."""
        self.link.shape(**PROFILES[profile] if profile else {})
        return self.take_turns(contenders, runs)


@contextmanager
def open_lab(runs: int, only: Sequence[str] = (), traces: Path | None = None) -> Iterator[LinkLab]:
    with ExitStack() as stack:
        # /tmp is often too small, and is often in memory.
        folder = tempfile.TemporaryDirectory(prefix="snapfs-bench-", dir="/var/tmp")
        yield LinkLab(Path(stack.enter_context(folder)), stack, runs, only, traces)


@contextmanager
def ram_disk() -> Iterator[Path]:
    with ExitStack() as stack:
        # /dev/shm would not do, because a replica has its own.
        folder = Path(tempfile.mkdtemp(prefix="snapfs-bench-", dir="/var/tmp"))
        stack.callback(folder.rmdir)
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=80%,mode=700", "ram", folder], check=True
        )
        stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        yield folder


def callers_settings() -> dict[str, str]:
    """Return the settings in the environment that every snapfs command of a lab gets."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SNAPFS_") and name.removeprefix("SNAPFS_") not in _OWN_SETTINGS
    }


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise an error in the main thread if the block takes longer. It suspends any outer limit."""

    def expire(*_: object) -> None:
        raise RuntimeError(f"gave up after {seconds:.0f} s")

    handler = signal.signal(signal.SIGALRM, expire)
    outer, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer)
        signal.signal(signal.SIGALRM, handler)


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


def _run(command, env: dict[str, str], meter: Meter | None) -> str:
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
            if meter:
                meter.watch(process.pid)
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
                meter.note_end(process.pid)
            status = process.wait()
        finally:
            timer.cancel()
            process.kill()
        out.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{' '.join(words)} exited with {status}:\n{errors.read()[-3000:]}")
        return out.read()
