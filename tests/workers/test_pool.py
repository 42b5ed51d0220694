import os
import signal
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from snapfs import settings
from snapfs.errors import UnavailableError
from snapfs.repository import Repository
from snapfs.telemetry import trace
from snapfs.workers.arena import UNIT, Arena
from snapfs.workers.job import Context, NoWorker
from snapfs.workers.pool import Workers
from tests.e2e.process.workloads import gone
from tests.waiting import until
from tests.workers import jobs

ORPHANING = """
import os, psutil
from tests.workers.test_pool import pool
workers = pool()
workers.start(wait=True)
print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
os.kill(os.getpid(), 9)
"""


def pool(count=2):
    return Workers(Repository.open(settings.load(workers=count)), [jobs.__name__], 8 * UNIT)


def run(workers, job, *arguments):
    """Offer a job, and do it here if no worker has, as callers do."""
    with suppress(NoWorker):
        return workers.offer(job, *arguments)
    return job(Context(None, memoryview(b""), (), None, 0), *arguments)


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


@pytest.fixture
def workers():
    before, fds = descendants(), psutil.Process().num_fds()
    with closing(pool()) as started:
        started.start(wait=True)
        yield started
    assert descendants() <= before
    assert psutil.Process().num_fds() <= fds + 2  # The arena's are closed with its last lease.


def test_a_job_runs_here_until_workers_are_started():
    with closing(pool()) as workers:
        assert run(workers, jobs.who) == os.getpid()
        workers.start(wait=True)
        assert run(workers, jobs.who) in descendants()


def test_bytes_reports_counters_and_descriptors_cross(workers, tmp_path):
    lease, reports, before = workers.arena.lease(UNIT + 5), [], trace.counters()["filled_bytes"]
    workers.offer(
        jobs.fill, workers.arena.offset(lease), len(lease), b"x", on_report=reports.append
    )
    assert (lease, reports) == (b"x" * (UNIT + 5), ["filled"])
    assert trace.counters()["filled_bytes"] == before + UNIT + 5
    with open(tmp_path / "file", "wb") as file:
        assert workers.offer(jobs.write, bytes(1 << 20), fds=[file.fileno()]) == 1 << 20
    assert (tmp_path / "file").read_bytes() == bytes(1 << 20)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_dies_or_stalls_costs_a_retry_and_is_replaced(monkeypatch, number):
    monkeypatch.setenv("SNAPFS_STALL_SECONDS", "1")
    with closing(pool(1)) as workers:
        workers.start(wait=True)
        first = workers.offer(jobs.who)
        assert run(workers, jobs.signal_worker, number) == "repeated"
        until(lambda: run(workers, jobs.who) not in (first, os.getpid()))


def test_an_error_comes_from_this_process_but_an_outage_is_not_waited_for_twice(workers):
    with pytest.raises(KeyError, match="in number 0"):
        run(workers, jobs.fail, False)
    with pytest.raises(UnavailableError, match=r"in number [12]"):
        run(workers, jobs.fail, True)


def test_idle_workers_end_and_can_be_started_again(workers):
    first = workers.offer(jobs.who)
    workers.trim()
    until(lambda: not psutil.pid_exists(first))
    until(lambda: workers.start() or run(workers, jobs.who) != os.getpid())


def test_without_an_interpreter_threads_do_the_work(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/missing")
    with closing(pool()) as workers:
        workers.start(wait=True)
        assert run(workers, jobs.who) == os.getpid()


def test_workers_end_with_a_killed_caller():
    output = subprocess.run([sys.executable, "-c", ORPHANING], capture_output=True).stdout
    pids = [int(pid) for pid in output.split()]
    assert len(pids) == 3
    until(lambda: all(map(gone, pids)))


def test_a_range_is_reused_only_once_no_slice_of_its_lease_is_left():
    arena = Arena(4 * UNIT)
    lease = arena.lease(3 * UNIT)
    lease[UNIT : UNIT + 4] = b"kept"
    kept = lease[UNIT : UNIT + 4]
    del lease
    arena.trim()
    assert arena.lease(2 * UNIT) is None
    assert (kept, arena.offset(kept), arena.offset(b"kept")) == (b"kept", UNIT, None)
    del kept
    assert arena.offset(arena.lease(4 * UNIT)) == 0
