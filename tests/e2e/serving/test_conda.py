"""conda-forge's Python, which is built for an old C library, as the worker's and the workload's."""

import importlib
import json
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.conftest import Cli
from tests.restore.runtimes.conftest import redis
from tests.restore.runtimes.rootfs import make_rootfs

ROOT = Path(__file__).resolve().parents[3]
CONDA = ROOT / ".tools" / f"python{sysconfig.get_python_version()}" / "bin/python"
MODULES = (
    "errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "stat", "termios",
    "time",
)  # fmt: skip
JOB = """
    import json, multiprocessing, os, random
    from snapfs import app

    def report(): return app.replica_id(), random.random()

    born, events = os.urandom(8).hex(), []
    app.before_snapshot(lambda: events.append("before"))
    app.after_restore(lambda: events.append(app.replica_id()))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(report)
        app.ready()
        print(json.dumps([born, events, report(), pool.apply(report)]))
"""
MODEL = """
    import os, sys
    from snapfs import app

    class Model:
        born = os.urandom(8).hex()

        @app.after_restore
        def connect(self): self.replica = app.replica_id()

        @app.method
        def who(self): return self.born, self.replica, sys.base_prefix
"""


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """A virtual environment of conda's Python that borrows the packages of this one."""
    if not (CONDA.exists() or os.environ.get("CI")):
        pytest.skip("needs conda-forge's Python, which tools/setup installs with micromamba")
    folder = tmp_path_factory.mktemp("conda")
    subprocess.run([CONDA, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/python3.*/site-packages")
    borrow = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    (site / "borrowed.pth").write_text(borrow)
    return str(folder / "bin/python")


@pytest.fixture
def cli(python):
    """The command line on conda's Python. The fixtures `command` and `serve` use it too."""
    cli = Cli()
    cli.command = python, "-m", "snapfs"
    return cli


def test_this_build_lacks_functions_and_the_source_names_none_of_them(python):
    script = f"for m in {MODULES}: print(*(m + '.' + name for name in dir(__import__(m))))"
    theirs = set(subprocess.check_output([python, "-c", script], text=True).split())
    known = {"os.memfd_create", "os.pidfd_open", "os.P_PIDFD", "signal.pidfd_send_signal"}
    assert not known & theirs
    ours = {
        f"{module}.{name}" for module in MODULES for name in dir(importlib.import_module(module))
    }
    files = [
        p for top in ("snapfs", "restore", "gpu", "chunker") for p in ROOT.glob(f"{top}/**/*.py")
    ]
    named = {name for path in files for name in re.findall(r"\b\w+\.\w+", path.read_text())}
    assert "os.fork" in named
    assert not named & (ours - theirs)


def test_hooks_run_and_all_processes_are_reseeded_where_only_the_workload_uses_it(python, write):
    write("job.py", JOB)
    runs = [Cli()("run", "job", "--ready=app", "--", python, "job.py") for _ in range(3)]
    born, events, parents, children = zip(*(json.loads(run.stdout) for run in runs), strict=True)
    assert len(set(born)) == 1
    for run, seen, parent, child in zip(runs, events, parents, children, strict=True):
        assert seen == ["before", parent[0]] and child[0] == parent[0] and child[0] in run.stderr
    assert len({number for _, number in parents + children}) == 6


def test_serve_checkpoint_restore_and_stop(cli, serve, write, free_port, tmp_path, monkeypatch):
    write("config.toml", '[hooks]\npost-restore = ["true"]')
    monkeypatch.setenv("SNAPFS_CONFIG", str(tmp_path / "config.toml"))
    write("model.py", MODEL)
    cold = serve("model.py:Model")
    born = cold.call("who")[0]
    warm = serve("model.py:Model")
    assert warm.call("who") == [born, warm["replica"], str(CONDA.resolve().parent.parent)]
    cli("stop", cold["replica"])

    cli("checkpoint", "again", "--container", warm["replica"])
    env = f"SNAPFS_PORT={warm.port}", "SNAPFS_HOST=127.0.0.1", "SNAPFS_MAX_BODY=1000"
    again = cli.json("restore", "again", "--detach", *(f"--env={value}" for value in env))
    assert warm.call("who")[:2] == [born, again["replica"]]


def test_doctor_mounts_and_restores(cli):
    found = {row["check"]: row["status"] for row in cli.json("doctor")}
    assert found["mount"] == found["replica"] == "ok"


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_a_container_is_restored_and_reached(cli, free_port, tmp_path, runtime):
    """Under gVisor, connections pass through a copy of the worker's Python."""
    root, port = make_rootfs(tmp_path / "root", "redis-server"), free_port()
    flags = "--rootfs", root, "--runtime", runtime, f"--ready=tcp:{port}", "--detach"
    for restored in (False, True):
        started = cli.json("run", "db", *flags, "--", "redis-server", "--port", port)
        assert (started["restored"], redis(port, "ping")) == (restored, "PONG")
        cli("stop", started["replica"], "--grace=0")
