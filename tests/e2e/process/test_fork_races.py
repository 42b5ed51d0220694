"""Forks that coincide with another thread's call, an exec, a kill or another process's spawn."""

import subprocess
from pathlib import Path

import pytest

from tests.e2e.process.workloads import restore_unfilled, until


@pytest.fixture
def replica(client, spawn, tmp_path):
    source, program = Path(__file__).with_name("racer.c"), tmp_path / "racer"
    subprocess.run(["gcc", "-O2", "-pthread", source, "-o", program], check=True)
    child = spawn(program, tmp_path)
    until((tmp_path / "ready").exists)
    client.checkpoint("racer", pid=child.pid)
    return restore_unfilled("racer")[0]


def outcome(client, folder, race):
    (folder / "result").touch()
    (folder / "order").write_text(race)
    (folder / "order").rename(folder / "go")
    return until(lambda: (folder / "result").read_text() or client.ps()[0]["reason"])


@pytest.mark.parametrize("race", ["drop", "exec", "kill", "spawn"])
def test_a_fork_that_meets_another_call_gets_the_right_bytes(client, replica, tmp_path, race):
    assert outcome(client, tmp_path, race) == "right"


def test_under_a_debugger_a_flag_set_after_a_fork_spares_that_child(
    client, replica, spawn, tmp_path
):
    tracer = spawn("strace", "-e", "trace=none", "-p", replica["pid"], stderr=subprocess.PIPE)
    assert b"attached" in tracer.stderr.readline()
    assert outcome(client, tmp_path, "wipe") == "right"
