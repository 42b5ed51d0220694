"""Checkpoints of replicas, and their restores."""

import os
import signal
import subprocess

import pytest

from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.reader import Reader
from tests.cgroups import limited
from tests.ports import free_port
from tests.restore.runtimes.conftest import redis
from tests.waiting import until

RUNTIMES = pytest.mark.parametrize("runtime", ["runc", "runsc"])
CHANGES = """
echo new > /new && ln /new /etc/link && echo more >> /etc/group && rm /bin/touch
chmod 700 /bin/ls && rm -r /etc/old && mkdir /etc/old && echo fresh > /etc/old/fresh
"""


@pytest.fixture
def start(cli, rootfs):
    def start(*flags, before=":", root=rootfs, env=None):
        port = free_port()
        command = "sh", "-c", f"set -e; {before}\nexec redis-server --port {port}"
        started = cli.json(
            "run", "db", "--rootfs", root, "--detach", *flags, "--", *command, env=env
        )
        until(lambda: redis(port, "set", "key", "kept") == "OK")
        return started, port

    return start


@RUNTIMES
def test_a_checkpoint_has_what_was_written_and_deleted(cli, start, rootfs, tmp_path, runtime):
    root = tmp_path / "root"
    subprocess.run(["cp", "-a", rootfs, root], check=True)
    (root / "etc/old").mkdir()
    (root / "etc/old/stale").write_text("stale")
    started, port = start("--runtime", runtime, before=CHANGES, root=root)
    cli("checkpoint", "first", "--container", started["replica"])
    assert cli.json("ps") == []

    # The replica is checkpointed at once, while its memory is still arriving. The second snapshot
    # must be complete all the same.
    replica = cli.json("restore", "first", "--detach")["replica"]
    assert redis(port, "save") == "OK"
    cli("checkpoint", "second", "--container", replica, "--leave-running")
    assert redis(port, "set", "key", "later") == "OK"
    cli("stop", replica, "--grace=0")
    cli("restore", "second", "--detach")
    assert redis(port, "get", "key") == "kept"

    cli("extract", "second", tmp_path / "out")
    out = tmp_path / "out/rootfs"
    assert (out / "new").read_text() == "new\n"
    assert (out / "etc/link").samefile(out / "new")
    assert (out / "etc/group").read_text() == (root / "etc/group").read_text() + "more\n"
    assert not (out / "bin/touch").exists()
    assert (out / "bin/ls").stat().st_mode & 0o777 == 0o700
    assert os.listdir(out / "etc/old") == ["fresh"]
    assert (out / "dump.rdb").read_bytes().startswith(b"REDIS")
    assert (out / "bin/cat").read_bytes() == (root / "bin/cat").read_bytes()


def test_from_s3_unchanged_files_are_never_fetched(cli, start, rootfs, link, tmp_path):
    root, size = tmp_path / "root", 32 << 20
    subprocess.run(["cp", "-a", rootfs, root], check=True)
    (root / "weights").write_bytes(os.urandom(size))
    link.reset()
    started, port = start(root=root, env={"SNAPFS_CACHE": str(tmp_path / "first")})

    # An upload that fails leaves the container running.
    link.inject("deny", None, method="PUT", path="/packs/")
    cli.fails("checkpoint", "warm", "--container", started["replica"])
    assert redis(port, "get", "key") == "kept"
    link.heal()

    done = cli.json("checkpoint", "warm", "--container", started["replica"])
    assert done["uploaded_bytes"] < size // 8 < size < done["bytes"]
    ready = "--ready", f"exec:redis-cli -p {port} get key"
    cli("stop", cli.json("restore", "warm", "--detach", "--record", *ready)["replica"], "--grace=0")
    with Reader(settings.load()) as reader:
        hot = {path for path, _, _ in reader.open(Ref.parse("warm")).hot_ranges()}
    assert any(path.startswith(b"memory/pages-") for path in hot)
    assert b"rootfs/bin/redis-server" in hot

    cli("restore", "warm", "--detach", env={"SNAPFS_CACHE": str(tmp_path / "empty")})
    assert redis(port, "get", "key") == "kept"
    assert link.counters().fetched_bytes < size


def test_volumes_are_recorded_and_not_stored(cli, start, tmp_path):
    volume, moved = tmp_path / "volume", tmp_path / "moved"
    volume.mkdir()
    started, port = start(f"--volume={volume}:/data", before="cd /data; echo secret > note")
    cli("checkpoint", "warm", "--container", started["replica"])
    cli("extract", "warm", tmp_path / "out")
    assert os.listdir(tmp_path / "out/rootfs/data") == []

    volume.rename(moved)
    assert f"the volume at /data needs {volume}" in cli.fails("restore", "warm", "--detach")
    assert "no volume at /other" in cli.fails(
        "restore", "warm", "--detach", f"--volume={moved}:/other"
    )
    replica = cli.json("restore", "warm", "--detach", f"--volume={moved}:/data")["replica"]
    assert redis(port, "save") == "OK"
    cli("stop", replica, "--grace=0")
    assert sorted(os.listdir(moved)) == ["dump.rdb", "note"]


def test_a_failed_restore_says_why_and_leaves_no_firewall_rule(cli, start, network, tmp_path):
    (note := tmp_path / "note").write_text("open")
    started, port = start(f"--volume={tmp_path}:/data", before="exec 7</data/note")
    cli("checkpoint", "warm", "--container", started["replica"], "--leave-running")
    assert f"port {port} on" in cli.fails("restore", "warm", "--detach")
    assert "taken without GPUs" in cli.fails("restore", "warm", "--detach", "--gpus=all")
    note.unlink()
    netns = network()
    assert "data/note" in cli.fails("restore", "warm", "--detach", "--netns", netns)
    rules = ["nsenter", f"--net={netns}", "nft", "list", "ruleset"]
    assert subprocess.run(rules, capture_output=True, check=True).stdout == b""


def test_a_sandbox_serves_on_after_a_checkpoint_that_gvisor_refuses(cli, start):
    started, port = start("--runtime=runsc", before="exec 7>/gone; rm /gone")
    message = cli.fails("checkpoint", "warm", "--container", started["replica"])
    assert "the deleted file /gone" in message
    assert redis(port, "get", "key") == "kept"


@RUNTIMES
def test_a_container_ends_with_its_supervisor(cli, start, runtime):
    started, port = start("--runtime", runtime)
    os.kill(started["supervisor_pid"], signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{started['pid']}"))
    assert redis(port, "ping") == ""
    assert [replica["state"] for replica in cli.json("ps")] == ["failed"]


@pytest.mark.parametrize("runtime", ["criu", "runc", "runsc"])
def test_no_client_gets_in_until_post_restore_has_passed(cli, start, tmp_path, runtime):
    if runtime == "criu":
        server = "redis-server", "--dir", tmp_path, "--port", (port := free_port())
        started = cli.json("run", "db", "--detach", "--", *server)
        until(lambda: redis(port, "set", "key", "kept") == "OK")
    else:
        started, port = start("--runtime", runtime)
    cli("checkpoint", "warm", "--container", started["replica"])
    knock = f"timeout 0.5 redis-cli -p {port} set key early; touch {tmp_path}/knocked"
    (tmp_path / "config").write_text(f'[hooks]\npost-restore = ["sh", "-c", "{knock}"]')
    cli("restore", "warm", "--detach", "--config", tmp_path / "config")
    assert (tmp_path / "knocked").exists()
    assert redis(port, "get", "key") == "kept"


@RUNTIMES
def test_a_containers_daemon_comes_back(cli, start, runtime):
    helper = free_port()
    started, _ = start("--runtime", runtime, before=f"redis-server --daemonize yes --port {helper}")
    until(lambda: redis(helper, "set", "key", "helped") == "OK")
    cli("checkpoint", "warm", "--container", started["replica"])
    cli("restore", "warm", "--detach")
    assert redis(helper, "get", "key") == "helped"


def test_a_container_that_runs_out_of_memory_says_so(cli, rootfs):
    with limited(cli, 150) as cramped:
        command = "sh", "-c", "echo 1000 >/proc/self/oom_score_adj; x=x; while :; do x=$x$x; done"
        done = cramped("run", "hog", "--rootfs", rootfs, "--", *command, status=137)
    assert "killed by the kernel for lack of memory" in done.stderr
