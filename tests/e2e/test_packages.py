"""The wheel, the sdist and a git URL each install outside the checkout and run the main job.

By default each goes into a new environment that borrows this one's dependencies. With
PYTHONS="python3.11 python3.12 python3.13", each of those installs everything from scratch.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

import pytest

from tools import servers

ROOT = Path(__file__).resolve().parents[2]
PYTHONS = os.environ.get("PYTHONS", "").split()
SOURCE = "snapfs", "chunker", "gpu", "restore", "pyproject.toml", "README.md", "LICENSE"
PIP = "-m", "pip", "--quiet", "--disable-pip-version-check"

MAIN_JOB = """
import json, sys, chunker, gpu, restore, snapfs
assert snapfs.__file__.startswith(sys.prefix) and chunker.MINE and gpu.MINE and restore.MINE
client = snapfs.Client()
client.checkpoint("heap", pid=int(sys.argv[1]))
print("stored", flush=True)
input()
print(json.dumps(client.restore("heap")))
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    run("cp", "-a", *SOURCE, ".gitignore", clone, cwd=ROOT)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init", "--quiet"], ["add", "."], [*identity, "commit", "--quiet", "-m", "all"]):
        run("git", *step, cwd=clone)
    run(sys.executable, "-m", "hatchling", "build", cwd=clone)
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{clone}"}


def install(package, python, venv):
    if python:
        run(python, "-m", "venv", venv)
        run(venv / "bin/python", *PIP, "install", package)
        return
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    run(venv / "bin/python", *PIP, "install", *flags, package)


def test_the_wheel_holds_one_name_and_its_types(packages):
    with zipfile.ZipFile(packages["wheel"]) as wheel:
        names = wheel.namelist()
    (other,) = (name for name in names if not name.startswith("snapfs/") and "-info/" not in name)
    assert other.endswith(".data/scripts/snapfs-runc")
    assert {"snapfs/py.typed", "snapfs/gpu/driver.py", "snapfs/chunker/codec.py"} <= set(names)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("python", PYTHONS or [None])
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_restores_from_s3_beside_modules_with_our_names(
    packages, kind, python, bucket, home, tmp_path
):
    install(packages[kind], python, venv := tmp_path / "venv")
    for name in ("chunker", "gpu", "restore"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (port,) = servers.free_ports(1)

    def check():
        with urlopen(f"http://127.0.0.1:{port}/check") as reply:
            return reply.read()

    def start(*command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
        command = venv / "bin/python", *command
        process = stack.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        server = start(ROOT / "tools/workloads/heap_server.py", str(port), "8")
        assert server.stdout.readline() == b"ready\n"
        right = check()
        job = start("-c", MAIN_JOB, str(server.pid))
        assert job.stdout.readline() == b"stored\n"
        server.wait()
        shutil.rmtree(home / "cache")
        started = json.loads(job.communicate(b"\n")[0])
        stack.callback(run, venv / "bin/snapfs", "stop", started["replica"], cwd=tmp_path)
        assert started["restored"]
        assert check() == right
    (point := tmp_path / "mounted").mkdir()
    run(venv / "bin/python", "-m", "snapfs", "mount", "heap", point, "--detach", cwd=tmp_path)
    try:
        assert (point / "memory/inventory.img").read_bytes()
    finally:
        run(venv / "bin/snapfs", "unmount", point)
