"""What every server goes through: one cold start, then a restore on each of two workers."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.servers.worker import Worker

APPS = Path(__file__).with_name("apps")


@pytest.fixture
def app(tmp_path):
    """The folder that each worker gets a copy of. A test fills it before it makes its workers."""
    folder = tmp_path / "app"
    folder.mkdir()
    return folder


@pytest.fixture
def workers(app, tmp_path):
    """Make the two workers, with the files of an app from `apps/`.

    With `online`, the first one uses the machine's network, so that it can download a model. The
    second one never can.
    """
    with ExitStack() as stack:

        def workers(name=None, online=False):
            if name:
                shutil.copytree(APPS / name, app, dirs_exist_ok=True)
            store = tmp_path / "store"
            store.mkdir()
            addresses = {"first": None if online else "192.0.2.1", "second": "198.51.100.2"}
            return [
                stack.enter_context(Worker(name, address, tmp_path / name, app, store))
                for name, address in addresses.items()
            ]

        yield workers


@pytest.fixture
def prove():
    return _prove


def _prove(first, second, command, ask):
    """Start a server cold on `first`, then restore that snapshot on `second` and on `first`.

    `command` holds the arguments of snapfs. `ask(worker)` checks the server's answers, and returns
    something that the cold start left only in memory. Every replica must return the same.
    """
    snapshot, memory = _start_and_ask(first, command, ask, restored=False)
    assert memory
    for worker in (second, first):
        assert _start_and_ask(worker, command, ask, restored=True) == (snapshot, memory)


def _start_and_ask(worker, command, ask, restored):
    verb, *arguments = command
    done = worker.snapfs(verb, "--detach", "--json", *arguments)
    started = json.loads(done.stdout)
    summary = ", ".join(f"{key}={started.get(key)!r}" for key in ("restored", "id", "reason"))
    print(f"On the worker {worker.name}: {summary}\n{done.stderr}")
    try:
        assert started["restored"] == restored and started["id"], f"{worker.name}: {summary}"
        memory = ask(worker)
    finally:
        print(worker.snapfs("logs", started["replica"]).stdout)
    worker.snapfs("stop", started["replica"])
    return started["id"], memory
