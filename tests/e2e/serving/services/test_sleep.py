"""`--idle`: what ends when a service sleeps, what wakes it, and what keeps it awake."""

import os
import random
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from tests.ports import free_port


def test_a_service_sleeps_and_wakes_from_its_snapshot(web, cli, home):
    started = web.start("--idle", "0.3", "--name", "web")
    with closing(web.connect()) as kept:
        before = [web.who(kept), web.who(kept)]
        row = web.reaches("sleeping")
        assert (row["replica"], row["pid"], row["replicas"]) == (started["replica"], None, [])
        assert not psutil.pid_exists(started["pid"])
        assert f"\tsleeping\tweb\t127.0.0.1:{web.port}" in cli("ps").stdout
        assert psutil.Process(started["supervisor_pid"]).memory_info().rss < 40 << 20

        # The service stays the version that was started, whatever becomes of the code.
        Path("actions.py").write_text("raise SystemExit('half deployed')")
        sock, after = kept.sock, web.who(kept)
        assert kept.sock is sock
    assert (after["born"], after["calls"]) == (before[0]["born"], 1)

    web.reaches("sleeping")
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda _: web.who(), range(20)))
    assert {answer["born"] for answer in answers} == {after["born"]}

    web.reaches("sleeping")
    cli("stop", "web")
    assert os.listdir(home / "state" / "replicas") == []
    with pytest.raises(ConnectionRefusedError):
        web.who()


def test_no_request_is_lost_that_arrives_as_the_workload_ends(served):
    served.start("--idle", "0.05")
    chance, replicas = random.Random(1), set()
    with closing(served.connect()) as kept:
        while len(replicas) < 8:
            time.sleep(chance.uniform(0.045, 0.07))
            replicas.add(served.who(chance.choice([kept, None]))["replica"])
    assert served.row()["restarts"] == 0


def test_a_long_request_and_exec_keep_it_awake(served, until, cli):
    served.start("--idle", "0.1", "--name", "web")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(served.request, "wait", name="slow")
        until(Path("slow.begun").exists)
        time.sleep(0.4)
        Path("slow.go").touch()
        assert waiting.result()[0] == 200
    served.reaches("sleeping")
    assert cli("exec", "web", "--", "sh", "-c", "sleep 0.4; echo still").stdout == "still\n"


def test_another_protocol_passes_unchanged_and_keeps_it_awake_while_it_is_open(published, cli):
    port = published.port
    cli("run", "echo", "-d", "-p", f"{port}:7", "--idle=0.2", "--", sys.executable, "echo.py")
    assert published.reaches("sleeping")["ports"] == [f"0.0.0.0:{port}->7"]
    data = random.Random(1).randbytes(20 << 20)
    with socket.create_connection(("127.0.0.1", port), 60) as sock, ThreadPoolExecutor() as pool:
        assert sock.recv(100) == b"hello\n"
        time.sleep(0.6)
        assert published.row()["state"] == "running"
        pool.submit(lambda: (sock.sendall(data), sock.shutdown(socket.SHUT_WR)))
        with sock.makefile("rb") as stream:
            assert stream.read() == data + b"bye\n"
    published.reaches("sleeping")


def test_a_store_that_is_down_at_a_wake_up_gives_a_503(served, link, home, monkeypatch, until):
    monkeypatch.setenv("SNAPFS_RETRY_DEADLINE", "0.5")
    served.start("--idle", "0.3")
    born = served.who()["born"]
    served.reaches("sleeping")
    shutil.rmtree(home / "cache", ignore_errors=True)
    link.inject("reset", None)
    status, answer = served.request()
    assert status == 503 and "can't reach its store" in answer["error"]
    assert "a replica didn't start" in served.log()
    link.heal()
    assert until(lambda: served.request()[1].get("born")) == born


def test_a_hook_that_fails_at_a_wake_up_does_not_deploy_newer_code(served, until, client):
    first = served.start("--idle", "0.2")
    served.reaches("sleeping")
    Path("actions.py").write_text(Path("actions.py").read_text() + "VERSION = 'unreleased'")
    Path("database-is-down").touch()
    assert served.request()[0] == 503
    assert "the database is down" in served.log()
    Path("database-is-down").unlink()
    assert until(lambda: served.request()[1].get("version")) == "1"
    assert [entry["id"] for entry in client.history("web")] == [first["id"]]


def test_a_snapshot_that_is_gone_is_made_again(served, home):
    first = served.start("--idle", "0.2")
    served.reaches("sleeping")
    for name in ("store", "cache"):
        shutil.rmtree(home / name, ignore_errors=True)
    assert served.who()["calls"] == 1
    assert served.row()["id"] not in (first["id"], None)
    assert "no longer restores" in served.log()


@pytest.mark.parametrize("kind", ["serve", "run"])
def test_a_socket_from_systemd_is_served(make_web, cli, kind):
    web = make_web(kind)
    port, web.port = web.port, free_port()  # The socket takes the place of the port in the flags.
    words = web.words("--idle=0.2") if kind == "run" else (*web.words()[:3], "--idle=0.2")
    handing = "sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null', "sh"
    with socket.create_server(("127.0.0.1", port)) as listener:
        process = subprocess.Popen([*handing, *cli.command, *map(str, words)], stdin=listener)
    with process:
        try:
            web.port = port
            born = web.who()["born"]  # It waits in the socket's queue during the cold start.
            web.reaches("sleeping")
            assert web.who()["born"] == born
            web.reaches("sleeping")
        finally:
            process.terminate()
    assert process.returncode == 0
    assert cli.json("ps") == []


def test_clients_beyond_the_workloads_limit_of_files_do_not_prevent_a_wake_up(served, cli):
    limited = "prlimit", "--nofile=128:", *cli.command
    subprocess.run([*limited, *map(str, served.words("-d", "--idle=0.3"))], check=True)
    with ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(socket.create_connection(("127.0.0.1", served.port)))
        served.reaches("sleeping")
        assert served.who()["calls"] == 1
        assert psutil.Process(served.row()["pid"]).rlimit(psutil.RLIMIT_NOFILE)[0] == 128


def test_a_crowd_that_wakes_a_server_with_a_short_queue_is_answered(published, cli, tmp_path):
    def get(_):
        url = f"http://127.0.0.1:{published.port}/echo.py"
        with urllib.request.urlopen(url, timeout=30) as response:
            return response.read()

    (release := tmp_path / "release").mkdir()
    flags = "-d", "-p", f"{published.port}:8000", "--idle=0.2", "--workdir", tmp_path
    cli("run", "files", *flags, "--", sys.executable, "-m", "http.server", cwd=release)
    release.rmdir()  # A wake-up needs nothing of the folder in which the command was run.
    published.reaches("sleeping")
    with ThreadPoolExecutor(150) as pool:
        assert set(pool.map(get, range(150))) == {Path("echo.py").read_bytes()}
    assert "no longer restores" not in published.log()
