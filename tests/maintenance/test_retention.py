"""Rollback and retention for a model that is really served."""

import json
import urllib.request

import pytest

from tests.maintenance.served import refs
from tests.ports import free_port
from tests.waiting import until

MODEL = """
from snapfs import app

class Model:
    @app.method
    def version(self): return {}
"""


@pytest.fixture
def serve(cli, client, tmp_path, monkeypatch):
    """Return a function that serves a ref, calls it once, and stops it."""
    monkeypatch.chdir(tmp_path)

    def serve(ref, *flags):
        port = free_port()
        started = cli.json("serve", ref, "model.py:Model", "--port", port, "--detach", *flags)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/version", b"{}", 120) as response:
            answer = json.load(response)
        client.stop(started["replica"])
        return started["id"], started["restored"], answer

    yield serve
    for row in client.ps():
        client.stop(row["replica"], grace=0)


def test_a_model_is_rolled_back_kept_while_used_and_then_removed(
    serve, cli, client, objects, tmp_path
):
    (tmp_path / "model.py").write_text(MODEL.format(1))
    first, *_ = serve("model")
    (tmp_path / "model.py").write_text(MODEL.format(22))
    second, *_ = serve("model")
    client.gc()
    assert [row["id"] for row in client.history("model")] == [second, first]
    (tmp_path / "model.py").write_text(MODEL.format(1))
    assert serve(f"model@{first}") == (first, True, 1)

    (tmp_path / "model.py").write_text(MODEL.format(22))
    third, *_ = serve("model", "--setup-env", "KIND=other")
    assert len(made := refs(client)) == 2
    objects.age(31)
    assert serve("model") == (second, True, 22)
    until(lambda: len(objects("pins/used")) == 2)
    objects.age(8)
    client.gc()
    assert client.gc(unused="30d")["refs"] == []

    objects.age(23)
    said = cli("gc", "--unused", "30d", "--dry-run").stdout
    assert all(f"would remove unused ref {ref}," in said for ref in made)
    assert cli.json("rm", "model", "--companions") == {"refs": made}
    assert client.tag(f"model@{third}", "model")["id"] == third
    objects.age(31)
    assert client.gc(unused="30d")["refs"] == []
