"""How a container resolves names, on a worker with its own /etc, /run, network and name servers."""

import copy
import socket
import socketserver
import threading
from contextlib import contextmanager

import pytest

from snapfs.restore.runtimes.container import names
from tests.restore.runtimes.rootfs import make_rootfs
from tools.nodes.node import Node

STUB, FIRST, SECOND = "127.0.0.53", "192.0.2.1", "192.0.2.2"
RESOLVED = "/run/systemd/resolve/resolv.conf"
NETNS = "--netns", "/run/netns/app"
NETWORK = f"""
ip netns add app
ip link add worker type veth peer name app netns app
ip address add {FIRST}/24 dev worker
ip address add {SECOND}/24 dev worker
ip link set worker up
ip -n app address add 192.0.2.9/24 dev app
ip -n app link set app up
"""
# bash looks a name up by itself, so this is one process whose C library has read resolv.conf.
LOOKS_UP = """
look() { true >/dev/udp/db.test/9 && touch /tmp/found; }
trap 'look; exit' TERM; look; sleep 600 & wait
"""


class Answer(socketserver.BaseRequestHandler):
    """Give the server's own address for every name."""

    def handle(self):
        query, connection = self.request
        self.server.queries += 1
        question = query[12 : query.index(0, 12) + 5]
        record = b""
        if question.endswith(b"\0\1\0\1"):  # Type A, class IN.
            address = socket.inet_aton(self.server.server_address[0])
            record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + address
        header = query[:2] + bytes([0x81, 0x80, 0, 1, 0, bool(record), 0, 0, 0, 0])
        connection.sendto(header + question + record, self.client_address)


@contextmanager
def serving(node, kind, address, handler, **attributes):
    """Run a `socketserver` on a node's network, with attributes that its handler can use."""
    with node.network():
        server = kind(address, handler)
    vars(server).update(attributes)
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def name_server(node, address):
    return serving(node, socketserver.UDPServer, (address, 53), Answer, queries=0)


@pytest.fixture(scope="module")
def rootfs(tmp_path_factory):
    return make_rootfs(tmp_path_factory.mktemp("rootfs"), "bash", "getent")


@pytest.fixture
def node(tmp_path):
    """A worker whose files are as systemd-resolved leaves them."""
    with Node(tmp_path / "node") as node:
        node.run("sh", "-ec", NETWORK)
        node.write("/etc/resolv.conf", f"nameserver {STUB}\noptions edns0 trust-ad\nsearch test\n")
        node.write(RESOLVED, f"nameserver {FIRST}\nsearch test\n")
        yield node


@pytest.fixture
def snapfs(cli, node):
    inside = copy.copy(cli)
    inside.command = node.command("env", "SNAPFS_STATE=/var/lib/snapfs", *cli.command)
    return inside


def test_each_network_gets_a_name_server_that_it_can_reach(node, snapfs, rootfs):
    def answer(*flags):
        done = snapfs("run", "app", "--rootfs", rootfs, *flags, "--", "getent", "hosts", "db")
        return done.stdout.split()[0]

    with name_server(node, STUB), name_server(node, FIRST), name_server(node, SECOND):
        assert answer() == STUB
        assert answer(*NETNS) == FIRST
        # This file has a byte order mark and CRLF, which the C library alone would not read.
        node.write("/etc/netns/app/resolv.conf", f"\ufeffnameserver {SECOND}\r\nsearch test\r\n")
        assert answer(*NETNS) == SECOND


def test_a_restored_process_asks_the_name_server_of_its_new_network(node, snapfs, rootfs):
    flags = "--rootfs", rootfs, "--ready", "exec:cat /tmp/found", "--detach"
    with name_server(node, STUB):
        snapfs("run", "app", *flags, "--", "bash", "-c", LOOKS_UP)
    with name_server(node, FIRST) as server:
        replica = snapfs.json("restore", "app", "--detach", *NETNS)
        assert not server.queries
        snapfs("stop", replica["replica"])
        assert server.queries


def test_a_worker_with_only_a_local_name_server_names_the_way_out(node, snapfs, rootfs):
    node.path(RESOLVED).unlink()
    done = snapfs("run", "app", "--rootfs", rootfs, *NETNS, "--", "cat", "/etc/resolv.conf")
    assert STUB in done.stdout and "Name another in /etc/netns/NAME/resolv.conf" in done.stderr


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ("nameserver 10.0.0.2\nsearch a\n", "nameserver 10.0.0.2\nsearch a\n"),
        ("nameserver 127.0.0.1\nnameserver 2001:db8::1\n", "nameserver 2001:db8::1\n"),
        ("nameserver ::1\nnameserver fe80::1%eth0\n", "nameserver 10.0.0.3\n"),
        ("# nameserver 10.0.0.2\nnameserver\t0.0.0.0", "nameserver 10.0.0.3\n"),
    ],
)
def test_only_servers_that_are_local_to_the_worker_are_replaced(workers, expected):
    upstream = b"nameserver 127.0.0.1\nnameserver 10.0.0.3\n"
    assert names.reachable([workers.encode(), b"", upstream]) == expected.encode()
