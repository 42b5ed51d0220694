"""Run snapfs beside its peers, in turns, against MinIO behind a shaped link."""

import argparse
import os
import signal
import sys
from pathlib import Path

from tools.benchmarks import containers, files, fleet, forks, report, restores, serving, storage
from tools.benchmarks.lab import open_lab

# Each takes a `Lab` and yields `Comparison`s.
SCENARIOS = {
    "heap": restores.heap,
    "gpt2": restores.gpt2,
    "large-heap": restores.large_heap,
    "generations": restores.generations,
    "forks": forks.forks,
    "serve": serving.serve,
    "container": containers.container,
    "rebuild": containers.rebuild,
    "torch": files.import_torch,
    "read": files.large_file,
    "tree": files.large_tree,
    "fleet": fleet.fleet,
    "publish": storage.publish,
    "stored": storage.stored,
    "memory": storage.memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--runs", type=int, default=3, help="turns for each contender (3)")
    parser.add_argument("--only", metavar="TEXT", help="run only contenders with this in the name")
    parser.add_argument("--traces", type=Path, metavar="DIR", help="keep snapfs's timelines here")
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results"), metavar="DIR",
        help="for the table, the JSON and the chart; a scenario replaces its earlier results there",
    )  # fmt: skip
    args = parser.parse_args()
    if unknown := [name for name in args.scenarios if name not in SCENARIOS]:
        parser.error(f"no scenario is called {unknown[0]}: choose from {', '.join(SCENARIOS)}")
    if args.runs < 1:
        parser.error("--runs takes 1 or more")
    if os.geteuid():
        sys.exit("tools/bench restores processes, which takes root. Run it with sudo.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for name in args.scenarios or SCENARIOS:
        with open_lab(args.runs, args.only, args.traces) as lab:
            comparisons = [report.summary(found) for found in SCENARIOS[name](lab)]
        print(report.tables(comparisons), flush=True)
        report.save(args.out, name, comparisons, order=list(SCENARIOS))
    print(f"wrote results.json, results.md and chart.svg in {args.out}", file=sys.stderr)


main()
