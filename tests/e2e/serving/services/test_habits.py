"""What people who know Docker type, and the messages for what can't work."""

import fcntl
import socket
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapfs.replicas import logfile
from snapfs.restore import log, registry
from snapfs.restore.linux.namespaces import entered, raise_loopback
from tests.ports import free_port
from tests.restore.runtimes.rootfs import make_rootfs


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_containers_with_the_same_port_run_side_by_side(cli, published, tmp_path, runtime):
    root, port = make_rootfs(tmp_path / "root", "redis-server"), published.port
    (tmp_path / "data").mkdir()
    flags = "-d", "-p", f"{port}:{port}", "-v", "data:/data", "-e", "A=b", "-w", "/data"
    more = "--rootfs", root, "--runtime", runtime, "--replicas=2", "--idle=0.3"
    cli("run", "redis", *flags, *more, "--", "redis-server", "--port", port, "--save", "")

    def ask(command):
        with socket.create_connection(("127.0.0.1", port), 60) as sock:
            sock.sendall(command + b"\r\n")
            return sock.recv(100)

    for _ in range(2):
        published.reaches("sleeping")
        assert ask(b"INCR counter") == b":1\r\n"
    assert published.row()["restored"]


def test_a_client_from_another_machine_is_not_taken_for_a_local_one(published, cli):
    with entered("net", None), socket.socket() as any_socket:
        raise_loopback()
        alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("192.0.2.1"))
        fcntl.ioctl(any_socket, 0x8916, alias)
        published.start()
        assert published.who()["client"] == "127.0.0.1"
        remote = published.connect()
        remote.source_address = "192.0.2.1", 0
        assert published.who(remote)["client"] == "169.254.77.1"
        remote.close()


def test_stop_takes_several_or_all(cli):
    def start(*flags):
        return cli.json("run", "job", "-d", *flags, "--", "sleep", "99")["replica"]

    first, _, third = start(), start("--name=second"), start()
    rest = [start("--replicas=2"), start()]
    assert [row["name"] for row in cli.json("stop", first, "second")] == [None, "second"]
    assert "there is no replica absent" in cli.fails("stop", "absent", third)
    assert [row["replica"] for row in cli.json("stop", "--all")] == rest
    assert cli.json("stop", "--all") == cli.json("ps") == []
    assert "or --all" in cli.fails("stop", status=2)


def test_logs_gives_the_last_lines(cli, client, until):
    cli("run", "job", "-d", "--", "seq", "100")
    until(lambda: client.ps()[0]["state"] == "exited")
    assert cli("logs", "job", "--tail", 2).stdout == "99\n100\n"
    assert cli("logs", "job", "-f", "-n", 0).stdout == ""
    assert len(cli("logs", "job", "--tail", "all").stdout.split()) == 100


lines = st.text("a\n", max_size=12).map(str.encode)


@given(lines, lines, st.integers(0, 14))
def test_the_last_lines_may_span_blocks_and_both_parts(home, monkeypatch, older, current, count):
    monkeypatch.setattr(logfile, "_BLOCK", 3)
    entry = registry.create(str(home / "own"), "ref", "store", "criu", True)
    for path, data in zip(log.paths(entry.folder), (older, current), strict=True):
        with open(path, "wb") as file:
            file.write(data)
    wanted = (older + current).splitlines(keepends=True)[-count:] if count else []
    assert b"".join(logfile.read(entry, False, count)) == b"".join(wanted)


def test_writers_that_share_a_log_rotate_it_once(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MAX_SIZE", 4)
    first, second = log.Log(str(tmp_path)), log.Log(str(tmp_path))
    for writer, text in (first, "full\n"), (first, "a\n"), (second, "b\n"):
        writer.write(text)
    assert [(tmp_path / name).read_text() for name in ("log.1", "log")] == ["full\n", "a\nb\n"]


def test_a_tag_that_does_not_exist_is_named(cli, tmp_path):
    cli("publish", "web", "--rootfs", make_rootfs(tmp_path / "root"))
    assert "there is no ref web:v9" in cli.fails("run", "web:v9", "-d")
    assert "there is no ref web:v9" in cli.fails("serve", "web:v9", "/app.py:A", "-p", 1, "-d")
    assert "there is no ref web:v9" in cli.fails("run", "web:v9", "-d", "--", "touch", "ran")
    assert not (tmp_path / "ran").exists()


def test_a_plain_server_shows_its_port(served):
    served.start()
    assert served.row()["ports"] == [f"127.0.0.1:{served.port}"]


def test_any_user_may_listen_on_a_low_published_port(cli, published, tmp_path):
    flags = (
        "-d",
        "-p",
        f"{published.port}:80",
        "--rootfs",
        make_rootfs(tmp_path / "root", "redis-server"),
    )
    cli("run", "redis", *flags, "-u", "app", "--", "redis-server", "--port", 80, "--save", "")
    with socket.create_connection(("127.0.0.1", published.port), 60) as sock:
        sock.sendall(b"PING\r\n")
        assert sock.recv(100) == b"+PONG\r\n"


def test_a_port_that_is_taken_is_refused_before_anything_starts(web, home):
    with socket.create_server(("127.0.0.1", web.port)):
        assert f"can't listen on 127.0.0.1:{web.port}: Address already in use" in web.fails(
            "--idle=1"
        )
    assert not (home / "state" / "replicas").exists()


def test_a_wrong_inner_port_is_named(cli, published):
    flags = "-d", "-p", f"{free_port()}:81", "--ready-timeout=1"
    message = cli.fails("run", "web", *flags, "--", sys.executable, "server.py")
    assert "tcp:81" in message and "refused" in message


@pytest.mark.parametrize("has_snapshot", [False, True], ids=["cold", "restored"])
def test_a_wrong_inner_port_is_named_long_before_the_timeout(cli, published, has_snapshot):
    if has_snapshot:
        cli("stop", published.start()["replica"], "--grace=0")
    words = "run", "web", "-d", "-p", f"127.0.0.1:{free_port()}:81", "--", sys.executable
    with subprocess.Popen([*cli.command, *words, "server.py"], stderr=subprocess.PIPE) as start:
        try:
            line = next(line for line in start.stderr if b"still waiting" in line)
        finally:
            start.terminate()
            start.communicate()
    assert b"for tcp:81, but the workload listens on port 8000." in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--idle=1m", "--idle needs --publish"),
        ("--idle=0 -p 1:1", "above zero"),
        ("--replicas=0", "from 1 to 256"),
        ("--replicas=100000", "from 1 to 256"),
        ("--restart=always", "Choose on-failure"),
        ("--name=../up", "can't be a name"),
        ("-p 80", "is not [HOST:]PORT:PORT"),
        ("-p 53:53/udp", "single TCP ports"),
        ("-p 70000:80", "from 1 to 65535"),
        ("-p 1:1 --netns=/proc/self/ns/net", "Leave out --netns"),
    ],
)
def test_wrong_flags_are_refused(cli, flags, message):
    assert message in cli.fails("run", "web", *flags.split(), "--", "true", status=2)
