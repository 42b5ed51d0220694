"""Runs the GPU benchmark, which checks that a restored server answers the same, bit for bit."""

import json
import os
import subprocess
import sys

import pytest


@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_a_compiled_model_comes_back_bit_for_bit(request, tmp_path):
    command = [request.config.rootpath / "tools/bench-gpu", "tiny", "--runs=1", "--out", tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, check=True)
    speed, _ = json.loads((tmp_path / "gpu.json").read_text())["results"]
    assert sum(result["name"].startswith("snapfs") for result in speed["results"]) == 2
