"""A workload that imports `snapfs.app` where the kernel refuses it a memfd."""

import subprocess
import sys

import pytest

# This simulates a seccomp filter that denies memfd_create.
DENY = """
    import os
    def deny(name): raise PermissionError(1, "Operation not permitted")
    os.memfd_create = deny
"""
JOB = """
    import deny, sys, time
    from snapfs import app
    app.after_restore(lambda: print("hook", flush=True))
    if "ready" in sys.argv: app.ready()
    open("up", "w").close()
    if "sleep" in sys.argv: time.sleep(999)
"""
CAUSE = "can't set up its hooks, so it can't be snapshotted: PermissionError"


@pytest.fixture(autouse=True)
def _files(write):
    write("deny.py", DENY)
    write("job.py", JOB)


def test_outside_snapfs_it_works_and_says_so_once():
    done = subprocess.run([sys.executable, "job.py", "ready"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count(CAUSE)) == (0, "hook\n", 1)


def test_run_stores_no_snapshot_when_a_check_says_that_it_is_ready(cli, client):
    words = "run", "job", "--ready=exec:test -e up", "--detach", "--", sys.executable, "job.py"
    assert "could not set up its hooks" in cli.fails(*words, "sleep")
    assert client.ls() == []


def test_under_run_ready_raises(command, client):
    done = command("run", "job", "--", sys.executable, "job.py", "ready", status=1)
    assert "SetupError: process" in done.stderr and done.stdout == ""
    assert client.ls() == []


def test_serve_ends_with_the_cause(serve, write, tmp_path):
    write("sitecustomize.py", "import sys\nif 'snapfs.serving' in sys.orig_argv: import deny")
    assert CAUSE in serve("job.py:app", status=1, env={"PYTHONPATH": str(tmp_path)}).stderr
