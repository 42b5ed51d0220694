"""Threads that change their mappings at random while their pages are still arriving."""

import subprocess
import time
from contextlib import suppress

import pytest

from snapfs.errors import SnapfsError
from snapfs.replicas import control
from tests.e2e.process.workloads import filled, restore_unfilled
from tools.memory_calls import STYLES, MemoryCalls, is_right

# The threads make their calls for this many seconds before the background fill may start.
HEAD_START = 0.5


@pytest.fixture
def calls(client, tmp_path):
    program = MemoryCalls(tmp_path)
    with program.ready() as pid:
        client.checkpoint("calls", pid=pid)
    return program


@pytest.mark.timeout(600)
def test_random_memory_calls_of_many_threads_never_meet_a_wrong_byte(client, calls):
    for seed, style in enumerate(STYLES * 2):
        calls.begin(seed, style)
        started, entry = restore_unfilled("calls")
        time.sleep(HEAD_START)
        with suppress(SnapfsError):  # If the replica has been ended, the outcome says why.
            control.ask(entry, "fill")  # The fill must finish even though the threads never pause.
        outcome = calls.outcome(client, started["replica"])
        assert is_right(style, outcome), (seed, style, outcome)
        client.stop("calls", grace=0)


def test_threads_that_a_debugger_keeps_from_being_held_meet_no_wrong_byte(client, calls, spawn):
    started, _ = restore_unfilled("calls")
    tracer = spawn("strace", "-f", "-e", "trace=none", "-p", started["pid"], stderr=subprocess.PIPE)
    assert b"attached" in tracer.stderr.readline()
    assert not filled(client)
    calls.begin(1, "moves")
    time.sleep(2 * HEAD_START)
    outcome = calls.outcome(client, started["replica"])
    assert outcome.startswith("ok ") or "restore this workload with --eager" in outcome
