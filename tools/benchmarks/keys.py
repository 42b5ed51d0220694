"""What encryption and signatures cost: the same work on a plain store and on one with both."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial

from tools import keys as throwaway
from tools.benchmarks import files
from tools.benchmarks.fastlab import WEIGHTS, FastLab
from tools.benchmarks.lab import SNAPFS, WORKLOADS, Comparison, Lab, LinkLab, Target, Trial, expect
from tools.benchmarks.workload import Workload

PLAIN, KEYED = "plain", "encrypted and signed"
# The differences are smaller than the noise of three runs, so this multiplies the number of runs.
MORE_RUNS = 3
HEAP_MIB = 1024
# With a heap this small, nothing hides the fixed costs.
SMALL_HEAP_MIB = 4

Contender = Callable[[Trial], None]


def first_answer(lab: LinkLab):
    keys = throwaway.make(lab.folder / "keys").variables()
    stores = {PLAIN: {}, KEYED: keys | {"SNAPFS_STORE": f"{lab.store}-keyed"}}
    _snapfs(lab, stores[KEYED], "init")
    cases: dict[str, Contender] = {}
    for name, mib in (("1 GiB heap", HEAP_MIB), ("4 MiB heap", SMALL_HEAP_MIB)):
        server, ref = Workload(lab, "heap_server.py", mib), f"heap{mib}"
        with server.running("/answer") as pid:
            id = server.checkpoint(pid, ref)["id"]
        server.record(ref)
        _copy(lab, ref, stores[KEYED])
        cases[f"restore a {name}"] = server.restore(ref)
        cases[f"restore a {name} by its id"] = server.restore(f"{ref}@{id}")

    ready = "--ready", server.url("/answer")
    command = sys.executable, WORKLOADS / "heap_server.py", server.port, SMALL_HEAP_MIB

    def run(trial: Trial, is_restored: bool = True) -> None:
        with trial.timed():
            # `start_replica` adds its flags at the end, which would be the workload's.
            process = trial.start(
                *SNAPFS, "run", "ran", "--detach", "--json", *ready, "--", *command
            )
            expect(server.ask("/answer", process), server.right["/answer"])
        started = trial.result_of(process)
        trial.snapfs("stop", started["replica"], "--grace=0")
        expect(started["restored"], is_restored)

    # The first start takes the snapshot, and the second records its working set.
    for settings in stores.values():
        for is_restored in (False, True):
            with lab.trial() as trial:
                trial.env |= settings
                run(trial, is_restored)
    cases["`run` a 4 MiB heap"] = run

    results = lab.race("worker", _paired(cases, stores), lab.runs * MORE_RUNS)
    targets = [
        Target(f"{case}, time over plain", _ratio(results, case), at_most=1.1) for case in cases
    ]
    yield Comparison("First answer from an encrypted, signed store", results, targets)


def rates(lab: FastLab):
    weights, keys = lab.weights, throwaway.make(lab.folder / "keys").variables()
    server = Workload(lab, "heap_server.py", lab.size >> 20)
    folder = lab.objects / "keyed"
    local = keys | {"SNAPFS_STORE": str(folder)}
    stores = {PLAIN: {}, KEYED: keys | {"SNAPFS_STORE": f"s3://{lab.bucket}/{folder.name}"}}

    def read(trial: Trial) -> None:
        path = files.mount(trial, WEIGHTS) / weights.path.name
        with trial.timed():
            trial.run("dd", f"if={path}", f"of={os.devnull}", "bs=4M", watch=False)
        weights.check(path)

    def extract(trial: Trial) -> None:
        with trial.timed():
            trial.snapfs("extract", WEIGHTS, trial.folder / "copy")
        weights.check(trial.folder / "copy" / weights.path.name)

    def publish(trial: Trial) -> None:
        trial.snapfs("init", *(store := ("--store", trial.folder / "store")))
        with trial.timed():
            done = trial.snapfs("publish", WEIGHTS, weights.path.parent, *store)
        expect((done["id"], done["new_bytes"]), (lab.published["id"], lab.size))

    results = {}
    try:
        _snapfs(lab, local, "init")
        with server.running("/check") as pid:
            server.checkpoint(pid, "heap")
        server.record("heap", "/check")
        for ref in (lab.published["ref"], "heap"):
            _copy(lab, ref, local)
        cases = {
            "read from a mount": read,
            "extract": extract,
            "publish": publish,
            "restore a heap and read it": server.restore("heap", "/check"),
        }
        # Each case has its own turns, so that both of its rows run after the same kind of work.
        for case, work in cases.items():
            results |= lab.take_turns(_paired({case: work}, stores))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    targets = [
        Target(f"{case}, rate over plain", 1 / _ratio(results, case), at_least=0.85)
        for case in cases
    ]
    title = f"{lab.size / 2**30:.3g} GiB in an encrypted, signed store, *fast*"
    yield Comparison(title, results, targets, size=lab.size)


def _paired(cases: dict[str, Contender], stores: dict[str, dict[str, str]]) -> dict[str, Contender]:
    def contender(work: Contender, settings: dict[str, str], trial: Trial) -> None:
        trial.env |= settings
        work(trial)

    return {
        _name(case, kind): partial(contender, work, settings)
        for case, work in cases.items()
        for kind, settings in stores.items()
    }


def _name(case: str, kind: str) -> str:
    return f"snapfs, {case}, {kind}"


def _ratio(results, case: str) -> float:
    return results[_name(case, KEYED)].median / results[_name(case, PLAIN)].median


def _snapfs(lab: Lab, settings: dict[str, str], *words: object) -> None:
    lab.run("env", *(f"{name}={value}" for name, value in settings.items()), *SNAPFS, *words)


def _copy(lab: Lab, ref: str, settings: dict[str, str]) -> None:
    """Copy a snapshot from the lab's plain store, so that both stores hold the same one."""
    unchecked = settings | {"SNAPFS_STORE": lab.env["SNAPFS_STORE"], "SNAPFS_ALLOWED_SIGNERS": ""}
    _snapfs(lab, unchecked, "copy", ref, settings["SNAPFS_STORE"], "--from-plain")
