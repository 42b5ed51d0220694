"""Fixtures that run `oracle.py` with a set-up of the test's own, and ask its replicas questions."""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import snapfs
from tests.e2e.process.workloads import until

ORACLE = Path(__file__).with_name("oracle.py")


class Running(dict):
    """What `run` or `restore` has returned."""

    def send(self, question):
        shm = Path(f"/proc/{self['pid']}/root/dev/shm")
        (shm / "oracle-draft").write_text(question)
        (shm / "oracle-draft").rename(shm / "oracle-question")

    def receive(self):
        path = Path(f"/proc/{self['pid']}/root/dev/shm/oracle-answer")
        answer = until(path.read_text, FileNotFoundError)
        path.unlink()
        return ast.literal_eval(answer)

    def ask(self, question):
        self.send(question)
        return self.receive()


class Job:
    def __init__(self, client, setup):
        self.client = client
        self.command = [sys.executable, "-S", str(ORACLE), textwrap.dedent(setup)]

    def run(self, **settings):
        client = snapfs.Client(**settings) if settings else self.client
        ready = "exec:test -e /dev/shm/oracle-ready"
        return Running(client.run("job", self.command, ready=ready, detach=True))

    def store(self, **settings):
        """Start cold and stop, and return the snapshot's id."""
        started = self.run(**settings)
        assert started["id"] and not started["restored"]
        self.stop()
        return started["id"]

    def checkpoint(self, **settings):
        """Store a snapshot of a process that snapfs didn't start."""
        quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            self.command, stdout=subprocess.PIPE, start_new_session=True, **quiet
        ) as child:
            try:
                assert child.stdout.readline() == b"ready\n"
                return snapfs.Client(**settings).checkpoint("job", pid=child.pid)
            finally:
                child.kill()

    def restore(self, ref="job"):
        return Running(self.client.restore(ref))

    def carried(self, ref="job"):
        """Return the carried files, without the folders."""
        return [row for row in self.client.inspect(ref)["carried"] if row["kind"] != "folder"]

    def stop(self):
        for row in self.client.ps():
            self.client.stop(row["replica"], grace=0)


@pytest.fixture
def job(request, home, tmp_path, monkeypatch):
    """Make a `Job` that runs in `tmp_path`, and has `tmp_path/temp` as its temporary folder."""
    if "link" in request.fixturenames:
        request.getfixturevalue("link")
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.chdir(tmp_path)
    client = snapfs.Client()
    yield lambda setup: Job(client, setup)
    Job(client, "").stop()
