"""`snapfs serve` starts cold once and then restores. It never serves stale code or hangs."""

import json
import os
import py_compile
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

MODEL = """
    import os, random
    import helper
    from snapfs import app

    class Model:
        def __init__(self):
            self.born, self.events = os.urandom(8).hex(), []
            random.seed(1)

        @app.before_snapshot
        def close(self): self.events.append("before")

        @app.after_restore
        async def connect(self): self.events.append(os.environ.get("TOKEN"))

        @app.method
        def state(self):
            fields = {"id": app.replica_id(), "draw": random.random(), "word": helper.WORD}
            return {"born": self.born, "events": self.events, **fields}

        @app.method
        def add(self, a: int, b: int = 1): return 1 // a + b
"""


@pytest.fixture(autouse=True)
def model(write):
    write("model.py", MODEL)
    write("helper.py", "WORD = 'old'")


def test_replicas_share_their_set_up_and_nothing_else(serve, bucket, cli, until, tmp_path):
    first = serve("model.py:Model", "--env", "TOKEN", env={"TOKEN": "secret-one"})
    assert (first["restored"], first["id"]) == (False, cli.json("ls")[0]["id"])
    elsewhere = {"SNAPFS_CACHE": str(tmp_path / "empty")}
    second = serve("model.py:Model", "--env", "TOKEN=secret-two", env=elsewhere)
    assert (second["restored"], second["id"], second["reason"]) == (True, first["id"], None)

    one, two = first.call("state"), second.call("state")
    assert one["born"] == two["born"] and one["draw"] != two["draw"]
    assert (one["id"], two["id"]) == (first["replica"], second["replica"])
    assert (one["events"], two["events"]) == (["before", "secret-one"], ["before", "secret-two"])

    until(lambda: cli("prefetch", "model", "--hot", status=None).returncode == 0)
    cli("extract", "model", tmp_path / "copy")
    stored = b"".join(p.read_bytes() for p in (tmp_path / "copy").rglob("*") if p.is_file())
    assert one["born"].encode() in stored and b"secret-one" not in stored


def test_wrong_calls_name_their_cause(serve, client, until):
    served = serve("model.py:Model", "--max-body", "1K")
    assert served.request("healthz") == (200, {"status": "ok"})
    for path, body, status, cause in [
        ("add", b"{", 400, "not JSON"),
        ("add", b"[1]", 400, "JSON object"),
        ("add", b"{}", 400, "'a'"),
        ("add", b'{"a": 1, "c": 2}', 400, "'c'"),
        ("add", b'{"a": "1"}', 400, "a must be a whole number"),
        ("add", None, 405, "POST"),
        ("close", b"{}", 404, "POST /add"),
        ("add", b" " * 1025, 413, "1024 bytes"),
        ("add", b'{"a": 0}', 500, "ZeroDivisionError"),
    ]:
        answer = served.request(path, body)
        assert answer[0] == status and cause in answer[1]["error"], answer
    assert served.request("add", b'\xef\xbb\xbf{"a": 1}') == (200, 2)
    until(lambda: b"1 // a" in b"".join(client.logs(served["replica"])))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", served.port))


def test_edited_code_starts_cold_and_touched_code_does_not(serve, write):
    py_compile.compile("helper.py")
    serve("model.py:Model")
    before = os.stat("helper.py")
    write("helper.py", "WORD = 'new'")  # With the same size and time, Python trusts its bytecode.
    os.utime("helper.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    edited = serve("model.py:Model")
    assert not edited["restored"] and "helper.py has changed" in edited.stderr
    write("model.py", MODEL)
    write("unused.py", "")
    again = serve("model.py:Model")
    assert (again["restored"], again["id"]) == (True, edited["id"])
    assert again.call("state")["word"] == "new"


def test_a_new_module_that_takes_a_loaded_ones_place_starts_cold(serve, write):
    write("helper.py", "import colorsys; WORD = getattr(colorsys, 'WORD', 'standard')")
    assert serve("model.py:Model").call("state")["word"] == "standard"
    write("colorsys.py", "WORD = 'own'")
    assert serve("model.py:Model").call("state")["word"] == "own"
    os.mkdir("helper")
    write("helper/__init__.py", "WORD = 'package'")
    assert serve("model.py:Model").call("state")["word"] == "package"
    assert serve("model.py:Model")["restored"]


def test_a_damaged_snapshot_starts_cold_and_is_replaced(serve, home):
    first = serve("model.py:Model")
    for pack in (home / "store" / "packs").iterdir():
        if pack.stat().st_size > 1 << 20:
            with pack.open("r+b") as file:
                file.write(bytes(pack.stat().st_size // 2))
    shutil.rmtree(home / "cache")
    second = serve("model.py:Model")
    assert not second["restored"] and "starting cold" in second.stderr
    assert second.call("state")["born"] != first.call("state")["born"]
    third = serve("model.py:Model")
    assert (third["restored"], third["id"]) == (True, second["id"]), third.stderr


def test_with_the_store_down_it_serves_cold_after_its_hooks(serve, free_port):
    down = {
        "SNAPFS_STORE": "s3://bucket/down",
        "SNAPFS_RETRY_DEADLINE": "0.2s",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "key",
    }
    served = serve("model.py:Model", "--env", "TOKEN=t", env=down)
    assert (served["restored"], served["id"]) == (False, None)
    assert "s3://bucket/down" in served["reason"] and "no snapshot was stored" in served.stderr
    assert served.call("state")["events"] == ["before", "t"]


def test_cold_starts_at_once_do_each_other_no_harm(serve, bucket, cli):
    with ThreadPoolExecutor() as pool:
        started = list(pool.map(lambda _: serve("model.py:Model"), range(2)))
    births = {served["id"]: served.call("state")["born"] for served in started}
    assert None not in births
    later = serve("model.py:Model")
    assert later["restored"] and later.call("state")["born"] == births[later["id"]]
    cli("verify")


def test_in_the_foreground_it_says_when_it_answers_and_ends_on_a_signal(cli, client, free_port):
    for restored in (False, True):
        port = free_port()
        words = [*cli.command, "serve", "model", "model.py:Model", f"--port={port}", "--json"]
        with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
            try:
                assert json.loads(process.stdout.readline())["restored"] == restored
                socket.create_connection(("127.0.0.1", port)).close()
            finally:
                process.send_signal(signal.SIGINT)
        assert (process.returncode, client.ps()) == (0, [])
    # No request arrived, so no working set was stored: it wouldn't cover a first response.
    assert "no working set" in cli.fails("prefetch", "model", "--hot")


@pytest.mark.parametrize(
    ("target", "status", "cause"),
    [
        ("model.py", 2, "FILE.py:NAME"),
        ("missing.py:Model", 1, "no file missing.py"),
        ("model.py:Modle", 1, "It has Model"),
        ("broken.py:Model", 1, "OSError: no weights"),
    ],
)
def test_what_cannot_be_served_is_refused(serve, write, client, target, status, cause):
    write("broken.py", "raise OSError('no weights')")
    message = serve(target, status=status).stderr
    assert cause in message and "snapfs/serving" not in message
    assert client.ps() == client.ls() == []


def test_in_the_foreground_a_file_that_cannot_load_never_counts_as_started(cli, write, free_port):
    write("broken.py", "x = (")
    done = cli("serve", "model", "broken.py:Model", "--port", free_port(), "--json", status=125)
    assert "SyntaxError" in done.stderr and "as replica" not in done.stderr
    assert 'replica": ' not in done.stdout


def test_a_port_that_is_taken_is_refused_at_once(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = cli.fails("serve", "model", "model.py:Model", "--port", port, status=125)
    assert f"can't listen on 127.0.0.1:{port}" in message
