import json
import os
import subprocess
import textwrap
import urllib.error
import urllib.request
from functools import partial

import pytest

import snapfs
from tests import waiting
from tests.ports import free_port


class Served(dict):
    """What `serve --json` printed, with its port and its messages."""

    port: int
    stderr: str

    def request(self, path, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/{path}", body)
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)

    def call(self, method, **arguments):
        status, answer = self.request(method, json.dumps(arguments).encode())
        assert status == 200, answer
        return answer


@pytest.fixture(name="free_port")
def _free_port():
    return free_port


@pytest.fixture(autouse=True)
def client(home, tmp_path, monkeypatch):
    """Run each test in its own folder, and stop the replicas that it leaves."""
    monkeypatch.chdir(tmp_path)
    client = snapfs.Client()
    yield client
    for row in client.ps():
        client.stop(row["replica"], grace=0)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(textwrap.dedent(text))

    return write


@pytest.fixture
def serve(command):
    def serve(target, *flags, ref="model", **options):
        port = free_port()
        done = command(
            "serve", ref, target, "--port", port, "--detach", "--json", *flags, **options
        )
        served = Served(json.loads(done.stdout or "{}"))
        served.port, served.stderr = port, done.stderr
        return served

    return serve


@pytest.fixture
def until():
    return partial(waiting.until, seconds=120)


@pytest.fixture
def command(cli):
    """Like `cli`, but it allows a traceback in the output, because a failing hook must show one."""

    def command(*arguments, status=0, env=None):
        words = [*cli.command, *map(str, arguments)]
        done = subprocess.run(words, env=os.environ | (env or {}), capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return command
