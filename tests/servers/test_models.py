"""Model servers restore on a worker that has no model cache and can't download anything."""

import json
import shutil
import subprocess
import sys

import numpy
import pytest

from tests.ports import free_port
from tests.servers.worker import APP, ROOT

TEXTS = ("A cat sleeps.", "A kitten naps.", "Interest rates rose.")

pytestmark = pytest.mark.timeout(600)  # The cold starts download their models.


def check_meanings(vectors):
    cat, kitten, rates = numpy.array(vectors)
    assert len(cat) == 384 and cat @ kitten > 0.6 and cat @ rates < 0.2


def download(model, name):
    """Return the path of a model's file. A child fetches it, so that no thread stays in pytest."""
    code = f"import huggingface_hub as hub; print(hub.hf_hub_download({model!r}, {name!r}))"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def weights_on(worker):
    return list(worker.file(worker.home).glob(".cache/huggingface/**/*.safetensors"))


def test_the_readmes_example(app, workers, prove):
    shutil.copytree(ROOT / "tools/examples", app / "tools/examples")
    first, second = workers(online=True)
    port = free_port()

    def ask(worker):
        vectors = worker.request(port, "/embed", json.dumps({"texts": TEXTS}))
        check_meanings(vectors)
        return vectors  # The second worker can get the model only from the snapshot.

    command = "serve", "embedder", "tools/examples/embedder.py:Embedder", "--port", port
    prove(first, second, command, ask)
    assert weights_on(first) and not weights_on(second)


@pytest.mark.slow
def test_transformers_with_from_pretrained(workers, prove):
    first, second = workers("transformers", online=True)
    port = free_port()

    def ask(worker):
        answer = worker.request(port, "/", "Monday, Tuesday, Wednesday,")
        assert answer["text"].startswith("Monday, Tuesday, Wednesday, Thursday, Friday")
        return answer

    command = "run", "model", "--ready", f"tcp:{port}", "--", "python", "server.py", port
    prove(first, second, command, ask)
    assert weights_on(first) and not weights_on(second)


def test_grpc_with_onnxruntime(workers, prove, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    first, second = workers("grpc")
    for name in ("onnx/model.onnx", "tokenizer.json"):
        shutil.copy(download("Xenova/all-MiniLM-L6-v2", name), first.file(APP))

    def ask(worker):
        answers = json.loads(worker.run(sys.executable, "client.py", worker.address, *TEXTS).stdout)
        check_meanings([answer["vector"] for answer in answers])
        return answers

    command = "run", "model", "--ready", "tcp:50051", "--", "python", "server.py"
    prove(first, second, command, ask)
