"""Checkpoints of running processes, and every way of restoring them."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import psutil
import pytest

import snapfs
from snapfs.publish import offload
from snapfs.restore.criu import program as criu
from tests.e2e.process.workloads import (
    FAMILY,
    HEAP,
    TIMEOUT,
    filled,
    gone,
    restore_unfilled,
    until,
)
from tests.workers.counts import worker_jobs


def test_the_commands_take_a_server_through_its_life(cli, serve, tmp_path):
    server = serve(HEAP, 16)
    answer = server.get("/check")
    stored = cli.json("checkpoint", "heap", "--pid", server.pid)
    assert stored["bytes"] > stored["uploaded_bytes"] > 16 << 20
    assert server.child.wait(30) == -signal.SIGKILL

    done = cli("restore", "heap", "--detach", "--json", "--trace", tmp_path / "trace.json")
    started = json.loads(done.stdout)
    assert (started["restored"], started["id"]) == (True, stored["id"])
    (summary,) = done.stderr.splitlines()
    assert f"replica {started['replica']}" in summary and "criu" in summary
    events = until(lambda: json.loads((tmp_path / "trace.json").read_text()), ValueError)
    assert {"open", "images", "criu"} <= {event["name"] for event in events["traceEvents"]}
    assert str(HEAP) in psutil.Process(started["pid"]).cmdline()
    assert os.readlink(f"/proc/{started['pid']}/ns/pid") != os.readlink("/proc/self/ns/pid")
    assert server.get("/check") == answer

    until(lambda: "100% of" in cli("ps").stdout)
    until(lambda: '"cat": "fault"' in (tmp_path / "trace.json").read_text())
    assert "GET /check" in cli("logs", started["replica"][:6]).stdout
    assert cli.json("stop", "heap")["status"] == 128 + signal.SIGTERM
    assert cli.json("ps") == []
    assert gone(started["pid"]) and gone(started["supervisor_pid"])


@pytest.mark.parametrize("streams", ["terminal", "pipe", "file", "socket"])
def test_a_tree_comes_back_whatever_its_streams_were(client, serve, tmp_path, streams):
    with ExitStack() as stack:
        options = {}
        if streams == "terminal":
            far, fd = pty.openpty()
            options = {"stdin": fd, "preexec_fn": lambda: os.close(os.open(os.ttyname(0), 2))}
        elif streams == "pipe":
            far, fd = os.pipe()
        elif streams == "socket":
            far, fd = (end.detach() for end in socket.socketpair())
        else:
            far, fd = (os.open(tmp_path / "out", os.O_WRONLY | os.O_CREAT) for _ in range(2))
        stack.callback(os.close, far)
        stack.callback(os.close, fd)
        server = serve(FAMILY, stdout=fd, stderr=fd, **options)
        assert server.get("/count") == "1 2 2"
        client.checkpoint("family", pid=server.pid)
    (tmp_path / "out").unlink(missing_ok=True)
    replica = client.restore("family")["replica"]
    assert server.get("/count") == "3 4 4"
    lines = {b"out 3 4 4", b"err 3 4 4"}
    until(lambda: set(b"".join(client.logs(replica)).splitlines()) == lines)


def test_a_terminal_comes_back_on_any_descriptor_of_any_process(client, spawn):
    far, near = pty.openpty()
    script = """
        exec 3>/dev/tty 4</dev/tty
        (while sleep 0.05; do echo child; echo tty >&3; done) &
        exec >/dev/null 2>&1; echo ready >&3; wait"""
    with open(far, "rb", buffering=0) as screen, open(near, "rb", buffering=0):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), near)
        shell = spawn("setsid", "--ctty", "sh", "-c", script, start_new_session=False, **streams)
        until(lambda: b"ready" in screen.readline())
        client.checkpoint("script", pid=shell.pid)
    client.restore("script")
    until(lambda: set(b"".join(client.logs("script")).split()) == {b"child", b"tty"})


def test_a_log_that_was_opened_a_second_time_is_still_the_stream(client, spawn, tmp_path):
    script = "exec 3>/dev/stdout 4>/dev/null; while sleep 0.05; do echo no >&4; echo yes >&3; done"
    with (log := tmp_path / "log").open("w") as file:
        shell = spawn("sh", "-c", script, stdout=file)
    until(log.read_text)
    client.checkpoint("script", pid=shell.pid)
    log.unlink()
    client.restore("script")
    until(lambda: b"".join(client.logs("script")).startswith(b"yes\nyes\n"))


def test_a_terminal_within_the_workload_stays_its_own(client, spawn):
    script = (
        "import os, time; far, near = os.openpty()\n"
        "while os.write(near, b'inner'): print(os.read(far, 5), flush=True); time.sleep(0.05)"
    )
    child = spawn(sys.executable, "-Sc", script, stdout=subprocess.PIPE)
    child.stdout.readline()
    client.checkpoint("pty", pid=child.pid)
    client.restore("pty")
    until(lambda: b"".join(client.logs("pty")).count(b"b'inner'") > 2)


def test_folders_fifos_and_sockets_in_dev_shm_come_back(client, spawn):
    script = (
        "import os, socket, time; os.mkfifo('fifo'); os.open('fifo', os.O_RDWR); os.mkdir('run')\n"
        "s = socket.socket(socket.AF_UNIX); s.bind(os.path.abspath('run/door')); s.listen()\n"
        "while True: print(*sorted(os.listdir()), flush=True); time.sleep(0.05)"
    )
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        child = spawn(sys.executable, "-Sc", script, cwd=folder, stdout=subprocess.PIPE)
        child.stdout.readline()
        client.checkpoint("shm", pid=child.pid)
    client.restore("shm")
    until(lambda: b"fifo run" in b"".join(client.logs("shm")))


def test_a_datagram_socket_finds_its_peer_again(client, spawn, tmp_path):
    script = (
        "import os, socket, sys, time; s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)\n"
        "s.connect(sys.argv[1]); s.send(b'before')\n"
        "while os.getppid() > 1: time.sleep(0.05)\n"
        "s.send(b'after')"
    )
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.settimeout(TIMEOUT)
        syslog.bind(str(tmp_path / "log"))
        child = spawn(sys.executable, "-Sc", script, tmp_path / "log")
        assert syslog.recv(10) == b"before"
        client.checkpoint("logger", pid=child.pid)
        client.restore("logger")
        assert syslog.recv(10) == b"after"


def test_the_foreground_passes_on_streams_signals_and_status(cli, client, serve, spawn):
    server = serve(FAMILY, stdin=subprocess.PIPE)
    client.checkpoint("family", pid=server.pid)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    run = spawn(*cli.command, "restore", "family", bufsize=0, **pipes)
    assert b"restored family:latest" in run.stderr.readline()
    run.stdin.write(b"hello\n")
    assert run.stdout.readline() == b"read hello\n"
    server.get("/count")
    server.get("/exit")
    assert run.communicate(timeout=60) == (b"out 1 2 2\n", b"err 1 2 2\n")
    assert run.returncode == 7

    run = spawn(*cli.command, "restore", "family", "--json", **pipes)
    started = json.loads(run.stdout.readline())
    run.terminate()
    assert run.wait(60) == 128 + signal.SIGTERM
    assert gone(started["pid"]) and client.ps() == []

    run = spawn(*cli.command, "restore", "family", "--json", **pipes)
    started = json.loads(run.stdout.readline())
    run.kill()
    until(lambda: gone(started["supervisor_pid"]))
    assert gone(started["pid"]) and client.ps() == []


def test_a_replica_that_has_exited_keeps_its_status_and_log_until_stop(client, serve):
    server = serve(FAMILY)
    client.checkpoint("family", pid=server.pid)
    replica = client.restore("family", eager=True)["replica"]
    following = client.logs(replica, follow=True)
    server.get("/count")
    server.get("/exit")
    assert b"out 1 2 2\n" in b"".join(following)
    (row,) = client.ps()
    assert (row["state"], row["status"], row["pid"], row["lazy_bytes"]) == ("exited", 7, None, 0)


def test_leave_running_keeps_the_original_and_its_connections(client, serve):
    server = serve(HEAP, 4)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        answer = server.get("/check")  # By now the connection has been accepted.
        client.checkpoint("heap", pid=server.pid, leave_running=True)
        connection.sendall(b"GET /check HTTP/1.0\r\n\r\n")
        with connection.makefile() as reply:
            assert reply.read().endswith(answer)
    server.child.kill()
    server.child.wait()
    client.restore("heap")
    assert server.get("/check") == answer


def test_a_dump_that_worker_processes_stored_is_restored(client, serve, monkeypatch):
    monkeypatch.setattr(offload, "WORTH_WORKERS", 1)
    server = serve(HEAP, 16)
    answer, jobs = server.get("/check"), worker_jobs()
    snapfs.Client(workers=2).checkpoint("heap", pid=server.pid)
    assert worker_jobs() > jobs
    server.child.wait()
    client.restore("heap")
    assert server.get("/check") == answer


def test_a_connection_that_both_sides_have_shut_down_needs_no_firewall(client, spawn, monkeypatch):
    """A worker process that was forked during a request keeps such a socket for ever."""
    script = """
import os, socket, time
listener = socket.create_server(("127.0.0.1", 0))
ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
for end in ends:
    end.shutdown(socket.SHUT_WR)
os.write(1, b"".join(end.recv(1) for end in ends) + b".")
time.sleep(600)
"""
    child = spawn(sys.executable, "-c", script, stdout=subprocess.PIPE)
    child.stdout.read(1)
    monkeypatch.setenv("SNAPFS_CRIU", criu.find())
    monkeypatch.setenv("PATH", "/usr/bin:/bin")  # This hides iptables, which is in sbin.
    client.checkpoint("job", pid=child.pid)
    assert psutil.Process(client.restore("job")["pid"]).is_running()


def test_replicas_share_a_port_in_network_namespaces_of_their_own(client, serve, spawn):
    server = serve(FAMILY)
    client.checkpoint("family", pid=server.pid, leave_running=True)
    for _ in range(2):
        holder = spawn("unshare", "--net", "sleep", "600")
        until(lambda pid=holder.pid: psutil.Process(pid).name() == "sleep")
        path = f"/proc/{holder.pid}/ns/net"
        replica = client.restore("family", netns=path, ready=server.url("/count"))["replica"]
        until(lambda replica=replica: b"out 1 2 2" in b"".join(client.logs(replica)))
    assert server.get("/count") == "1 2 2"


def test_a_replica_that_is_still_filling_is_checkpointed_whole(client, serve):
    server = serve(HEAP, 8)
    answer = server.get("/check")
    client.checkpoint("first", pid=server.pid)
    started, _ = restore_unfilled("first")
    assert not filled(client)
    client.checkpoint("second", pid=started["pid"])
    assert client.ps() == []
    client.restore("second")
    assert server.get("/check") == answer


def test_a_stock_dump_is_published_and_restored(client, serve, tmp_path):
    server = serve(HEAP, 4)
    answer = server.get("/check")
    server.await_idle()
    dump = [criu.find(), "dump", "-t", str(server.pid), "-D", tmp_path, "-o", "dump.log"]
    subprocess.run(dump, check=True, capture_output=True)
    client.publish("stock", memory=tmp_path)
    client.restore("stock")
    assert server.get("/check") == answer


def test_stock_criu_restores_from_a_mount(client, serve, spawn, tmp_path):
    server = serve(HEAP, 4)
    answer = server.get("/check")
    server.await_idle()
    client.checkpoint("heap", pid=server.pid)
    server.child.wait()
    (mountpoint := tmp_path / "mount").mkdir()
    client.mount("heap", mountpoint)
    try:
        # A shell goes first, so that the namespace has an init that is not CRIU.
        isolated = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"
        restore = criu.find(), "restore", "-D", mountpoint / "memory", "-W", tmp_path
        stock = spawn(*isolated, '"$@"; exit', "sh", *restore)
        assert until(lambda: stock.poll() is not None or server.get("/check"), OSError) == answer
    finally:
        client.unmount(mountpoint, lazy=True)


def test_a_replica_does_not_hold_on_to_the_hosts_mounts(client, serve, tmp_path):
    client.checkpoint("heap", pid=serve(HEAP, 1).pid)
    mounted = client.mount("heap", tmp_path)
    try:
        client.restore("heap")
    finally:
        client.unmount(tmp_path)
    until(lambda: gone(mounted["pid"]))


def test_a_restore_loads_no_heavy_module(cli, client, serve, bucket):
    client.checkpoint("heap", pid=serve(HEAP, 1).pid)
    script = (
        "import sys, snapfs.cli\n"
        "class Refuse:\n"
        "    def find_spec(self, name, *_):\n"
        "        assert name not in sys.argv, name\n"
        "sys.meta_path.insert(0, Refuse())\n"
        "sys.exit(snapfs.cli.main(['restore', 'heap', '--detach']))"
    )
    heavy = "trio", "pyfuse3", "boto3", "botocore", "tqdm", "asyncio", "yaml", "pickle", "shutil"
    done = subprocess.run([sys.executable, "-c", script, *heavy], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
