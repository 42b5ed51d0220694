"""Time a GPU server's first answer: cold, with the CUDA checkpoint API and CRIU, and with snapfs.

The weights, the raw images and the stores are all on a RAM disk, so that no contender waits for
storage. Every answer must match the original process's answer bit for bit, without recompiling any
graph.
"""

import argparse
import json
import os
import signal
import sys
import tarfile
from contextlib import ExitStack
from pathlib import Path

from snapfs.gpu import devices
from snapfs.gpu.driver import SHORT_DEADLINE, Driver
from snapfs.gpu.errors import GpuError
from tools.benchmarks import report
from tools.benchmarks.gpu import rows
from tools.benchmarks.gpu.lab import GpuLab
from tools.benchmarks.gpu.parts import PARTS
from tools.benchmarks.lab import ram_disk

SERVER = Path(__file__).resolve().parents[2] / "examples/gpu_server.py"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench-gpu", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add(
        "size", nargs="?", choices=("tiny", "2b", "7b"), default="7b",
        help="the model (7b, which takes 120 GiB of RAM with the default KV cache)",
    )  # fmt: skip
    add(
        "--parts", type=lambda text: text.split(","), default=list(PARTS), metavar="PART,...",
        help=f"the parts to run, in this order ({','.join(PARTS)})",
    )  # fmt: skip
    add("--cache-gib", type=float, default=24, metavar="N", help="the size of the KV cache (24)")
    add("--runs", type=int, default=3, help="turns for each contender, but one for a slow one (3)")
    add("--second-start", action="store_true", help="also measure what a second start stores")
    add("--out", type=Path, default=Path("bench-results"), metavar="DIR", help="for gpu.{md,json}")
    add("--traces", type=Path, metavar="DIR", help="for traces.tar.gz: timelines, phases and logs")
    add(
        "--server", type=Path, default=SERVER, metavar="FILE",
        help="a program with the commands and the answers of the example server",
    )  # fmt: skip
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]}: choose from {', '.join(PARTS)}")
    if args.runs < 1:
        parser.error("--runs takes 1 or more")
    if not args.server.is_file():
        parser.error(f"--server names {args.server}, which is not a file")
    args.server = args.server.resolve()
    return args


def save(lab: GpuLab, machine: str) -> str:
    """Write the results and the traces so far, and return the tables."""
    args = lab.args
    found = [*map(report.summary, rows.comparisons(lab.results, lab.model, args.cache_gib))]
    text = f"{machine}\n\n{report.tables(found)}"
    (args.out / "gpu.md").write_text(text)
    (args.out / "gpu.json").write_text(json.dumps({"gpu": machine, "results": found}))
    if args.traces:
        with tarfile.open(args.traces / "traces.tar.gz", "w:gz", compresslevel=1) as archive:
            for pattern in ("traces/*", "state/logs/*", "*.log"):
                for path in lab.folder.glob(pattern):
                    archive.add(path, path.relative_to(lab.folder))
    return text


def main() -> None:
    args = parse()
    if os.geteuid():
        sys.exit("tools/bench-gpu restores processes, which takes root. Run it with sudo.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        driver = stack.enter_context(Driver(SHORT_DEADLINE))
        try:
            worker = driver.inventory()
        except GpuError as error:
            sys.exit(f"tools/bench-gpu: {error}")
        machine = f"{devices.models(worker['devices'])}, driver {worker['driver']}"
        for folder in filter(None, (args.out, args.traces)):
            folder.mkdir(parents=True, exist_ok=True)
        lab = GpuLab(args, driver, stack.enter_context(ram_disk()), stack)
        for name in args.parts:
            try:
                with lab.step(f"The part `{name}`"):
                    PARTS[name](lab)
            finally:
                tables = save(lab, machine)
    print(tables)
    sys.exit(any(result.failure for result in lab.results.values()))


if __name__ == "__main__":
    main()
