"""`snapfs serve` with the sentence-transformers example, against starting the model cold."""

import json
import os
import sys
from pathlib import Path

from tools import servers
from tools.benchmarks import load
from tools.benchmarks.lab import (
    SNAPFS,
    Comparison,
    LinkLab,
    Target,
    Trial,
    expect,
    wait_until,
)

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "embedder.py"
BODY = json.dumps({"first": "A cat sleeps.", "second": "A kitten naps."}).encode()

# The fastest possible cold start: it loads only the class, with no server, and prints its answer.
_ALONE = """
import json, os, runpy, sys
model = runpy.run_path(sys.argv[1])["Embedder"]()
print(model.similarity(**json.loads(sys.argv[2])), flush=True)
os._exit(0)
"""
COLD, WARM = "cold start, from local disk", "snapfs serve, warm cache"


class Embedder:
    """The example's snapshot in a lab's store, with a working set, and the ways to start it."""

    def __init__(self, lab: LinkLab) -> None:
        self._lab, self._alone = lab, (sys.executable, "-c", _ALONE, EXAMPLE, BODY.decode())
        self.models = lab.folder / "models"
        lab.env["HF_HUB_CACHE"] = str(self.models)
        # This also downloads the model, so that no contender's time includes the download.
        self.right = float(lab.run(*self._alone))
        lab.env["HF_HUB_OFFLINE"] = "1"
        (self._port,) = servers.free_ports(1)
        self.words = "serve", "embedder", f"{EXAMPLE}:Embedder", "--port", self._port
        # The first start takes the snapshot, and the second records its working set.
        for restored in (False, True):
            with lab.trial() as trial:
                self.first_answer(trial, restored)
        lab.snapfs("prefetch", "embedder", "--hot")  # It fails if nothing was recorded.

    def ask(self) -> list[float]:
        return [json.loads(load.ask(self._port, "/similarity", BODY))]

    def first_answer(self, trial: Trial, restored: bool = True) -> None:
        with trial.timed():
            process = trial.start_replica(*self.words)
            expect(wait_until(lambda: process.poll() or self.ask(), "an answer"), [self.right])
        expect(trial.result_of(process)["restored"], restored)

    def fill_cache(self, trial: Trial) -> None:
        self._lab.run("env", f"SNAPFS_CACHE={trial.folder}/cache", *SNAPFS, "prefetch", "embedder")
        os.sync()

    def cold(self, trial: Trial) -> None:
        with trial.timed():
            expect(float(trial.run(*self._alone, watch=False)), self.right)

    def warm(self, trial: Trial) -> None:
        self.fill_cache(trial)
        self.first_answer(trial)


def serve(lab: LinkLab):
    model = Embedder(lab)

    def empty(trial: Trial) -> None:
        trial.env["SNAPFS_STATE"] = str(trial.folder / "state")  # No file has been hashed yet.
        model.first_answer(trial)

    def without_model(trial: Trial) -> None:
        trial.cleanup.callback(model.models.rename(trial.folder / "models").rename, model.models)
        empty(trial)

    new = "snapfs serve, new worker"
    contenders = {WARM: model.warm, new: empty, f"{new} without the model": without_model}
    results = lab.race("worker", contenders | {COLD: model.cold})
    ratio = results[COLD].median / results[WARM].median
    target = Target("sooner than a cold start, from a warm cache", ratio, at_least=5)
    yield Comparison("`serve` with all-MiniLM-L6-v2, first answer, *worker*", results, [target])
