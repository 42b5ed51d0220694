"""Workers that differ keep their own snapshots, and a lasting failure stores only one."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from snapfs.errors import SnapfsError
from snapfs.restore.steps import host
from snapfs.warm import failures, fit

NAP = "--ready=exec:true", "--detach", "--", "sh", "job.sh"


@pytest.fixture
def run_in_group(cli, client, write, tmp_path):
    """Run a job on a worker whose C library is that of its group."""
    write("job.sh", "sleep 999")
    maps = Path("/proc/self/maps").read_text().split()
    library = next(word for word in maps if word.endswith("/libc.so.6"))

    def run(group):
        if not (copy := tmp_path / f"libc-{group}").exists():
            with open(shutil.copy(library, copy), "ab") as file:
                file.write(group.encode())
        script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        worker = "unshare", "--mount", "sh", "-c", script, "sh", copy, library
        done = subprocess.run(
            [*worker, *cli.command, "run", "job", "--json", *NAP], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        started = json.loads(done.stdout)
        client.stop(started["replica"], grace=0)
        return started["restored"], started["id"]

    return run


def test_each_group_of_system_libraries_keeps_its_snapshot(run_in_group, client, write):
    for version in range(2):
        write("job.sh", f"sleep 99{version}")
        cold = [run_in_group(group) for group in "abc"]
        assert [restored for restored, _ in cold] == [False] * 3
        assert [run_in_group(group) for group in "abc"] == [(True, id) for _, id in cold]
        assert {row["id"] for row in client.ls()} == {id for _, id in cold}


def test_each_page_size_keeps_its_snapshot(cli, client, write, monkeypatch):
    write("job.sh", "sleep 999")
    # The supervisor is a fork of this small program, and so believes in the other page size too.
    large = (
        "import sys, snapfs.cli, snapfs.warm.fit as fit, snapfs.restore.steps.host as host\n"
        "fit.PAGE = host.PAGE = 1 << 16\n"
        "import snapfs.launcher; snapfs.launcher._may_fork = lambda: True\n"
        "sys.exit(snapfs.cli.main())"
    )

    def run(*program):
        words = [*program, "run", "job", "--json", *NAP]
        return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)

    groups = cli.command, (sys.executable, "-c", large)
    cold = [run(*group) for group in groups]
    assert "has pages of" in cold[1]["reason"]
    again = [run(*group) for group in groups]
    assert [(one["restored"], one["id"]) for one in again] == [(True, one["id"]) for one in cold]
    with pytest.raises(SnapfsError, match=f"pages of 65536 bytes.*{fit.PAGE}"):
        client.restore("job")
    assert host.describe().page_size == os.sysconf("SC_PAGESIZE")


def test_each_release_of_criu_keeps_its_snapshot(cli, client, write, tmp_path):
    from snapfs.restore.criu import program

    write("job.sh", "sleep 999")
    for release in ("4.7", "4.8"):
        # This CRIU restores only what the same release has dumped.
        write(
            f"criu-{release}",
            f"""\
            #!/bin/sh
            [ "$1" = --version ] && exec echo "Version: {release}"
            images=$(printf '%s\\n' "$@" | sed -n '/^--images-dir$/{{n;p}}')
            [ "$1" = dump ] && echo . >"$images/{release}.img"
            [ -e "$images/{release}.img" ] && exec {program.find()} "$@"
            """,
        )
        os.chmod(f"criu-{release}", 0o755)

    def run(release):
        env = {"SNAPFS_CRIU": str(tmp_path / f"criu-{release}")}
        started = cli.json("run", "job", *NAP, env=env)
        return started["restored"], started["id"], started["reason"]

    cold = [run("4.7"), run("4.8")]
    for _ in range(2):
        assert [run("4.7"), run("4.8")] == [(True, id, None) for _, id, _ in cold]


def test_a_lasting_failure_stores_one_snapshot_a_day(client, write, monkeypatch, caplog):
    write("input", "")
    write("job.sh", "exec 3<input; sleep 999")

    def run():
        with open("input", "a") as file:  # CRIU refuses an open file whose size has changed.
            file.write("more")
        time.sleep(0.05)  # A file that is this much older than the workload is not its own.
        started = client.run("job", ["sh", "job.sh"], ready="exec:true", detach=True)
        assert not started["restored"]
        return started["id"]

    ids = [run() for _ in range(4)]
    assert all(ids[:2]) and ids[2:] == [None, None]
    assert "failed to restore in the same way" in caplog.text
    assert [row["id"] for row in client.ls()] == [ids[1]]
    monkeypatch.setattr(failures, "REMEMBERED_SECONDS", 0)
    assert run()


def test_a_variable_that_the_replica_ignores_is_named(cli, write):
    write("job.sh", "sleep 999")

    def warnings(*flags, **env):
        stderr = cli("run", "job", *flags, *NAP, env=env).stderr
        return [line for line in stderr.splitlines() if "snapshot's environment" in line]

    assert not warnings(LOG_LEVEL="info", OLD="1")
    assert not warnings(LOG_LEVEL="info", OLD="1", SHLVL="9", SSH_TTY="/dev/pts/9")
    (line,) = warnings(LOG_LEVEL="secret", NEW="1")
    assert "LOG_LEVEL, NEW, OLD had no effect" in line and "secret" not in line
    assert not warnings("--env=LOG_LEVEL", LOG_LEVEL="debug", OLD="1")


def test_each_release_of_a_languages_runtime_keeps_its_snapshot(client, tmp_path):
    def run(release):
        (program := tmp_path / "sleep").unlink(missing_ok=True)
        with open(shutil.copy(shutil.which("sleep"), program), "ab") as file:
            file.write(release)
        started = client.run("job", [program, "999"], ready="exec:true", detach=True)
        client.stop(started["replica"], grace=0)
        return started["restored"], started["id"]

    cold = [run(b"1"), run(b"2")]
    assert [run(b"1"), run(b"2")] == [(True, id) for _, id in cold]
