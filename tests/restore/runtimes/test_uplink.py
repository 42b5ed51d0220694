"""A private network's way out, on a worker with its own network, servers and /etc/resolv.conf."""

import copy
import json
import socket
import socketserver
import sys
from contextlib import ExitStack

import pytest

from tests.restore.runtimes.rootfs import make_rootfs
from tests.restore.runtimes.test_names import STUB, name_server, serving
from tools.nodes.node import Node, until

OUTSIDE, GATEWAY, OWN_DNS = "203.0.113.1", "198.19.77.2", "198.19.77.3"
LAUNCH = """
import json, sys
from snapfs import settings
from snapfs.replicas.launch import launch
from snapfs.restore.plan import Plan

fields = {"ref": "app", "cwd": "/", "inherited_env": {"PATH": "/usr/bin:/bin"}, "detach": True}
with launch(settings.load(), Plan(**fields | json.loads(sys.argv[1]))) as launched:
    print(json.dumps(launched.started))
"""
# It holds a TCP connection and a connected UDP socket, and uses new and old sockets at its end.
# The uplink ends with the workload. It passes packets on in order, so once `flush` has connected,
# the datagram has left.
WORKLOAD = f"""
greet() {{ getent hosts db.test >/dev/tcp/{OUTSIDE}/7; echo "$1" >&4; flush; }}
flush() {{ true </dev/tcp/{OUTSIDE}/7; }}
exec 3<>/dev/tcp/{OUTSIDE}/7 4<>/dev/udp/{OUTSIDE}/7
trap 'greet last; exit' TERM; greet first; sleep 600 & wait
"""


class Listen(socketserver.BaseRequestHandler):
    def handle(self):
        is_udp = isinstance(self.request, tuple)
        if data := self.request[0] if is_udp else self.request.recv(100):
            self.server.heard.append(data.decode().split()[0])
            if not is_udp:
                self.request.sendall(data.upper())


def listening(node, kind, address, heard):
    return serving(node, kind, address, Listen, heard=heard, daemon_threads=True)


@pytest.fixture(scope="module")
def rootfs(tmp_path_factory):
    return make_rootfs(tmp_path_factory.mktemp("rootfs"), "bash", "getent")


@pytest.fixture
def heard():
    """The first word of each message that the worker's servers got."""
    return []


@pytest.fixture
def node(tmp_path, home, heard):
    with Node(tmp_path / "node") as node, ExitStack() as servers:
        node.env |= {"SNAPFS_STATE": "/var/lib/snapfs", "SNAPFS_STORE": str(home / "store")}
        node.env |= {"SNAPFS_CACHE": str(home / "cache"), "SNAPFS_CONFIG": "/dev/null"}
        node.run("ip", "address", "add", f"{OUTSIDE}/32", "dev", "lo")
        node.write("/etc/resolv.conf", f"nameserver {STUB}\n")
        servers.enter_context(name_server(node, STUB))
        for kind, address in (
            (socketserver.ThreadingTCPServer, (OUTSIDE, 7)),
            (socketserver.UDPServer, (OUTSIDE, 7)),
            (socketserver.ThreadingTCPServer, ("127.0.0.1", 7)),
            (socketserver.ThreadingTCPServer, (STUB, 53)),
        ):
            servers.enter_context(listening(node, kind, address, heard))
        yield node


@pytest.fixture
def snapfs(cli, node):
    inside = copy.copy(cli)
    inside.command = node.command("env", "SNAPFS_STATE=/var/lib/snapfs", *cli.command)
    return inside


def launch(node, variables=(), **plan):
    """Start a replica in a new network with an uplink. Return its summary and the warnings."""
    network = f"n{len(list(node.path('/run').glob('netns/*')))}"
    node.run("ip", "netns", "add", network)
    plan |= {"netns": f"/run/netns/{network}", "needs_uplink": True}
    done = node.run("env", *variables, sys.executable, "-c", LAUNCH, json.dumps(plan))
    return json.loads(done.stdout), done.stderr


def uplinks(node):
    return [words for words in node.processes().values() if "slirp4netns" in words]


@pytest.mark.parametrize("runtime", ["criu", "runc"])
def test_a_snapshot_moves_between_networks_with_and_without_an_uplink(
    node, snapfs, heard, rootfs, runtime
):
    def expect(word):
        until(lambda: sorted(heard) == [STUB, word], lambda: f"{word} in {heard}")
        heard.clear()

    plan = {"runtime": runtime, "command": ["bash", "-c", WORKLOAD]}
    if runtime == "runc":
        snapfs("publish", "image", "--rootfs", rootfs)
        plan["source"] = "image"
    cold, warnings = launch(node, **plan)
    assert not warnings
    expect("first")
    snapfs("checkpoint", "app", "--container", cold["replica"])

    plain = snapfs.json("restore", "app", "--detach")["replica"]
    snapfs("checkpoint", "plain", "--container", plain, "--leave-running")
    snapfs("stop", plain)
    expect("last")

    restored, warnings = launch(node, source="plain")
    assert not warnings and len(uplinks(node)) == 1
    snapfs("stop", restored["replica"])
    expect("last")
    assert not uplinks(node)


def test_only_dns_reaches_the_loopback_and_the_uplink_ends_with_a_killed_supervisor(node):
    started, _ = launch(node, command=["sleep", "600"])
    with node.network(started["pid"]):
        with socket.create_connection((STUB, 53), 30) as connection:
            connection.sendall(b"query")
            assert connection.recv(100) == b"QUERY"
        for address in ("127.0.0.1", GATEWAY, OWN_DNS):
            with pytest.raises(OSError, match=r"refused|unreachable"):
                socket.create_connection((address, 7), 30)
        listener = socket.create_server(("0.0.0.0", 8000))
    with listener, pytest.raises(ConnectionRefusedError):
        node.connect(OUTSIDE, 8000)
    assert uplinks(node)
    node.run("kill", "-KILL", started["supervisor_pid"])
    until(lambda: not uplinks(node), "the uplink's end")


def test_a_missing_or_failing_program_costs_only_the_uplink(node):
    node.write("/opt/broken/slirp4netns", "#!/bin/sh\necho no tun >&2\n", 0o755)
    for path, advice in (("/opt/none", "Install the slirp4netns"), ("/opt/broken:/bin", "no tun")):
        started, warnings = launch(node, [f"PATH={path}"], command=["sleep", "600"])
        assert warnings.count("can't connect to other hosts") == 1 and advice in warnings
        assert node.processes()[started["pid"]] == "sleep 600"
