"""snapfs's side of the GPU benchmark: a checkpoint, and the contenders that restore it."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tools.benchmarks.gpu import network
from tools.benchmarks.gpu.lab import RECORDED, TIMED, GpuLab, Original
from tools.benchmarks.gpu.memory import PeakMemory
from tools.benchmarks.lab import SNAPFS, Result, Trial, expect, time_limit, wait_until
from tools.benchmarks.workload import get

REF = "model"
# No restore takes this many seconds unless it has hung, and neither does the fill after it.
RESTORE_DEADLINE, FILL_DEADLINE = 60, 10


class Snapshot:
    def __init__(self, lab: GpuLab, name: str, original: Original, store: Path) -> None:
        """Checkpoint the original, which ends it. `name` is the row that gets the time."""
        self.lab, self.original, self.store = lab, original, store
        with lab.trial(Result(name)) as trial, time_limit(lab.deadline):
            command = "checkpoint", REF, "--pid", original.process.pid, "--store", store
            start = time.perf_counter()
            self.saved = json.loads(
                trial.run(*SNAPFS, "--json", *command, *trial.tracing(), watch=False)
            )
            lab.note(name, time.perf_counter() - start)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the working set. The replica that did so runs until the end of the block."""
        ready = f"http://127.0.0.1:{self.original.port}{RECORDED}"
        with self.lab.trial(Result("recording")) as trial:
            with time_limit(RESTORE_DEADLINE):
                process = self._start(trial, "--record", "--ready", ready)
                trial.result_of(process)
            self._await_fill(trial)
            yield
            with time_limit(RESTORE_DEADLINE):
                self._check(process)

    def restore(self, trial: Trial, https: bool = False, netns: str | None = None) -> PeakMemory:
        """Time a restore to its first answer, and watch host memory until all of it has arrived."""
        if https:
            trial.env |= self.lab.over_https(self.store)
        flags = ["--netns", netns] if netns else []
        with time_limit(RESTORE_DEADLINE), PeakMemory(self.lab.cache_disk) as peak:
            with trial.timed():
                # Writing a trace takes a little time, so only a contender's first run has one.
                process = self._start(trial, *flags, trace=not trial.result.values)
                with network.entered(netns):
                    self._check(process)
            started = trial.result_of(process)
            self._await_fill(trial)
        trial.result.peak_memory = max(trial.result.peak_memory, peak.total)
        phases = ", ".join(f"{name} {took:.2f}" for name, took in started["phases"].items())
        print(f"    phases: {phases}", file=sys.stderr, flush=True)
        if self.lab.traces:
            with open(self.lab.traces / "phases.jsonl", "a") as file:
                print(json.dumps({"row": trial.result.name} | started), file=file)
        return peak

    def _start(self, trial: Trial, *flags: object, trace: bool = False) -> subprocess.Popen:
        trial.env.setdefault("SNAPFS_STORE", str(self.store))
        # Watching would walk the page tables of the worker processes, and slow them.
        return trial.start_replica("restore", REF, *flags, watch=False, trace=trace)

    def _check(self, starter: subprocess.Popen) -> None:
        """Compare a replica's answer with the original's, which includes the count of graphs."""

        def attempt() -> str:
            # Once the command has returned, the replica either answers or has failed.
            is_final = starter.poll() is not None
            try:
                return get(self.original.port, TIMED)
            except OSError as error:
                if is_final:
                    raise RuntimeError(f"the replica doesn't answer: {error}") from error
                raise

        try:
            expect(json.loads(wait_until(attempt, "an answer")), self.original.answer)
        except Exception as error:
            for row in self.lab.snapfs("ps"):
                log = self.lab.snapfs("logs", row["replica"])["log"]
                error.add_note(f"The replica {row} printed:\n{log[-3000:]}")
            raise

    def _await_fill(self, trial: Trial) -> None:
        """Wait until all memory has arrived. The first answer's time stands even if it doesn't."""
        try:
            with time_limit(FILL_DEADLINE):
                wait_until(trial.is_filled, "the fill")
        except RuntimeError as error:
            self.lab.fail(f"The fill after {trial.result.name}", str(error))
