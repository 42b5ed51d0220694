import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.minio
@pytest.mark.timeout(400)
def test_a_short_soak_passes():
    command = [sys.executable, "-m", "tools.soaking", "--kills=10", "--restores=1", "--calling=1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["failures"] == [] and report["faults"] > 0
    assert any(what.startswith("restores with memory calls") for what in report)
