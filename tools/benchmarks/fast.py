"""The scenarios of the fast profile: how fast bytes move when the network is no limit."""

import math
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tools.benchmarks import files, peers
from tools.benchmarks.fastlab import WEIGHTS, FastLab
from tools.benchmarks.lab import Comparison, Result, Target, Trial, expect
from tools.benchmarks.restores import DOWNLOAD, RECORDED, UNRECORDED
from tools.benchmarks.workload import Workload

MIB_A_CORE = 128
CPU_COLUMNS = "The three columns after GB/s are CPU seconds for each GiB."


def read(lab: FastLab):
    weights, ref = lab.weights, lab.published["ref"]

    def dd(attach: Callable[[Trial], Path], is_peer: bool = False):
        def contender(trial: Trial) -> None:
            path = attach(trial) / weights.path.name
            with trial.timed():
                trial.run("dd", f"if={path}", f"of={os.devnull}", "bs=4M", watch=False)
            weights.check(path, sample=is_peer)

        return contender

    def warm(trial: Trial) -> Path:
        trial.snapfs("prefetch", ref)
        return files.mount(trial, ref)

    def rclone(backend: str, settings: list[str]):
        return dd(lambda trial: peers.rclone_mount(trial, WEIGHTS, settings, backend), is_peer=True)

    ours = {"snapfs": dd(lambda trial: files.mount(trial, ref)), "snapfs, warm cache": dd(warm)}
    theirs = {f"rclone mount, {name}": rclone(*way) for name, way in peers.FAST_MOUNTS.items()}
    local = {"the RAM disk itself": dd(lambda _: weights.path.parent, is_peer=True)}
    results = lab.take_turns(ours | theirs | local)
    cold, cached = (results[name] for name in ours)
    targets = [
        _rate(lab, "from an empty cache", cold, 2.5),
        Target("over the best `rclone mount`", _best(results, theirs) / cold.median, at_least=2),
        _rate(lab, "from a warm cache", cached, 3.5),
    ]
    yield _comparison(lab, "Sequential read of {} of bf16 from a mount", results, targets)


def extract(lab: FastLab):
    weights, ref = lab.weights, lab.published["ref"]

    def snapfs(trial: Trial) -> None:
        with trial.timed():
            trial.snapfs("extract", ref, trial.folder / "copy")
        weights.check(trial.folder / "copy" / weights.path.name)

    def rclone(backend: str, settings: list[str]):
        def contender(trial: Trial) -> None:
            with trial.timed():
                copy = peers.download(trial, WEIGHTS, settings, backend)
            weights.check(copy / weights.path.name)

        return contender

    theirs = {f"rclone copy, {name}": rclone(*way) for name, way in peers.FAST_DOWNLOADS.items()}
    results = lab.take_turns({"snapfs extract": snapfs} | theirs)
    times = {name: results[f"rclone copy, {name}"].median for name in peers.FAST_DOWNLOADS}
    lab.best_download = min(times, key=lambda name: (math.isnan(times[name]), times[name]))
    target = _rate(lab, "`extract`", results["snapfs extract"], 2.5)
    yield _comparison(lab, "Extract {} of bf16", results, [target])


def publish(lab: FastLab):
    def snapfs(trial: Trial) -> None:
        store, source = trial.folder / "store", lab.weights.path.parent
        with trial.timed():
            done = trial.snapfs("publish", WEIGHTS, source, "--store", store, *trial.tracing())
        expect(done["new_bytes"], lab.size)
        _check_store(lab, trial, store)

    results = lab.take_turns({"snapfs publish": snapfs})
    target = _rate(lab, "`publish`", results["snapfs publish"], 1.5)
    yield _comparison(lab, "Publish {} of bf16 to a directory", results, [target])


def maintain(lab: FastLab):
    ref = lab.published["ref"]

    def prefetch(trial: Trial) -> None:
        with trial.timed():
            trial.snapfs("prefetch", ref)
        expect(trial.snapfs("prefetch", ref)["fetched_bytes"] < lab.size // 100, True)

    def copy(trial: Trial) -> None:
        with trial.timed():
            done = trial.snapfs("copy", ref, trial.folder / "store")
        expect(done["id"], lab.published["id"])
        _check_store(lab, trial, trial.folder / "store")

    def verify(trial: Trial) -> None:
        with trial.timed():
            trial.snapfs("verify", ref)

    contenders = {
        "snapfs prefetch": prefetch,
        "snapfs copy, to a directory": copy,
        "snapfs verify": verify,
    }
    yield _comparison(lab, "Prefetch, copy and verify {} of bf16", lab.take_turns(contenders), [])


def restore(lab: FastLab):
    server = Workload(lab, "heap_server.py", lab.size >> 20)
    images, plain, recorded = (lab.objects / name for name in ("images", "plain", "recorded"))

    def snapfs(store: Path):
        return server.restore("heap", "/check", "--store", f"s3://{lab.bucket}/{store.name}")

    def download(trial: Trial) -> Path:
        backend, settings = peers.FAST_DOWNLOADS[lab.best_download]
        return peers.download(trial, images.name, settings, backend)

    def dump() -> None:
        server.dump(pid, images)
        lab.link.list_once(images.name)

    def save() -> None:
        lab.snapfs("checkpoint", "heap", "--pid", pid, "--store", plain)

    def record() -> None:
        # A working set belongs to a snapshot id, so it is recorded in a second store.
        shutil.copytree(plain, recorded, copy_function=os.link)
        server.record("heap", "/check", "--store", recorded)

    with ExitStack() as stack:
        for folder in (images, plain, recorded):
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with server.running("/check") as pid:
            failed = lab.prepare(dump, DOWNLOAD) | lab.prepare(save, RECORDED, UNRECORDED)
        failed = lab.prepare(record, RECORDED) | failed
        ours = {RECORDED: snapfs(recorded), UNRECORDED: snapfs(plain)}
        results = lab.take_turns(ours | {DOWNLOAD: server.stock(download, route="/check")} | failed)
    theirs = results[DOWNLOAD].median
    targets = [
        Target(
            f"{name}, sooner than download plus restore", theirs / results[name].median, at_least=2
        )
        for name in ours
    ]
    yield _comparison(lab, "Restore a heap of {}, then read every page", results, targets)


def mapped(lab: FastLab):
    """Restore a server that maps its weights, on a worker that lacks their file."""
    os.link(lab.weights.path, path := lab.folder / "mapped.bin")
    server = Workload(lab, "weights_server.py", path)
    images, plain, recorded = (lab.objects / name for name in ("images", "plain", "recorded"))

    def snapfs(store: Path, route: str = "/answer"):
        return server.restore("model", route, "--store", f"s3://{lab.bucket}/{store.name}")

    def download(trial: Trial) -> Path:
        backend, settings = peers.FAST_DOWNLOADS[lab.best_download]
        with ThreadPoolExecutor() as pool:
            copies = [
                pool.submit(peers.download, trial, name, settings, backend)
                for name in (WEIGHTS, images.name)
            ]
        trial.cleanup.callback((copies[0].result() / lab.weights.path.name).rename(path).unlink)
        return copies[1].result()

    with ExitStack() as stack:
        for folder in (images, plain, recorded):
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with server.running("/answer", "/part") as pid:
            server.dump(pid, images)
            lab.link.list_once(images.name)
            lab.snapfs("checkpoint", "model", "--pid", pid, "--store", plain)
        path.unlink()
        shutil.copytree(plain, recorded, copy_function=os.link)
        server.record("model", "/answer", "--store", recorded)
        contenders = {
            RECORDED: snapfs(recorded),
            UNRECORDED: snapfs(plain),
            f"{UNRECORDED}, an answer that reads 1/16": snapfs(plain, "/part"),
            DOWNLOAD: server.stock(download),
        }
        results = lab.take_turns(contenders)
    yield _comparison(lab, "Restore a server that maps {} of bf16, then read it all", results, [])


def checkpoint(lab: FastLab):
    server = Workload(lab, "heap_server.py", lab.size >> 20)
    frozen = {name: Result(name) for name in ("snapfs checkpoint", "`criu dump` alone")}

    def timed(trial: Trial, dump: Callable[[], object]) -> None:
        server.ask("/pause")
        server.await_idle(pid)
        with trial.timed():
            dump()
        frozen[trial.result.name].values.append(float(server.ask("/pause")))
        expect(server.ask("/answer"), server.right["/answer"])

    def snapfs(trial: Trial) -> None:
        store = "--store", trial.folder / "store"
        flags = "--pid", pid, "--leave-running", *store, *trial.tracing()
        timed(trial, lambda: trial.snapfs("checkpoint", "heap", *flags))
        trial.snapfs("verify", "heap", *store)

    def criu(trial: Trial) -> None:
        timed(trial, lambda: trial.run(*server.dump_command(pid, trial.folder / "images")))

    with server.running("/answer") as pid:
        results = lab.take_turns(dict(zip(frozen, (snapfs, criu), strict=True)))
    title = "Checkpoint a heap of {} to a directory, with `--leave-running`"
    yield _comparison(lab, title, results, [])
    yield Comparison("How long the original is frozen for that checkpoint", frozen)


def _check_store(lab: FastLab, trial: Trial, store: Path) -> None:
    """Extract the weights from a store and check them, in a contender's first run only."""
    if len(trial.result.values) == 1:
        trial.snapfs("extract", WEIGHTS, trial.folder / "check", "--store", store)
        lab.weights.check(trial.folder / "check" / lab.weights.path.name)


def _best(results: dict[str, Result], names) -> float:
    return min((results[name].median for name in names if results[name].values), default=math.nan)


def _rate(lab: FastLab, what: str, result: Result, at_least: float) -> Target:
    return Target(what, lab.size / result.median / 1e9, at_least=at_least, unit=" GB/s")


def _comparison(lab: FastLab, title: str, results: dict[str, Result], targets: list[Target]):
    """Add the target for memory, and put the size in the title's braces."""
    peak = max(result.peak_memory for name, result in results.items() if name.startswith("snapfs"))
    each = (peak or math.nan) / 2**20 / len(os.sched_getaffinity(0))
    memory = Target("snapfs's own memory for each core", each, at_most=MIB_A_CORE, unit=" MiB")
    title = title.format(f"{lab.size / 2**30:.3g} GiB") + ", *fast*"
    return Comparison(title, results, [*targets, memory], size=lab.size, note=CPU_COLUMNS)
