"""The example in tools/examples/llm.py is served, and its replicas answer the same, bit for bit."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.ports import free_port

EXAMPLES = Path(__file__).parents[2] / "tools" / "examples"
PROMPT = [785, 6722, 315, 9625, 374, 264]


def generate(port, prompt):
    body = json.dumps({"prompt": prompt}).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/generate", body, 60) as response:
        return json.load(response)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.timeout(600)
def test_two_replicas_of_a_compiled_model_answer_like_the_original(device, cli, tmp_path, request):
    env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    making = [sys.executable, EXAMPLES / "gpu_server.py", "weights", "tiny", tmp_path / "tiny"]
    subprocess.run(making, env=os.environ | env, check=True)

    def stop_all():
        for row in cli.json("ps"):
            cli("stop", row["replica"], "--grace=0")

    def serve(restored):
        port = free_port()
        started = cli.json(
            *("serve", "llm", f"{EXAMPLES}/llm.py:Model", "--port", port, "--detach"),
            *("--setup-env", f"MODEL={tmp_path / 'tiny'}", "--setup-env", "CACHE_GIB=0.0625"),
            env=env,
            timeout=500,
        )
        assert started["restored"] == restored and started["id"], started["reason"]
        return port

    request.addfinalizer(stop_all)
    right = generate(serve(restored=False), PROMPT)
    assert (right["compiled_graphs"], right["cuda_graphs"]) == (1, device == "cuda")
    stop_all()
    for port in [serve(restored=True) for _ in range(2)]:
        assert generate(port, PROMPT) == right
        assert generate(port, list(range(100)))["logits"] != right["logits"]
        assert generate(port, PROMPT) == right
