"""`snapfs serve` with the sentence-transformers example, against starting the model cold."""

import json
import os
import sys
import urllib.request
from pathlib import Path

from tools import servers
from tools.benchmarks.lab import (
    SNAPFS,
    TIMEOUT,
    Comparison,
    LinkLab,
    Target,
    Trial,
    expect,
    wait_until,
)

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "embedder.py"
QUESTION = {"first": "A cat sleeps.", "second": "A kitten naps."}

# The fastest possible cold start: it loads only the class, with no server, and prints its answer.
_ALONE = """
import json, os, runpy, sys
model = runpy.run_path(sys.argv[1])["Embedder"]()
print(model.similarity(**json.loads(sys.argv[2])), flush=True)
os._exit(0)
"""
COLD, WARM = "cold start, from local disk", "snapfs serve, warm cache"


def serve(lab: LinkLab):
    alone = sys.executable, "-c", _ALONE, EXAMPLE, json.dumps(QUESTION)
    lab.env["HF_HUB_CACHE"] = str(models := lab.folder / "models")
    # This also downloads the model, so that no contender's time includes the download.
    right = float(lab.run(*alone))
    lab.env["HF_HUB_OFFLINE"] = "1"
    (port,) = servers.free_ports(1)

    def ask() -> list[float]:
        url, body = f"http://127.0.0.1:{port}/similarity", json.dumps(QUESTION).encode()
        with urllib.request.urlopen(url, body, TIMEOUT) as reply:
            return [json.load(reply)]

    def first_answer(trial: Trial, restored: bool) -> None:
        words = "serve", "embedder", f"{EXAMPLE}:Embedder", "--port", port
        with trial.timed():
            process = trial.start_replica(*words)
            expect(wait_until(lambda: process.poll() or ask(), "an answer"), [right])
        expect(trial.result_of(process)["restored"], restored)

    # The first start takes the snapshot, and the second records its working set.
    for restored in (False, True):
        with lab.trial() as trial:
            first_answer(trial, restored)
    lab.snapfs("prefetch", "embedder", "--hot")  # It fails if nothing was recorded.

    def cold(trial: Trial) -> None:
        with trial.timed():
            expect(float(trial.run(*alone, watch=False)), right)

    def warm(trial: Trial) -> None:
        lab.run("env", f"SNAPFS_CACHE={trial.folder}/cache", *SNAPFS, "prefetch", "embedder")
        os.sync()
        first_answer(trial, True)

    def empty(trial: Trial) -> None:
        trial.env["SNAPFS_STATE"] = str(trial.folder / "state")  # No file has been hashed yet.
        first_answer(trial, True)

    def without_model(trial: Trial) -> None:
        trial.cleanup.callback(models.rename(trial.folder / "models").rename, models)
        empty(trial)

    new = "snapfs serve, new worker"
    contenders = {WARM: warm, new: empty, f"{new} without the model": without_model, COLD: cold}
    results = lab.race("worker", contenders)
    ratio = results[COLD].median / results[WARM].median
    target = Target("sooner than a cold start, from a warm cache", ratio, at_least=5)
    yield Comparison("`serve` with all-MiniLM-L6-v2, first answer, *worker*", results, [target])
