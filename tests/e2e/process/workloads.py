"""The programs that these tests checkpoint, and the functions that talk to them."""

import http.client
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from snapfs import settings
from snapfs.replicas import lookup
from snapfs.replicas.launch import launch
from snapfs.restore.plan import Plan

HEAP = Path(__file__).parents[3] / "tools/workloads/heap_server.py"
SHUFFLER = Path(__file__).with_name("shuffler.py")
FAMILY = Path(__file__).with_name("family.py")
TIMEOUT = 90


class Server(NamedTuple):
    child: subprocess.Popen
    port: int

    @property
    def pid(self):
        return self.child.pid

    def url(self, path):
        return f"http://127.0.0.1:{self.port}{path}"

    def get(self, path):
        return get(self.port, path)

    def await_idle(self):
        """Wait until the request threads have ended, since stock CRIU refuses their connections."""
        until(lambda: psutil.Process(self.pid).num_threads() == 1)


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        text = response.read().decode()
    finally:
        connection.close()
    assert response.status == 200, text
    return text


def until(condition, *tolerated):
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except tolerated:
            pass
        time.sleep(0.02)
    raise AssertionError(f"still not so after {TIMEOUT} s")


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def restore_unfilled(ref, cache_size=0):
    """Restore in recording mode, in which the background fill starts only when it is requested.

    Without a cache, the memory isn't fetched ahead either.
    """
    plan = Plan(ref=ref, cwd="/", inherited_env={}, source=ref, detach=True, recording="on")
    with launch(chosen := settings.load(cache_size=cache_size), plan) as launched:
        return launched.started, lookup.by_name(chosen, launched.started["replica"])


def filled(client):
    (replica,) = client.ps()
    assert replica["state"] == "running", replica
    return replica["filled_bytes"] == replica["lazy_bytes"]
