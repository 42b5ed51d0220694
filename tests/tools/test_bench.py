import json
import os
import subprocess
import sys
from pathlib import Path

from tools.benchmarks.lab import Result
from tools.benchmarks.meter import Meter


def bench(out, *words, **settings):
    """Run the fast profile at its smallest, and return the process and the first tables."""
    command = [sys.executable, "-m", "tools.benchmarks", "--gib=0.016", "--runs=1", f"--out={out}"]
    done = subprocess.run(
        [*command, *words],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert (out / "results.json").exists(), done.stderr
    scenarios = json.loads((out / "results.json").read_text())["scenarios"]
    return done, {name: tables[0] for name, tables in scenarios.items()}


def test_the_fast_profile_measures_the_chosen_rows(tmp_path):
    only = "--only=snapfs extract", "--only=not recorded"
    done, tables = bench(tmp_path, "fast-extract", "fast-restore", *only)
    assert done.returncode == 0, done.stderr
    rows = [row for table in tables.values() for row in table["results"]]
    assert [row["name"] for row in rows] == ["snapfs extract", "snapfs, not recorded"]
    for row in rows:
        assert row["moved_bytes"] > 8 << 20 and row["peak_memory"] > 8 << 20 and row["cpu"][0] > 0


def test_a_failure_costs_only_its_own_rows(tmp_path):
    done, tables = bench(
        tmp_path, "fast-restore", "fast-publish", "--only=snapfs", SNAPFS_CRIU="/bin/false"
    )
    assert done.returncode == 1
    assert list(tables["fast-restore"]["failures"]) == ["snapfs, recorded", "snapfs, not recorded"]
    assert [row["name"] for row in tables["fast-publish"]["results"]] == ["snapfs publish"]


def test_a_third_run_is_left_out_only_if_it_is_long_and_cannot_move_the_median_far():
    def is_settled(*values, runs=3):
        return Result("row", list(values), elapsed=values[-1]).is_settled(runs)

    assert is_settled(9.0, 9.2) and is_settled(20.0)
    assert not is_settled(9.0) and not is_settled(9.0, 10.0)
    assert not is_settled(1.0, 1.0) and not is_settled(9.0, 9.2, runs=5)


_FAMILY = """
import mmap, os, sys, time
cache = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
shared = mmap.mmap(-1, 32 << 20)
os.fork()
own = b"x" * (16 << 20)
for memory in (cache, shared):
    memory[:: mmap.PAGESIZE]
os.write(1, b"ready\\n")
sys.stdin.read()
"""


def test_memory_counts_children_and_shared_pages_once_but_not_the_cache(tmp_path):
    (tmp_path / "cache").write_bytes(bytes(64 << 20))
    command = [sys.executable, "-S", "-c", _FAMILY, tmp_path / "cache"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"ready\n"] * 2
        meter = Meter(excluded=tmp_path)
        meter.watch(parent.pid)
        meter.start()
        meter.stop()
    assert 64 << 20 <= meter.peak_memory < 88 << 20
