"""Fixtures that run real workloads for CRIU. They end only the processes that a test started."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

import snapfs
from tests.e2e.process.workloads import HEAP, Server, get, until
from tests.ports import free_port


@pytest.fixture
def client(bucket_first):
    return snapfs.Client()


@pytest.fixture
def bucket_first(request):
    """Let a test's bucket become the store before anything reads the settings."""
    for name in ("link", "bucket"):
        if name in request.fixturenames:
            request.getfixturevalue(name)


@pytest.fixture(autouse=True)
def _stop_replicas(home):
    yield
    client = snapfs.Client()
    for replica in client.ps():
        client.stop(replica["replica"], grace=0)


@pytest.fixture
def spawn():
    """Start a child in its own session, with none of pytest's standard streams."""
    children = []

    def start(*command, **options):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        options = {"start_new_session": True} | quiet | options
        child = subprocess.Popen(list(map(str, command)), **options)
        children.append(child)
        return child

    yield start
    for child in children:
        with child, contextlib.suppress(psutil.NoSuchProcess):
            if child.poll() is None:
                for process in psutil.Process(child.pid).children(recursive=True):
                    process.kill()
            child.kill()


@pytest.fixture
def serve(spawn):
    """Start a script whose first argument is a port, and wait until it answers there."""

    def start(script, *arguments, **options):
        port = free_port()
        child = spawn(sys.executable, "-S", os.fspath(script), port, *arguments, **options)
        until(lambda: get(port, "/ping") == "", OSError)
        return Server(child, port)

    return start


@pytest.fixture
def stored(client, serve):
    server = serve(HEAP, 2)
    client.checkpoint("heap", pid=server.pid)
    server.child.wait()
    return server
