"""A service on a GPU gives its video memory back while it sleeps, and wakes with the same bytes."""

import json
import urllib.request
from pathlib import Path

import pytest

from snapfs.gpu.driver import SHORT_DEADLINE, Driver
from tests.ports import free_port

MODEL = """
import os
from snapfs import app

class Model:
    def __init__(self):
        if "FAKE_GPU" in os.environ:
            from fake.context import Context
        else:
            from workload import RealContext as Context
        with open(os.environ["WEIGHTS"], "rb") as weights:
            self.context = Context(weights.read(), set())

    @app.method
    def compute(self):
        return [self.context.compute()]
"""


def free_video():
    with Driver(SHORT_DEADLINE) as driver:
        return sum(device["free"] for device in driver.inventory()["devices"])


@pytest.mark.parametrize(
    "worker", ["fake", pytest.param("real", marks=pytest.mark.gpu)], indirect=True
)
def test_a_sleeping_service_holds_no_video_memory(worker, cli, tmp_path, monkeypatch, request):
    def compute():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/compute", b"", 120) as response:
            return json.load(response)

    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    weights, port, free = worker.weights(), free_port(), free_video()
    request.addfinalizer(lambda: cli("stop", "--all", "--grace=0"))
    flags = "--port", port, "--idle=1", "--setup-env", f"WEIGHTS={weights}", "--detach"
    pid = cli.json("serve", "model", f"{tmp_path}/model.py:Model", *flags)["pid"]
    for _ in range(2):
        worker.wait_for(lambda: cli.json("ps")[0]["state"] == "sleeping")
        worker.ended(pid)
        worker.wait_for(lambda: free_video() > free - (8 << 20))
        assert compute() == worker.expected(weights)
        (row,) = cli.json("ps")
        assert row["restored"]
        pid = row["pid"] or pid
