"""What a supervisor accepts from its caller, and how it can be stopped."""

import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from snapfs import SnapfsError, UsageError, protocol
from snapfs.replicas.watcher import TICK
from tests.e2e.process.workloads import filled, until


class Text(str):
    """Parsers of settings files, and numpy, return subclasses of the plain types."""

    __slots__ = ()


class Number(float):
    pass


def test_arguments_need_not_have_their_exact_types(client, stored, tmp_path):
    trace = tmp_path / "trace.json"
    client.restore(
        Text("heap"),
        detach=1,
        eager=None,
        gpus=False,
        env={Text("A"): Text("b")},
        ready_timeout=None,
        trace=os.fsencode(trace),
    )
    assert stored.get("/ping") == ""
    until(trace.exists)
    assert client.stop("heap", grace=Number(5))["status"] == 128 + signal.SIGTERM


def test_none_stands_for_the_default_number_of_seconds(client):
    started = client.run("idle", ["sleep", "60"], detach=True, ready_timeout=None, gpus=False)
    with pytest.raises(UsageError, match="grace is a number of seconds"):
        client.stop(started["replica"], grace="1s")
    assert client.stop(started["replica"], grace=None)["status"] == 128 + signal.SIGTERM


def test_an_argument_of_a_useless_type_is_named(client, stored):
    with pytest.raises(UsageError, match=r"wrong type.*gpus"):
        client.restore("heap", gpus=[0])
    assert client.ps() == []


def test_a_restore_works_from_a_deleted_folder(client, stored, tmp_path, monkeypatch):
    (folder := tmp_path / "deleted").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    client.restore("heap", trace="../trace.json")
    assert stored.get("/ping") == ""
    until((tmp_path / "trace.json").exists)


def test_a_signal_stops_the_replica_whichever_thread_receives_it(client, stored):
    pid = client.restore("heap")["supervisor_pid"]
    until(lambda: filled(client))
    time.sleep(2 * TICK)  # The main thread has nothing left to do by now.
    other = min(thread.id for thread in psutil.Process(pid).threads() if thread.id != pid)
    assert ctypes.CDLL(None).tgkill(pid, other, signal.SIGTERM) == 0
    until(lambda: client.ps()[0]["status"] == 128 + signal.SIGTERM)


def test_stop_leaves_a_replica_that_speaks_another_protocol(client, stored, monkeypatch):
    client.restore("heap")
    with monkeypatch.context() as patch, pytest.raises(SnapfsError, match="protocol version"):
        patch.setattr(protocol, "VERSION", protocol.VERSION + 1)
        client.stop("heap")
    assert stored.get("/ping") == ""


def test_a_refused_checkpoint_does_not_end_the_recording(client, stored, tmp_path):
    asked, passed = tmp_path / "asked", tmp_path / "passed"
    check = f"exec:touch {asked}; test -e {passed}"
    with ThreadPoolExecutor() as pool:
        restore = pool.submit(client.restore, "heap", record=True, ready=check)
        try:
            until(asked.exists)
            with pytest.raises(SnapfsError, match="still starting"):
                client.checkpoint("again", container=client.ps()[0]["replica"])
            with pytest.raises(SnapfsError, match="no working set"):
                client.prefetch("heap", hot=True)
        finally:
            passed.touch()
        restore.result()
    client.prefetch("heap", hot=True)
