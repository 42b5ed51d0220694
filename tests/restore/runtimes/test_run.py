"""`run` with a root filesystem, on both runtimes."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.oci.archives import Layout, file, tar
from tests.ports import free_port
from tests.restore.runtimes.conftest import redis
from tests.waiting import until
from tools.nodes import images

RUNTIMES = pytest.mark.parametrize("runtime", ["runc", "runsc"])


def catches(pid, number):
    mask = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(mask, 16) >> (number - 1) & 1


@RUNTIMES
def test_an_image_runs_with_its_own_settings(cli, rootfs, tmp_path, runtime):
    script = 'read line; echo "$line $(id -un):$(id -Gn) $PWD $HOME $A $B"; echo oops >&2; exit 7'
    image = Layout(tmp_path / "image").add(
        subprocess.run(["tar", "-cC", rootfs, "."], capture_output=True, check=True).stdout,
        Entrypoint=["sh", "-c"],
        Cmd=[script],
        Env=["A=image", "B=image"],
        User="app",
        WorkingDir="/tmp",
    )
    flags = "--rootfs", image, "--runtime", runtime, "--env", "B=given"
    done = cli("run", "app", *flags, input="hello\n", status=7)
    assert done.stdout == "hello app:app staff /tmp /home/app image given\n"
    assert "oops\n" in done.stderr


@RUNTIMES
def test_signals_pass_through(cli, rootfs, runtime):
    script = 'trap "echo got it; exit 3" USR1; echo up; while :; do sleep 0.05; done'
    flags = "--rootfs", rootfs, "--runtime", runtime
    command = [*cli.command, "run", "app", *flags, "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as caller:
        assert caller.stdout.readline() == "up\n"
        assert any("as replica" in line for line in caller.stderr)
        until(lambda: catches(caller.pid, signal.SIGUSR1))
        caller.send_signal(signal.SIGUSR1)
        assert caller.stdout.read() == "got it\n"
    assert caller.returncode == 3


@RUNTIMES
def test_stop_ends_a_first_process_that_has_no_handler(cli, rootfs, runtime):
    flags = "--rootfs", rootfs, "--runtime", runtime, "--detach"
    replica = cli.json("run", "app", *flags, "--", "sleep", "600")["replica"]
    assert cli.json("stop", replica, "--grace=100s")["status"] == 128 + signal.SIGTERM


@RUNTIMES
def test_the_next_run_restores_and_replicas_share_a_port(cli, rootfs, network, tmp_path, runtime):
    def run(netns, worker):
        flags = "--rootfs", rootfs, "--runtime", runtime, "--netns", netns, "--detach"
        ready = "--ready", "exec:redis-cli ping"
        cache = {"SNAPFS_CACHE": str(tmp_path / worker)}
        return cli.json("run", "db", *flags, *ready, "--", "redis-server", env=cache)

    def run_id(netns):
        return next(line for line in redis(6379, "info", netns=netns).split() if "run_id:" in line)

    networks = [network() for _ in range(3)]
    started = [run(netns, f"worker-{number}") for number, netns in enumerate(networks)]
    assert [replica["restored"] for replica in started] == [False, True, True]
    assert len(set(map(run_id, networks))) == 1
    for number, netns in enumerate(networks):
        assert redis(6379, "incrby", "mine", number, netns=netns) == str(number)


def test_a_sandbox_is_reached_while_it_adds_and_drops_addresses_on_one_port(cli, rootfs, network):
    def answers(host):
        return redis(6379, "-h", host, "ping", netns=netns) == "PONG"

    netns = network()
    flags = "--rootfs", rootfs, "--runtime=runsc", "--netns", netns, "--ready=tcp:6379", "--detach"
    cli("run", "db", *flags, "--", "redis-server", "--bind", "::")
    for bind in ("127.0.0.1 ::", "::", "0.0.0.0 ::"):
        assert redis(6379, "-h", "::1", "config", "set", "bind", bind, netns=netns) == "OK"
        # Only a listener on all IPv4 addresses answers at the second one.
        until(lambda bind=bind: answers("127.0.0.2") == ("127.0.0.1" not in bind))
        until(lambda: answers("::1"))
        local = "laddr=[::1]:" if bind == "::" else "laddr=127.0.0.1:"
        until(lambda local=local: local in redis(6379, "client", "info", netns=netns))


def test_a_sandbox_is_reached_at_an_ipv4_address_in_ipv6_form(cli, network, tmp_path):
    """Java listens in this way."""
    server = """
import socket
listener = socket.socket(socket.AF_INET6)
listener.bind(("::ffff:127.0.0.1", 6379))
listener.listen()
while client := listener.accept()[0]:
    if client.recv(100):
        client.sendall(b"+PONG\\r\\n")
"""
    netns, image = network(), f"oci:{images.python(tmp_path / 'image')}"
    flags = "--rootfs", image, "--runtime=runsc", "--netns", netns, "--ready=tcp:6379", "--detach"
    cli("run", "java", *flags, "--", "python3", "-c", server)
    assert redis(6379, "ping", netns=netns) == "PONG"


def test_another_image_never_gets_the_old_memory(cli, rootfs, tmp_path):
    base = subprocess.run(["tar", "-cC", rootfs, "."], capture_output=True, check=True).stdout
    layout, port = Layout(tmp_path / "image"), free_port()
    for tag in ("one", "two"):
        layout.add(base, tar(file("redis.conf", f"dbfilename {tag}\n".encode())), tag=tag)

    def run(tag):
        flags = "--rootfs", f"{layout}:{tag}", "--ready", f"tcp:{port}", "--detach"
        command = "redis-server", "/redis.conf", "--port", port
        started = cli.json("run", "db", *flags, "--", *command)
        name = redis(port, "config", "get", "dbfilename").split()[1]
        cli("stop", started["replica"], "--grace=0")
        return started["restored"], name

    assert run("one") == (False, "one")
    assert run("two") == (False, "two")


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--", "missing"], {}, "runc can't start the container: .*missing"),
        (["--runtime=runsc", "--", "missing"], {}, "runsc can't start the container: .*missing"),
        ([], {}, "the image has no command"),
        (["--", "id"], {"SNAPFS_RUNC": "/nowhere"}, "SNAPFS_RUNC names /nowhere"),
        (["--volume=/nowhere:/data", "--", "id"], {}, "volume at /data needs /nowhere"),
        (["--runtime=runsc", "--gpus=all", "--", "id"], {}, "Use --runtime runc"),
    ],
)
def test_a_start_that_fails_says_why(cli, rootfs, flags, env, message):
    assert re.search(
        message, cli.fails("run", "app", "--rootfs", rootfs, *flags, env=env, status=125)
    )
