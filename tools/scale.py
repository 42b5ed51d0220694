"""Run each verb at one size and at ten times that, and compare what it costs.

The store is a directory, so the figures are snapfs's own. Each verb runs in a new process that
has already loaded its modules. Time is CPU time, which other work on the machine changes least.
It fails if anything grows faster than its work, or the first byte costs more in a larger store.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from snapfs import Client, settings
from snapfs.format.ref import Ref
from snapfs.reader import Reader
from snapfs.telemetry import trace

PRELOADED = [
    "snapfs.chunker.floats",
    "snapfs.maintenance.collect",
    "snapfs.maintenance.copy",
    "snapfs.maintenance.verify",
    "snapfs.oci",
]
FILES_IN_FOLDER = 1000
# Ten times the work may cost this much more: sorting and B-trees add a logarithm, and runs vary.
LINEAR, CONSTANT = 13, 2
# Below this, a ratio of times says more about the clock than about snapfs.
LEAST_SECONDS = 0.02


def first_byte(client, ref, path):
    with Reader(settings.load(cache_size=0, cache=os.devnull)) as reader:
        assert reader.open(Ref(ref)).open(path.encode()).read(0, 1)


def walk(client, ref, count):
    with Reader(settings.load(cache_size=0, cache=os.devnull)) as reader:
        assert sum(1 for _ in reader.open(Ref(ref)).walk()) > count


def verify(client):
    assert client.verify()["ok"]


def _measured(folder, cache, work, arguments):
    os.environ.update(SNAPFS_STORE=f"{folder}/store", SNAPFS_CACHE=f"{folder}/{cache}")
    began = time.process_time()
    work(Client(), *arguments)
    return {
        "seconds": time.process_time() - began,
        "MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "requests": trace.counters()["requests"],
    }


def measure(folder, work, *arguments, cache="cache"):
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(1, forks) as pool:
        return pool.submit(_measured, folder, cache, work, arguments).result()


def many_files(folder, count):
    """One snapshot of `count` small files, no two alike."""
    tree = folder / "tree"
    for number in range(count):
        parent = f"{tree}/{number // FILES_IN_FOLDER}"
        if not number % FILES_IN_FOLDER:
            os.makedirs(parent)
        with open(f"{parent}/{number}", "wb", buffering=0) as file:
            file.write(b"%d\n" % number * 20)
    middle = f"{count // 2 // FILES_IN_FOLDER}/{count // 2}"
    yield "publish", LINEAR, measure(folder, Client.publish, "tree", tree)
    yield "publish again", LINEAR, measure(folder, Client.publish, "tree", tree)
    yield "first byte", CONSTANT, measure(folder, first_byte, "tree", middle)
    yield "walk", LINEAR, measure(folder, walk, "tree", count)
    yield "verify", LINEAR, measure(folder, verify)
    yield "gc", LINEAR, measure(folder, Client.gc)
    yield "copy", LINEAR, measure(folder, Client.copy, "tree", folder / "mirror")


def generations(client, tree, numbers):
    """Publish snapshots of 100 files, each with five files changed from the one before."""
    tree.mkdir(exist_ok=True)
    for number in numbers:
        draw = random.Random(number)
        for name in draw.sample(range(100), 5 if number else 100):
            (tree / str(name)).write_bytes(draw.randbytes(20_000))
        client.publish(f"s{number}", tree)


def remove_half(client, count):
    for number in range(0, count, 2):
        client.rm(f"s{number}")
    store = Path(os.environ["SNAPFS_STORE"])
    for path in store.rglob("*"):  # As if the grace period had passed.
        os.utime(path, (0, 0))


def many_snapshots(folder, count):
    tree = folder / "tree"
    measure(folder, generations, tree, range(count))
    more = range(count, count + 5), range(count + 5, count + 6)
    yield "publish five more", LINEAR, measure(folder, generations, tree, more[0])
    yield (
        "publish on a new worker",
        LINEAR,
        measure(folder, generations, tree, more[1], cache="new"),
    )
    yield "first byte", CONSTANT, measure(folder, first_byte, f"s{count // 2}", "50")
    yield "ls", LINEAR, measure(folder, Client.ls)
    yield "verify", LINEAR, measure(folder, verify)
    measure(folder, remove_half, count)
    yield "gc of half", LINEAR, measure(folder, Client.gc)


def compare(folder, scenario, size):
    runs = []
    for count in (size // 10, size):
        (work := folder / "work").mkdir()
        runs.append(list(scenario(work, count)))
        shutil.rmtree(work)
    for (verb, limit, small), (_, _, large) in zip(*runs, strict=True):
        least = {"seconds": LEAST_SECONDS}
        ratios = {what: large[what] / max(small[what], least.get(what, 1)) for what in small}
        passed = max(ratios.values()) <= limit
        yield {"verb": verb, "small": small, "large": large, "ratios": ratios, "passed": passed}


def show(what, size, rows):
    print(f"\n| From {size // 10:,} to {size:,} {what} | CPU seconds | Peak MiB | Requests |")
    print("|---|---|---|---|")
    for row in rows:
        small, large = row["small"], row["large"]
        cells = [
            f"{small[unit]:{form}} to {large[unit]:{form}} ({row['ratios'][unit]:.1f}x)"
            for unit, form in (("seconds", ".2f"), ("MiB", ".0f"), ("requests", ","))
        ]
        verb = row["verb"] + ("" if row["passed"] else " (GROWS TOO FAST)")
        print("|", " | ".join([verb, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="tools/bench-scale", description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000, help="the larger size; 0 for none")
    parser.add_argument("--snapshots", type=int, default=1000, help="the larger size; 0 for none")
    parser.add_argument(
        "--folder", default="/var/tmp",
        help="where to work. A tmpfs with 6 GiB keeps the larger size off the disk too.",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if any(size and size < 10 for size in (args.files, args.snapshots)):
        parser.error("a size is 0, or at least 10.")
    os.environ["SNAPFS_CONFIG"] = os.devnull
    results = {}
    with tempfile.TemporaryDirectory(None, "scale-", args.folder) as folder:
        for what, scenario in (("snapshots", many_snapshots), ("files", many_files)):
            if size := getattr(args, what):
                results[what] = list(compare(Path(folder), scenario, size))
                if not args.json:
                    show(what, size, results[what])
    if args.json:
        print(json.dumps(results))
    return not all(row["passed"] for rows in results.values() for row in rows)


if __name__ == "__main__":
    sys.exit(main())
