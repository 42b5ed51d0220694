"""The parts of the GPU benchmark. Each starts its own servers, and can run without the others."""

import json
import shutil
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from snapfs.restore.criu import program as criu
from tools.benchmarks.gpu import network, rows
from tools.benchmarks.gpu.lab import TIMED, GpuLab, Original
from tools.benchmarks.gpu.memory import PeakMemory
from tools.benchmarks.gpu.rows import GIB
from tools.benchmarks.gpu.snapshot import Snapshot
from tools.benchmarks.lab import Trial, expect, time_limit
from tools.benchmarks.workload import OWN_PIDS, ask

MIB = 2**20
PLAIN = Path(__file__).with_name("plain.py")


def blocks(lab: GpuLab) -> None:
    """Measure the server that has its weights in `app.weights` and its cache in `app.scratch`."""

    def checkpoint(name: str) -> Snapshot:
        with lab.releasing_video(), ExitStack() as stack:
            original = lab.start(stack, "--blocks", "--cache-gib", lab.args.cache_gib)
            lab.await_answer(original)
            return Snapshot(lab, name, original, store)

    def second_replica(trial: Trial) -> None:
        free = lab.free_video()
        snapshot.restore(trial, netns=trial.cleanup.enter_context(network.new_namespace()))
        lab.note(rows.SECOND_VIDEO, (free - lab.free_video()) / GIB)

    def from_directory(trial: Trial) -> None:
        free = lab.free_video()
        lab.note(rows.PEAK_DIRECTORY, snapshot.restore(trial).total / GIB)
        lab.note(rows.FIRST_VIDEO, (free - lab.free_video()) / GIB)

    def over_https(trial: Trial) -> None:
        peak = snapshot.restore(trial, https=True)
        lab.note(rows.PEAK_HTTPS, peak.total / GIB)
        lab.note(rows.PEAK_UNCACHED, peak.without_cache / GIB)

    with lab.store() as store:
        snapshot = checkpoint(rows.CHECKPOINT)
        lab.note(rows.OWN_MEMORY, snapshot.original.memory / GIB)
        lab.note(rows.RAW, snapshot.saved["bytes"] / MIB)
        lab.note(rows.STORED, snapshot.saved["uploaded_bytes"] / MIB)
        lab.measure({rows.UNRECORDED: snapshot.restore}, runs=1)
        with lab.step("The recording, with second replicas beside it"), snapshot.recording():
            lab.measure({rows.SECOND: second_replica})
        lab.measure({rows.DIRECTORY: from_directory, rows.HTTPS: over_https})
        if lab.args.second_start:
            second = checkpoint(rows.SECOND_CHECKPOINT)
            lab.note(rows.ADDED_BY_START, second.saved["uploaded_bytes"] / MIB)
        with time_limit(lab.deadline):
            files = lab.snapfs("publish", "weights", lab.weights, "--store", store)
        lab.note(rows.WEIGHT_FILES, files["bytes"] / MIB)
        lab.note(rows.ADDED_BY_FILES, files["uploaded_bytes"] / MIB)


def peers(lab: GpuLab) -> None:
    """Measure a cold start of the unmodified server, and the checkpoint API with plain CRIU."""
    images = lab.folder / "images"

    def plain(action: str, *flags: object) -> list[object]:
        return [
            *(sys.executable, PLAIN, original.process.pid, criu.find(), action, *flags),
            *(*criu.COMMON_FLAGS, "--tcp-close", "--images-dir", images, "--work-dir", lab.folder),
        ]

    def dump(trial: Trial) -> None:
        flags = "--skip-in-flight", "--network-lock=skip", "--link-remap", "--ghost-limit=4095M"
        with trial.timed():
            trial.run(*plain("dump", "--tree", original.process.pid, *flags), watch=False)

    def restore(trial: Trial) -> None:
        with PeakMemory(lab.cache_disk) as peak, trial.timed():
            process = trial.start(*OWN_PIDS, *plain("restore", "--restore-detached"), watch=False)
            expect(json.loads(ask(original.port, TIMED, process)), original.answer)
        trial.result.peak_memory = max(trial.result.peak_memory, peak.total)
        printed = [line for line in process.log.read_text().splitlines() if line.startswith("{")]
        lab.note(rows.DRIVER, json.loads(printed[0])["seconds"])

    if not lab.is_compiled:
        with lab.releasing_video(), ExitStack() as stack:
            lab.await_answer(lab.start(stack))
    images.mkdir()
    try:
        with lab.releasing_video(), ExitStack() as stack:
            start = time.perf_counter()
            original = lab.start(stack, "--cache-gib", lab.args.cache_gib)
            lab.await_answer(original)
            lab.note(rows.COLD, time.perf_counter() - start)
            lab.measure({rows.PLAIN_CHECKPOINT: dump}, runs=1)
        if not lab.results[rows.PLAIN_CHECKPOINT].failure:
            lab.note(rows.PLAIN_IMAGE, sum(path.stat().st_size for path in images.iterdir()) / MIB)
            lab.measure({rows.PLAIN: restore})
    finally:
        shutil.rmtree(images)


def unmodified(lab: GpuLab) -> None:
    """Measure snapfs on the server that doesn't import it, without the KV cache and with it."""
    with ExitStack() as first, ExitStack() as second:
        small = lab.start(first)
        # These starts are not timed, so they overlap, unless both would write the compiler's cache.
        if not lab.is_compiled:
            lab.await_answer(small)
        large = lab.start(second, "--cache-gib", lab.args.cache_gib)
        for original in (small, large):
            lab.await_answer(original)
        with lab.step("The unmodified server without the cache"), first:
            _without_cache(lab, small)
        with lab.store() as store:
            snapshot = Snapshot(lab, rows.ZEROS_CHECKPOINT, large, store)
            lab.measure({rows.ZEROS: snapshot.restore}, runs=1)


def _without_cache(lab: GpuLab, original: Original) -> None:
    with lab.store() as store:
        snapshot = Snapshot(lab, rows.SMALL_CHECKPOINT, original, store)
        with snapshot.recording():
            pass
        remote = partial(snapshot.restore, https=True)
        lab.measure({rows.SMALL_DIRECTORY: snapshot.restore, rows.SMALL_HTTPS: remote})


PARTS = {part.__name__: part for part in (blocks, peers, unmodified)}
