"""A process that has left the workload's tree is never silently left out of a snapshot."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from snapfs import SnapfsError
from snapfs.restore.criu import program as criu
from snapfs.restore.runtimes import strays
from tests.e2e.process.workloads import gone, until

# This workload starts a daemon on SIGUSR1, or at once with the argument "now". The arguments
# "setsid" and "exec" choose how the daemon detaches.
WORKLOAD = """
import os, signal, sys, time
def daemonize(*_):
    if child := os.fork():
        return os.waitpid(child, 0)
    if "setsid" in sys.argv:
        os.setsid()
    if daemon := os.fork():
        print(daemon, flush=True)
        os._exit(0)
    if "exec" in sys.argv:
        os.execlp("sleep", "sleep", "600")
    time.sleep(600)
signal.signal(signal.SIGUSR1, daemonize)
daemonize() if "now" in sys.argv else print(flush=True)
open("ready", "w").close()
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(strays, "GRACE", 0.2)


@pytest.fixture
def replica(client, spawn):
    child = spawn(sys.executable, "-Sc", WORKLOAD, "setsid", "exec", stdout=subprocess.PIPE)
    child.stdout.readline()
    until(lambda: os.path.exists("ready"))
    client.checkpoint("first", pid=child.pid)
    return client.restore("first")


def daemon_of(replica):
    guard = psutil.Process(replica["pid"]).parent()
    return until(lambda: [child.pid for child in guard.children() if child.name() == "sleep"])[0]


@pytest.mark.parametrize("kind", ["setsid", "same-session"])
def test_run_takes_no_snapshot_that_would_lack_a_daemon(cli, client, kind):
    command = sys.executable, "-Sc", WORKLOAD, "now", kind
    done = cli("run", "job", "--detach", "--ready=exec:test -e ready", "--", *command)
    assert "no snapshot was stored: the snapshot would lack process" in done.stderr
    assert "--rootfs" in done.stderr
    assert client.ls() == [] and client.ps()[0]["state"] == "running"


def test_a_replica_is_refused_until_its_later_daemon_has_ended(client, replica):
    os.kill(replica["pid"], signal.SIGUSR1)
    daemon = daemon_of(replica)
    for which in ({"pid": replica["pid"]}, {"container": replica["replica"]}):
        with pytest.raises(SnapfsError, match=rf"would lack process {daemon} \(sleep\)"):
            client.checkpoint("second", **which)
    assert f"would lack process {daemon}" in str(client.doctor(pid=replica["pid"]))
    assert not gone(daemon) and not gone(replica["pid"])
    os.kill(daemon, signal.SIGKILL)
    until(lambda: gone(daemon))
    client.checkpoint("second", container=replica["replica"])
    assert not gone(client.restore("second")["pid"])


def test_a_daemon_that_appears_just_before_the_freeze_is_noticed(client, replica, monkeypatch):
    def holding(*arguments, holding=criu.holding):
        os.kill(replica["pid"], signal.SIGUSR1)
        daemon_of(replica)
        return holding(*arguments)

    monkeypatch.setattr(criu, "holding", holding)
    with pytest.raises(SnapfsError, match="would lack process"):
        client.checkpoint("second", container=replica["replica"])
    assert [row["ref"] for row in client.ls()] == ["first:latest"] and not gone(replica["pid"])


def test_a_brief_background_job_is_waited_for(cli, client):
    script = "(sleep 1 &); touch ready; exec sleep 600"
    cli("run", "job", "--detach", "--ready=exec:test -e ready", "--", "sh", "-c", script)
    assert [row["ref"] for row in client.ls()] == ["job:latest"]


@pytest.mark.parametrize("kind", ["setsid", "exec"])
def test_an_outside_process_gets_a_warning_where_its_daemon_can_be_told(
    client, spawn, caplog, kind
):
    child = spawn(sys.executable, "-Sc", WORKLOAD, "now", kind, stdout=subprocess.PIPE)
    daemon = int(child.stdout.readline())
    try:
        until(lambda: os.path.exists("ready"))
        unrelated = spawn(sys.executable, "-Sc", WORKLOAD)
        assert f"leaves out process {daemon}" in str(client.doctor(pid=child.pid))
        client.checkpoint("job", pid=child.pid)
        assert f"leaves out process {daemon}" in caplog.text
        assert f"process {unrelated.pid}" not in caplog.text
    finally:
        with suppress(ProcessLookupError):
            os.kill(daemon, signal.SIGKILL)


def test_a_daemon_that_its_subreaper_kept_comes_back_and_runs_its_hooks(client, spawn):
    """CRIU restores it as an orphan, so it is outside the replica's tree from the start."""
    script = """
import ctypes, os, time
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    from snapfs import app
    app.after_restore(lambda *_: open("hooked", "w").close())
else:
    os.wait()
os.write(1, b".")
time.sleep(600)
"""
    child = spawn(sys.executable, "-c", script, stdout=subprocess.PIPE)
    child.stdout.read(2)
    client.checkpoint("job", pid=child.pid)
    client.restore("job")
    assert os.path.exists("hooked")


def test_a_daemon_of_a_refused_cold_start_still_gets_its_id_and_its_variables(cli):
    script = """
import os, time
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    while os.getppid() != 1:
        time.sleep(0.01)
    from snapfs import app
    app.ready()
    with open("told.tmp", "w") as file:
        print(app.replica_id(), os.environ.get("TOKEN"), file=file)
    os.rename("told.tmp", "told")
time.sleep(600)
"""
    flags = "--detach", "--ready=app", "--env=TOKEN=fresh"
    started = cli.json("run", "job", *flags, "--", sys.executable, "-c", script)
    until(lambda: os.path.exists("told"))
    assert Path("told").read_text().split() == [started["replica"], "fresh"]
    assert "--env had no effect" not in cli("logs", "job").stdout


def test_a_program_that_daemonizes_is_named_and_not_reported_as_started(cli, client):
    script = "sleep 600 &"
    message = cli.fails("run", "job", "--detach", "--ready=app", "--", "sh", "-c", script)
    assert message.count("(sleep) behind") == 1 and "foreground" in message and not client.ps()
    assert "(sleep) behind" in cli("run", "job", "--", "sh", "-c", script).stderr
    assert "behind" not in cli("run", "job", "--", "sh", "-c", "sleep 0 &").stderr


def test_a_daemon_that_passes_the_check_does_not_make_a_start(cli, client):
    os.mkfifo("go")
    script, check = "sleep 600 & read line < go", "exec:echo > go; sleep 0.1"
    words = "run", "job", "--detach", "--ready", check, "--", "sh", "-c", script
    assert "(sleep) behind" in cli.fails(*words) and not client.ps()


def test_a_checkpoint_warns_that_a_stopped_replica_comes_back_stopped(client, replica, caplog):
    os.kill(replica["pid"], signal.SIGSTOP)
    until(lambda: psutil.Process(replica["pid"]).status() == psutil.STATUS_STOPPED)
    client.checkpoint("second", container=replica["replica"])
    assert "only after a SIGCONT" in caplog.text
    restored = psutil.Process(client.restore("second")["pid"])
    until(lambda: restored.status() == psutil.STATUS_STOPPED)
