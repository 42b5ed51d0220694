"""A wait for a stopped process fails with a message, but a wait for a slow process goes on."""

import os
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from snapfs import SnapfsError
from snapfs.replicas import control
from snapfs.restore import registry
from snapfs.restore.criu import program as criu
from snapfs.restore.errors import StalledError
from snapfs.restore.linux import deadlines
from tests.e2e.process.workloads import HEAP, gone, restore_unfilled, until


def short_deadline():
    """A dump that must succeed stays outside, since a busy kernel can keep CRIU asleep for 1 s."""
    return mock.patch.dict(os.environ, SNAPFS_STALL_SECONDS="1")


@pytest.fixture
def stopping_criu(tmp_path, monkeypatch):
    """Makes CRIU stop itself when it is called with a certain verb."""

    def install(verb):
        script = f'#!/bin/sh\n[ "$1" = {verb} ] && kill -STOP $$\nexec {criu.find()} "$@"\n'
        (tmp_path / "criu").write_text(script)
        (tmp_path / "criu").chmod(0o755)
        monkeypatch.setenv("SNAPFS_CRIU", str(tmp_path / "criu"))

    return install


@short_deadline()
def test_a_command_may_work_for_long_but_not_stand_still():
    busy = "import time\nfor _ in range(25): time.sleep(0.1)\nprint('done')"
    assert (
        deadlines.run(["sh", "-c", '"$@"; :', "-", sys.executable, "-Sc", busy]).stdout == "done\n"
    )
    with pytest.raises(StalledError, match=r"sleep has made no progress for 1 s.*STALL_SECONDS"):
        deadlines.run(["sleep", "600"])
    until(lambda: "sleep" not in [c.name() for c in psutil.Process().children()], psutil.Error)


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_deadline_is_named(client, monkeypatch, tmp_path, value):
    with monkeypatch.context() as patch:
        patch.setenv("SNAPFS_STALL_SECONDS", value)
        for call in (
            lambda: client.restore("x"),
            lambda: client.checkpoint("x", pid=os.getpid()),
            lambda: client.mount("x", tmp_path),
        ):
            with pytest.raises(SnapfsError, match=f"SNAPFS_STALL_SECONDS is '{value}'"):
                call()


def test_checkpoint_gives_up_on_a_stopped_supervisor(client, stored):
    supervisor = client.restore("heap")["supervisor_pid"]
    os.kill(supervisor, signal.SIGSTOP)
    with (
        short_deadline(),
        pytest.raises(SnapfsError, match=f"supervisor of replica .* `kill -CONT {supervisor}`"),
    ):
        client.checkpoint("again", container="heap")
    os.kill(supervisor, signal.SIGCONT)
    client.checkpoint("again", container="heap")


def test_a_silent_store_is_no_stall_of_a_start_or_a_fill(client, link, stored):
    link.inject("stall", 1, method="GET", path="/refs/")  # The client tries again after 3 s.
    with short_deadline():
        started, entry = restore_unfilled("heap")
        assert link.counters().faults == 1
        link.shape(total_rate=3_000_000)
        control.ask(entry, "fill")
    client.checkpoint("again", container=started["replica"])
    assert client.ps() == []


def test_a_start_gives_up_on_a_stopped_supervisor(cli, client, spawn, link, home):
    link.inject("stall", None)
    with short_deadline():
        env = os.environ | {"SNAPFS_RETRY_DEADLINE": "1h"}
    run = spawn(*cli.command, "restore", "heap", "--detach", env=env, stderr=subprocess.PIPE)
    until(lambda: link.counters().faults)
    supervisor = registry.every(str(home / "state"))[0].supervisor[0]
    os.kill(supervisor, signal.SIGSTOP)
    assert f"kill -CONT {supervisor}".encode() in run.stderr.read() and run.wait() == 1
    os.kill(supervisor, signal.SIGCONT)
    until(lambda: gone(supervisor) and client.ps() == [])


def test_a_stopped_dump_is_given_up_and_the_workload_runs_on(client, serve, stopping_criu):
    server = serve(HEAP, 1)
    stopping_criu("dump")
    with (
        short_deadline(),
        pytest.raises(SnapfsError, match="the dump was given up: CRIU has made no progress"),
    ):
        client.checkpoint("heap", pid=server.pid)
    assert server.get("/check") and client.ls() == []


def test_a_stopped_restore_is_given_up(cli, stored, stopping_criu):
    stopping_criu("restore")
    with short_deadline():
        message = cli.fails("restore", "heap", "--detach", env={"SNAPFS_RETRY_DEADLINE": "1s"})
    assert "CRIU has made no progress for 2 s" in message
    assert cli.json("ps") == []


def test_a_stopped_guard_does_not_hide_the_workloads_end(client, stored):
    with short_deadline():
        workload = psutil.Process(client.restore("heap")["pid"])
    workload.parent().suspend()
    workload.kill()
    until(lambda: client.ps()[0]["state"] == "failed")
    assert "its guard has made no progress" in client.ps()[0]["reason"]


def test_a_checkpoint_waits_for_no_other_ones_lock(client, spawn, home):
    folder = registry.private_folder(str(home / "state"), registry.CHECKPOINTS)
    holder = spawn("flock", folder, "sh", "-c", "echo; exec sleep 600", stdout=subprocess.PIPE)
    holder.stdout.readline()
    assert client.checkpoint("job", pid=spawn("sleep", 600).pid)["ref"] == "job:latest"
