import http.client
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.ports import free_port

APPS = Path(__file__).parent / "apps"


class Web:
    """A service that is started through the command line, and requests to it."""

    def __init__(self, cli, client, until, kind):
        self.port, self._cli, self._client, self._until = free_port(), cli, client, until
        self._kind = kind

    def words(self, *flags):
        if self._kind == "serve":
            return "serve", "web", "model.py:Model", "--port", self.port, *flags
        publish = "-p", f"127.0.0.1:{self.port}:8000"
        return "run", "web", *publish, *flags, "--", sys.executable, "server.py"

    def start(self, *flags):
        return self._cli.json(*self.words("-d", *flags))

    def fails(self, *flags, **options):
        return self._cli.fails(*self.words("-d", *flags), **options)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def request(self, path="who", connection=None, **arguments):
        used = connection or self.connect()
        try:
            used.request("POST", f"/{path}", json.dumps(arguments))
            response = used.getresponse()
            return response.status, json.load(response)
        finally:
            if not connection:
                used.close()

    def who(self, connection=None):
        status, answer = self.request("who", connection)
        assert status == 200, answer
        return answer

    def row(self):
        (row,) = (row for row in self._client.ps() if row["state"] != "draining")
        return row

    def reaches(self, state):
        self._until(lambda: self.row()["state"] == state)
        return self.row()

    def log(self):
        return b"".join(self._client.logs(self.row()["replica"])).decode()


@pytest.fixture
def make_web(cli, client, until, tmp_path):
    for name in os.listdir(APPS):
        if name.endswith(".py"):
            shutil.copy(APPS / name, tmp_path)
    return lambda kind: Web(cli, client, until, kind)


@pytest.fixture
def served(make_web):
    return make_web("serve")


@pytest.fixture
def published(make_web):
    return make_web("run")


@pytest.fixture(params=["serve", "run"])
def web(request, make_web):
    return make_web(request.param)
