"""A small image with Redis in it, and a check that every test leaves the machine as it was."""

import glob
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.restore.runtimes.rootfs import make_rootfs
from tests.waiting import until


def redis(port, *words, netns=None):
    enter = ["nsenter", f"--net={netns}"] if netns else []
    command = [*enter, "redis-cli", "-p", str(port), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


@pytest.fixture(scope="session")
def rootfs(tmp_path_factory):
    return make_rootfs(tmp_path_factory.mktemp("rootfs"), "redis-server", "redis-cli")


@pytest.fixture
def network(tmp_path):
    """Yield a function that makes a network namespace and returns its path."""
    holders = []

    def make():
        command = ["unshare", "--net", "sh", "-c", "echo && exec sleep 600"]
        holders.append(holder := subprocess.Popen(command, stdout=subprocess.PIPE))
        holder.stdout.readline()
        return f"/proc/{holder.pid}/ns/net"

    yield make
    for holder in holders:
        with holder:
            holder.kill()


@pytest.fixture(autouse=True)
def nothing_left(cli, home, monkeypatch):
    """Stops what the test started. No process, mount, cgroup or folder of it may remain."""
    state = str(home / "state")
    monkeypatch.setenv("SNAPFS_RUNC_ROOT", str(home / "runc"))
    before = set(_cgroups())
    yield
    for folder in glob.glob(f"{state}/replicas/*"):
        cli("stop", os.path.basename(folder), "--grace=0")
    until(lambda: not _processes(state))
    assert state not in Path("/proc/self/mountinfo").read_text()
    assert not glob.glob(f"{state}/replicas/*") + glob.glob(f"{state}/checkpoints/*")
    # Other replicas on the host may have made cgroups meanwhile, but those still have processes.
    until(lambda: all(map(_in_use, set(_cgroups()) - before)))


def _cgroups():
    own = Path("/proc/self/cgroup").read_text().splitlines()[-1].split(":", 2)[2]
    folders = {own, os.path.dirname(own), "/pids"}
    return [path for folder in folders for path in glob.glob(f"/sys/fs/cgroup{folder}/snapfs-*")]


def _in_use(cgroup):
    try:
        return bool(Path(cgroup, "cgroup.procs").read_text())
    except OSError:
        return True


def _processes(state):
    """Return the processes that were started with this state folder, or have a mount in it."""
    found = []
    for process in psutil.process_iter(["environ"]):
        try:
            mounts = Path(f"/proc/{process.pid}/mountinfo").read_text()
        except OSError:
            continue
        ours = (process.info["environ"] or {}).get("SNAPFS_STATE") == state
        if state in mounts or (ours and process.ppid() != os.getpid()):
            found.append(process)
    return found
