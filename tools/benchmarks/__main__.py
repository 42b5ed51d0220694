"""Run snapfs beside its peers, in turns.

The scenarios of the fast profile, which `fast` runs together, use nginx on a RAM disk over TLS. The
others use MinIO behind a shaped link, and are those that run by default.

SNAPFS_* variables reach snapfs, apart from those that name a store, a cache, a state folder, a
settings file or an AWS profile.
"""

import argparse
import os
import signal
import sys
import time
import traceback
from contextlib import ExitStack, nullcontext
from pathlib import Path

from tools.benchmarks import (
    containers,
    fast,
    files,
    fleet,
    forks,
    herd,
    keys,
    report,
    restores,
    role,
    services,
    serving,
    storage,
)
from tools.benchmarks.fastlab import open_fast_lab
from tools.benchmarks.lab import Lab, open_lab, time_limit


def pod(lab: Lab):
    from tools.benchmarks import pods  # It needs grpc, which a bundle may lack.

    return pods.pod(lab)


# Each takes a `LinkLab` of its own, and yields `Comparison`s.
SHAPED = {
    "heap": restores.heap,
    "gpt2": restores.gpt2,
    "whole-heap": restores.whole_heap,
    "herd": herd.herd,
    "role": role.role,
    "keys": keys.first_answer,
    "large-heap": restores.large_heap,
    "generations": restores.generations,
    "forks": forks.forks,
    "serve": serving.serve,
    "sleep": services.sleep,
    "container": containers.container,
    "rebuild": containers.rebuild,
    "pod": pod,
    "torch": files.import_torch,
    "read": files.large_file,
    "tree": files.large_tree,
    "fleet": fleet.fleet,
    "publish": storage.publish,
    "stored": storage.stored,
    "memory": storage.memory,
}
# These share one `FastLab`, so that their data is made only once.
FAST = {
    "fast-read": fast.read,
    "fast-extract": fast.extract,
    "fast-publish": fast.publish,
    "fast-maintain": fast.maintain,
    "fast-restore": fast.restore,
    "fast-mapped": fast.mapped,
    "fast-checkpoint": fast.checkpoint,
    "fast-keys": keys.rates,
}
SCENARIOS = SHAPED | FAST


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    names = [*SCENARIOS, "fast"]
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(names))
    parser.add_argument("--runs", type=int, default=3, help="turns for each contender (3)")
    parser.add_argument(
        "--gib", type=float, default=4, help="the size of the fast profile's data (4)"
    )
    parser.add_argument(
        "--only", action="append", default=[], metavar="TEXT",
        help="run only contenders with this in the name; give it again to add others",
    )  # fmt: skip
    parser.add_argument("--traces", type=Path, metavar="DIR", help="keep snapfs's timelines here")
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results"), metavar="DIR",
        help="for the table, the JSON and the chart; a scenario replaces its earlier results there",
    )  # fmt: skip
    args = parser.parse_args()
    if unknown := [name for name in args.scenarios if name not in names]:
        parser.error(f"no scenario is called {unknown[0]}: choose from {', '.join(names)}")
    if args.runs < 1:
        parser.error("--runs takes 1 or more")
    if not 1 / 64 <= args.gib <= 1024:
        parser.error("--gib takes a number from 0.016 to 1024")
    groups = [FAST if name == "fast" else [name] for name in args.scenarios] or [SHAPED]
    args.scenarios = list(dict.fromkeys(name for group in groups for name in group))
    return args


def run(name: str, lab: Lab, out: Path) -> bool:
    """Print and save each comparison as it comes, and return whether every contender finished."""
    comparisons = []
    with time_limit(lab.deadline):  # The trials have limits of their own, so this is for the rest.
        for found in SCENARIOS[name](lab):
            comparisons.append(report.summary(found))
            print(report.tables(comparisons[-1:]), flush=True)
            report.save(out, name, comparisons, order=list(SCENARIOS))
    return not any(comparison["failures"] for comparison in comparisons)


def main() -> None:
    args = parse()
    if os.geteuid():
        sys.exit("tools/bench restores processes, which takes root. Run it with sudo.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    options, failed, fast_lab = (args.runs, args.only, args.traces), [], None
    with ExitStack() as stack:
        for name in args.scenarios:
            start = time.monotonic()
            try:
                if name in FAST and not fast_lab:
                    fast_lab = stack.enter_context(open_fast_lab(args.gib, *options))
                with nullcontext(fast_lab) if name in FAST else open_lab(*options) as lab:
                    failed += [] if run(name, lab, args.out) else [name]
            except Exception:
                traceback.print_exc()
                failed.append(name)
            print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    report.draw(args.out)
    print(f"the results are in {args.out}", file=sys.stderr)
    if failed:
        sys.exit(f"these scenarios failed, in part or in whole: {', '.join(failed)}")


main()
