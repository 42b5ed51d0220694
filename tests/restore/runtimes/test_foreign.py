"""Checkpoints of containers that runc started from a bundle of the user's own."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from snapfs.restore.linux import processes
from tests.restore.runtimes.conftest import redis
from tests.waiting import until


@pytest.fixture
def container(rootfs, tmp_path):
    """Starts runc's own example bundle, which has a network of its own, and gives runc's state."""
    name = f"test-{os.urandom(4).hex()}"
    runc = ["runc", "--root", os.environ["SNAPFS_RUNC_ROOT"]]
    subprocess.run(["cp", "-a", rootfs, tmp_path / "rootfs"], check=True)
    subprocess.run([*runc, "spec"], cwd=tmp_path, check=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["root"]["readonly"] = False
    config["process"] |= {"terminal": False, "args": ["redis-server"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with open(tmp_path / "log", "wb") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        subprocess.run([*runc, "run", "--detach", name], cwd=tmp_path, check=True, **streams)
    yield json.loads(subprocess.check_output([*runc, "state", name]))
    subprocess.run([*runc, "delete", "--force", name], capture_output=True)


def test_it_is_restored_in_any_network_and_can_be_checkpointed_again(cli, container, network):
    own = f"/proc/{container['pid']}/ns/net"
    until(lambda: redis(6379, "set", "key", "kept", netns=own) == "OK")
    cli("checkpoint", "early", "--container", container["id"], "--leave-running")
    assert redis(6379, "save", netns=own) == "OK"
    cli("checkpoint", "warm", "--container", container["id"])
    assert redis(6379, "ping", netns=own) == ""

    first, second = network(), network()
    replica = cli.json("restore", "warm", "--detach", "--netns", first)["replica"]
    assert redis(6379, "append", "key", "!", netns=first) == "5"
    assert redis(6379, "save", netns=first) == "OK"
    until(lambda: "DB saved" in cli("logs", replica).stdout)
    cli("checkpoint", "again", "--container", replica)
    cli("restore", "again", "--detach", "--netns", second)
    assert redis(6379, "get", "key", netns=second) == "kept!"


def test_once_stored_it_is_ended_even_if_criu_is_killed(cli, container, link):
    until(lambda: redis(6379, "ping", netns=f"/proc/{container['pid']}/ns/net"))
    link.shape(total_rate=100_000)
    command = [*cli.command, "checkpoint", "warm", "--container", container["id"]]
    with subprocess.Popen(command) as checkpoint:
        until(lambda: link.counters().uploaded_bytes > 50_000)
        status = Path(f"/proc/{container['pid']}/status").read_text()
        tracer = psutil.Process(int(status.split("TracerPid:")[1].split()[0]))
        assert checkpoint.pid in [parent.pid for parent in tracer.parents()]
        tracer.kill()
        link.shape()
    assert checkpoint.returncode == 0
    until(lambda: not processes.started(container["pid"]), seconds=15)


def test_left_running_it_serves_and_writes_during_the_upload(cli, container, link, tmp_path):
    own, note = f"/proc/{container['pid']}/ns/net", tmp_path / "rootfs/note"
    until(lambda: redis(6379, "ping", netns=own))
    note.write_text("before")
    link.shape(total_rate=100_000)
    command = [*cli.command, "checkpoint", "warm", "--container", container["id"]]
    with subprocess.Popen([*command, "--leave-running"]) as checkpoint:
        until(lambda: link.counters().uploaded_bytes > 50_000)
        answer = redis(6379, "save", netns=own)
        note.write_text("after")
        was_uploading = checkpoint.poll() is None
        link.shape()
    assert (answer, was_uploading, checkpoint.returncode) == ("OK", True, 0)
    cli("extract", "warm", tmp_path / "out")
    assert (tmp_path / "out/rootfs/note").read_text() == "before"
    assert not (tmp_path / "out/rootfs/dump.rdb").exists()


def test_a_process_from_runc_exec_is_not_left_out(cli, container, tmp_path):
    runc = "runc", "--root", os.environ["SNAPFS_RUNC_ROOT"], "exec", "--detach"
    command = [*runc, "--pid-file", tmp_path / "pid", container["id"], "sleep", "600"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run(command, check=True, **streams)
    visitor = psutil.Process(int((tmp_path / "pid").read_text()))
    message = cli.fails("checkpoint", "warm", "--container", container["id"])
    assert f"would lack process {visitor.pid} (sleep)" in message and "`runc exec`" in message
    visitor.kill()
    cli("checkpoint", "warm", "--container", container["id"])


def test_an_unknown_container_is_named(cli):
    assert "runc has no such container" in cli.fails("checkpoint", "x", "--container", "nobody")
    message = cli.fails("checkpoint", "x", "--container", "nobody", "--runtime", "runsc")
    assert "snapfs run --runtime runsc" in message


def test_it_is_restored_without_the_labels_that_this_worker_lacks(cli, container, network):
    until(lambda: redis(6379, "ping", netns=f"/proc/{container['pid']}/ns/net"))
    path = Path(container["bundle"], "config.json")
    config = json.loads(path.read_text())
    config["process"] |= {"apparmorProfile": "elsewhere", "selinuxLabel": "u:r:elsewhere_t:s0"}
    path.write_text(json.dumps(config))
    cli("checkpoint", "warm", "--container", container["id"])
    warnings = cli("restore", "warm", "--detach", "--netns", netns := network()).stderr
    assert "profile elsewhere," in warnings and "label u:r:elsewhere_t:s0," in warnings
    assert redis(6379, "ping", netns=netns) == "PONG"
