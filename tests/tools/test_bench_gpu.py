"""Runs the GPU benchmark on the fake driver, so that a mistake in it costs no time on a GPU."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.gpu.conftest import fake_driver, worker  # noqa: F401 - these are fixtures
from tools.benchmarks.gpu import rows

pytestmark = pytest.mark.usefixtures("worker")
HERE = Path(__file__).parent


def bench(out, *words, **settings):
    """Return the exit status, and the rows, the targets and the failures of all tables."""
    command = [HERE.parents[1] / "tools/bench-gpu", "--server", HERE / "fake_gpu_server.py"]
    done = subprocess.run(
        [*command, "--runs=1", "--out", out, *words],
        env=os.environ | {"PYTHON": sys.executable} | settings,
    )
    tables = json.loads((out / "gpu.json").read_text())["results"]
    found = {row["name"]: row for table in tables for row in table["results"]}
    targets = [target for table in tables for target in table["targets"]]
    return done.returncode, found, targets, [name for table in tables for name in table["failures"]]


def test_one_run_measures_every_row_and_every_target(tmp_path):
    status, found, targets, failures = bench(tmp_path, "--second-start", "--traces", tmp_path)
    assert (status, failures) == (0, [])
    names = {value for key, value in vars(rows).items() if key.isupper() and isinstance(value, str)}
    assert set(found) == names and len(targets) == 9
    assert found[rows.HTTPS]["moved_bytes"] > 8 << 20 and not found[rows.DIRECTORY]["moved_bytes"]
    with tarfile.open(tmp_path / "traces.tar.gz") as archive:
        assert {"traces/phases.jsonl", "traces/snapfs-over-HTTPS.json"} < set(archive.getnames())


def test_a_failed_part_costs_only_its_own_rows(tmp_path):
    status, found, _, failures = bench(tmp_path, "--parts=blocks,peers", FAILING_FLAG="--blocks")
    assert (status, failures) == (1, ["The part `blocks`"])
    assert rows.PLAIN in found and rows.SMALL_HTTPS not in found
