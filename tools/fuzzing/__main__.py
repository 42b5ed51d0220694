"""Fuzz each parser in a process of its own. A finding is kept in .tools/fuzz/TARGET/.

A crash, an error that the parser doesn't promise, twenty seconds on one input and a gigabyte of
memory are all findings. Turn each into a line of tests/tools/test_fuzzing.py.
"""

import argparse
import multiprocessing
import os
import re
import sys
from multiprocessing.connection import wait
from pathlib import Path

from tools.fuzzing import targets

FOLDER = Path(".tools/fuzz")
LIMITS = [
    "-len_control=20",
    "-timeout=20",
    "-rss_limit_mb=1024",
    "-max_len=16384",
    "-print_final_stats=1",
]


def fuzz(name, target, seconds):
    import atheris

    (corpus := FOLDER / name / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    with (FOLDER / name / "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    flags = [*LIMITS, f"-max_total_time={seconds}", f"-artifact_prefix={FOLDER / name}/"]

    def run(data):
        try:
            target(data)
        except Exception:
            # libFuzzer saves the input from an exit handler, which a forked process doesn't run.
            (FOLDER / name / "finding").write_bytes(data)
            raise

    atheris.Setup([name, *flags, str(corpus)], run)
    atheris.Fuzz()


def report(process):
    process.join()
    log = (FOLDER / process.name / "log").read_text(errors="replace")
    runs = int((re.findall(r"number_of_executed_units: (\d+)", log) or [0])[-1])
    print(f"{process.name}: {runs:,} inputs, {'FAILED' if process.exitcode else 'passed'}")
    if process.exitcode:
        lines = [line for line in log.splitlines() if not re.match("#|INFO|stat::", line)]
        print(*(f"    {line[:200]}" for line in lines[-30:]), sep="\n")
    sys.stdout.flush()
    return process.exitcode == 0


def main():
    parser = argparse.ArgumentParser(prog="tools/fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help="default: all; see --list")
    parser.add_argument("--list", action="store_true", help="name the targets")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="targets at a time")
    args = parser.parse_args()
    if args.list:
        return print(*targets(), sep="\n")
    import atheris

    for name in [name for name in os.environ if name.startswith("SNAPFS_")]:
        del os.environ[name]
    with atheris.instrument_imports(include=["snapfs", "tarfile"]):
        known = targets()
    if set(args.names) - set(known) or min(args.seconds, args.jobs) < 1:
        parser.error(f"give at least one second and one job, and any of: {', '.join(known)}")
    waiting, running, passed = list(args.names or known), {}, True
    while waiting or running:
        if waiting and len(running) < args.jobs:
            name = waiting.pop(0)
            process = multiprocessing.get_context("fork").Process(
                target=fuzz, name=name, args=(name, known[name], args.seconds)
            )
            process.start()
            running[process.sentinel] = process
        else:
            passed &= report(running.pop(wait(running)[0]))
    return not passed


if __name__ == "__main__":
    sys.exit(main())
