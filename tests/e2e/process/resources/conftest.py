"""Fixtures for the tests of what a workload holds: sockets, locks, watches and IPC objects."""

import subprocess

import pytest

from tests.e2e.process.resources.puppets import Puppets


@pytest.fixture
def way():
    return "pid"


@pytest.fixture
def puppets(cli, spawn, tmp_path_factory, way):
    # The folder's path is short, because sockets are bound in it.
    return Puppets(cli, spawn, tmp_path_factory.mktemp("p"), way)


@pytest.fixture
def network(spawn):
    """Return a function that makes a network namespace with only a loopback interface."""

    def make(script=":"):
        script = f"ip link set lo up; {script}; echo; exec sleep 600"
        holder = spawn("unshare", "--net", "sh", "-ec", script, stdout=subprocess.PIPE)
        assert holder.stdout.readline()
        return f"/proc/{holder.pid}/ns/net"

    return make
