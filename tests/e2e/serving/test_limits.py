"""--user, --workdir, --memory and --cpus, at a cold start and in a restore."""

import glob
import json
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest

import snapfs
from snapfs.restore.linux import cgroups, processes
from snapfs.warm import served
from tests.cgroups import limited
from tests.ports import free_port
from tests.restore.runtimes.rootfs import make_rootfs

MIB = 1 << 20
NOBODY = pwd.getpwnam("nobody")
# It holds 40 MiB, and takes 200 more at a signal. Like a Go program, it keeps its CPU quota open.
GROWER = """
import os, signal, threading, time
from snapfs import app
from snapfs.restore.linux import cgroups

names = "cpu.max", "cpu.cfs_quota_us"
paths = [f"{at}/{name}" for at in cgroups.of_process("self") for name in names]
quota = open(next(filter(os.path.exists, paths)))
held = [os.urandom(1 << 20) * 40]
signal.signal(signal.SIGUSR1, lambda *_: held.append(b"x" * (200 << 20)))
threading.Thread(target=time.sleep, args=[9999], daemon=True).start()
app.ready()
time.sleep(9999)
"""
MODEL = """
import os
from snapfs import app

class Model:
    @app.after_restore
    def connect(self):
        self.token = os.environ["TOKEN"]

    @app.method
    def tell(self):
        return [os.getresuid(), os.environ["HOME"], os.environ["LOGNAME"], self.token]
"""


@pytest.fixture
def public():
    """A folder that every user can reach, as `tmp_path` is not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def limits(folders):
    """Return the lowest memory limit and CPU quota of these cgroups, or None for no limit."""
    sizes, quotas = [], []
    for folder in map(Path, folders):
        for name in ("memory.max", "memory.limit_in_bytes", "cpu.max", "cpu.cfs_quota_us"):
            if (folder / name).exists() and (
                word := (folder / name).read_text().split()[0]
            ).isdigit():
                (quotas if name.startswith("cpu") else sizes).append(int(word))
    return min((size for size in sizes if size < 1 << 62), default=None), min(quotas, default=None)


def own_cgroups(pid):
    """Return the cgroups of a replica that hold this process."""
    folders = (folder for mount in cgroups.hierarchies() for folder in cgroups.lineage(mount, pid))
    return [folder for folder in folders if "/snapfs-" in folder]


def test_a_process_has_its_own_limits_in_every_replica(cli, client, write, until):
    write("grower.py", GROWER)
    command = "--ready=app", "--detach", "--", cli.command[0], "grower.py"

    cold = cli.json("run", "job", "--memory=200M", "--cpus=1.5", *command)
    folders = own_cgroups(cold["pid"])
    assert cold["id"] and limits(folders) == (200 * MIB, 150_000)
    assert not own_cgroups(cold["supervisor_pid"])
    client.stop(cold["replica"], grace=0)
    assert not any(map(os.path.exists, folders))

    refusal = cli.fails("run", "job", "--memory=20M", *command, status=None)
    assert "the snapshot needs" in refusal and "--memory allows 20 MiB" in refusal
    assert "cold" not in refusal and not client.ps()

    free = cli.json("run", "job", *command)
    assert (free["restored"], free["id"]) == (True, cold["id"]) and not own_cgroups(free["pid"])
    client.stop(free["replica"], grace=0)

    tight = cli.json("run", "job", "--memory=100M", "--cpus=1", "--ready=exec:true", *command[1:])
    assert (tight["restored"], tight["id"]) == (True, cold["id"])
    folders = own_cgroups(tight["pid"])
    assert limits(folders) == (100 * MIB, 100_000)
    held = [os.readlink(path) for path in glob.glob(f"/proc/{tight['pid']}/fd/*")]
    assert any(os.path.dirname(path) in folders for path in held)
    # The pager copies the pages in, and the kernel charges them to the workload's cgroup.
    names = "memory.current", "memory.usage_in_bytes"
    usage = next(path for at in folders for name in names if (path := Path(at, name)).exists())
    until(lambda: int(usage.read_text()) > 40 * MIB)

    os.kill(tight["pid"], signal.SIGUSR1)
    (row,) = until(lambda: [row for row in client.ps() if row["state"] == "exited"])
    assert row["status"] == 137 and "--memory limit of 100 MiB" in row["reason"]
    assert not any(map(os.path.exists, folders))


def test_stop_removes_the_cgroups_of_a_killed_supervisor(cli, client, until):
    started = cli.json("run", "job", "--memory=50M", "--cpus=1", "--detach", "--", "sleep", "999")
    folders = own_cgroups(started["pid"])
    os.kill(started["supervisor_pid"], signal.SIGKILL)
    until(lambda: processes.started(started["pid"]) is None)
    assert folders and all(map(os.path.exists, folders))
    client.stop(started["replica"])
    assert not any(map(os.path.exists, folders))


def test_a_replica_stays_within_a_lower_limit_of_its_caller(cli):
    with limited(cli, 400) as inside:
        started = inside.json("run", "job", "--memory=1G", "--detach", "--", "sleep", "999")
        lineages = (cgroups.lineage(mount, started["pid"]) for mount in cgroups.hierarchies())
        assert own_cgroups(started["pid"])
        assert limits(folder for folders in lineages for folder in folders)[0] == 400 * MIB


def test_a_cold_start_that_outgrows_its_limit_names_it(cli):
    command = cli.command[0], "-c", "b'x' * (200 << 20)"
    flags = "--memory=32M", "--ready=app", "--detach"
    assert "--memory limit of 32 MiB" in cli.fails("run", "job", *flags, "--", *command)


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_a_container_has_its_user_directory_and_limits(cli, client, tmp_path, runtime):
    script = "echo $(id -u) $(id -G) $HOME $USER $(pwd) > /tmp/who; exec sleep 999"
    (tmp_path / "out").mkdir()
    (tmp_path / "out").chmod(0o777)
    flags = [
        *("--rootfs", make_rootfs(tmp_path / "root"), "--runtime", runtime, "--detach"),
        "--volume=out:/out",
        "--ready=exec:test -s /tmp/who && echo $(cat /tmp/who) $(id -u) >/out/who",
    ]

    def run(*more, call=cli.json, **options):
        return call("run", "web", *flags, *more, "--", "sh", "-c", script, **options)

    for size, cores, is_restored in ((300, 1.5, False), (200, 1, True)):
        started = run("--user=app", "--workdir=/new/place", f"--memory={size}M", f"--cpus={cores}")
        assert started["restored"] == is_restored and started["id"]
        assert (tmp_path / "out/who").read_text() == "1000 1001 50 /home/app app /new/place 1000\n"
        (tmp_path / "out/who").unlink()
        expected = size * MIB, cores * 100_000
        folders = own_cgroups(started["pid"])
        assert limits(folders) == expected
        if runtime == "runc":
            inside = f"/proc/{started['pid']}/root{cgroups.ROOT}"
            assert limits([inside, f"{inside}/memory", f"{inside}/cpu"]) == expected
            seen = status(started["pid"])
            assert seen["Uid"] == ["1000"] * 4 and not int(seen["CapPrm"][0], 16)
        client.stop(started["replica"], grace=0)
        assert not any(map(os.path.exists, folders))

    if runtime == "runc":
        assert "the image has no such group" in run("--user=app:gone", call=cli.fails, status=None)
        assert "start it with a /" in run("--workdir=here", call=cli.fails, status=None)


def test_a_served_class_runs_as_its_user_with_its_hooks(client, public, monkeypatch):
    (public / "model.py").write_text(MODEL)
    # The tests' own Python may lie in a folder that only root can enter, so this uses the system's.
    shutil.copytree(snapfs.__path__[0], public / "snapfs")
    for inside, source in served.server_files().items():
        if "/snapfs/" not in inside:
            subprocess.run(["cp", "-r", source, public], check=True)
    subprocess.run(["chmod", "-R", "a+rX", public], check=True)
    monkeypatch.setattr(served, "sys", SimpleNamespace(executable="/usr/bin/python3"))
    for token, is_restored in (("first", False), ("second", True)):
        port = free_port()
        started = client.serve(
            "model",
            f"{public}/model.py:Model",
            port=port,
            user="nobody",
            env={"TOKEN": token},
            setup_env={"PYTHONPATH": str(public)},
            detach=True,
        )
        assert started["restored"] == is_restored and started["id"]
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/tell", b"") as answer:
            assert json.load(answer) == [[NOBODY.pw_uid] * 3, NOBODY.pw_dir, "nobody", token]
        client.stop(started["replica"], grace=0)


def test_a_process_runs_as_its_user_in_its_directory(cli, client, public):
    (script := public / "job").write_text("echo $HOME $USER > who; exec sleep 999")
    check = "--ready=exec:test -s who && echo $(id -u) ${SECRET-withheld} > checked"
    flags = "--user=nobody", "--workdir", public, "--clean-env", "--detach", check

    def run():
        started = cli.json("run", "job", *flags, "--", "sh", "job", env={"SECRET": "shown"})
        seen = status(started["pid"])
        assert seen["Uid"] == [str(NOBODY.pw_uid)] * 4 and seen["Gid"] == [str(NOBODY.pw_gid)] * 4
        assert list(map(int, seen["Groups"])) == sorted(os.getgrouplist("nobody", NOBODY.pw_gid))
        assert not int(seen["CapPrm"][0], 16) and seen["Seccomp"] == ["2"]
        assert os.readlink(f"/proc/{started['pid']}/cwd") == str(public)
        assert (public / "who").read_text() == f"{NOBODY.pw_dir} nobody\n"
        assert (public / "checked").read_text() == f"{NOBODY.pw_uid} withheld\n"
        client.stop(started["replica"], grace=0)
        return started["restored"]

    assert [run(), run()] == [False, True]
    script.write_text(script.read_text() + " # The fingerprint covers this file.")
    (public / "who").unlink()
    assert not run()


def test_a_check_runs_nothing_from_the_users_directory_as_root(cli, public):
    (planted := public / "setpriv").write_text("#!/bin/sh\n: > ran\n")
    planted.chmod(0o755)
    flags = "--user=nobody", "--workdir", public, "--detach", "--ready=exec:: > checked"
    cli("run", "job", *flags, "--", "sleep", "999", env={"PATH": f".:{os.environ['PATH']}"})
    assert not (public / "ran").exists()
    assert (public / "checked").stat().st_uid == NOBODY.pw_uid


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "no-such-user"}, "this worker has no such user"),
        ({"user": "0:no-such-group"}, "this worker has no such group"),
        ({"workdir": "missing"}, "not a folder on this worker"),
        *(
            ({"user": bad}, "--user can't be")
            for bad in ("", ":", "a:b:c", "-1", "9" * 11, 0, "\0")
        ),
        *(({"workdir": bad}, "--workdir can't be") for bad in ("", "a\0", 3)),
        *(({"memory": bad}, "--memory can't be") for bad in (0, -1, 512, 1 << 70, 1e9, "1G", True)),
        *(({"cpus": bad}, "--cpus can't be") for bad in (0, -1, float("nan"), 1e99, "1", True)),
    ],
)
def test_a_bad_value_is_a_usage_error(client, options, message):
    with pytest.raises(snapfs.UsageError, match=message):
        client.run("job", ["true"], **options)
    assert not client.ps()
