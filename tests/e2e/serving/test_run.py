"""`snapfs run` for processes on the host."""

import json
import os
import py_compile
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest

import snapfs

JOB = """
    import os, sys
    from snapfs import app

    born = os.urandom(8).hex()
    print("set-up")
    app.ready()
    print(born, os.environ.get("WHO"), sys.stdin.read())
    sys.exit(7)
"""


def test_ready_returns_in_each_replica_with_input_output_and_status(cli, write):
    write("job.py", JOB)

    def run(who):
        words = "run", "job", "--env", f"WHO={who}", "--", sys.executable, "job.py"
        return cli(*words, input=f"to-{who}", status=7).stdout.split()

    setup, born, *first = run("a")
    assert (setup, first) == ("set-up", ["a", "to-a"])
    assert run("b") == [born, "b", "to-b"]


def test_a_program_without_a_snapshot_point_just_runs(cli, client):
    script = 'echo "$@" "$WHO"; exit 3'
    done = cli(
        "run", "job", "--env=WHO=a", "--", "sh", "-c", script, "sh", "--", "--json", status=3
    )
    assert done.stdout == "-- --json a\n"
    assert cli("run", "job", "--", "true").stdout == ""
    assert client.ls() == client.ps() == []


def test_each_command_and_kind_of_worker_keeps_its_own_snapshot(client, monkeypatch):
    def run(seconds, kind):
        monkeypatch.setattr("snapfs.warm.recipe.worker_class", lambda: kind)
        started = client.run("nap", ["sleep", seconds], ready="exec:true", detach=True)
        return started["restored"], started["id"]

    recipes = [("1000", "small"), ("1000", "large"), ("2000", "large")]
    cold = [run(*recipe) for recipe in recipes]
    assert [run(*recipe) for recipe in recipes] == [(True, id) for _, id in cold]
    assert not any(restored for restored, _ in cold)
    client.rm("nap")
    assert not run(*recipes[-1])[0]


def test_a_symlink_that_leads_to_other_code_starts_cold(client, write, tmp_path):
    def run(release):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(release)
        return client.run("job", ["sh", "current/job.sh"], ready="exec:test -e up", detach=True)

    for release in ("one", "two"):
        (tmp_path / release).mkdir()
        write(f"{release}/job.sh", ". current/part.sh; touch up; sleep 999")
        write(f"{release}/part.sh", f"name={release}")
    assert [run("one")["restored"] for _ in range(2)] == [False, True]
    assert "current/part.sh has changed" in run("two")["reason"]


@pytest.fixture
def answer(cli, tmp_path):
    """Run a command whose Python runs `WORD`. Return its word, and whether it was restored."""

    def answer(*command, **env):
        said = f"--setup-env=SAID={tmp_path}/said"
        started = cli.json("run", "job", "--ready=app", said, "--", *command, env=env)
        return (tmp_path / "said").read_text(), started["restored"]

    return answer


WORD = """import lib, os, pathlib
from snapfs import app
app.ready()
pathlib.Path(os.environ["SAID"]).write_text(lib.WORD)
"""


def test_a_program_that_a_script_finds_elsewhere_on_path_starts_cold(answer, write, tmp_path):
    write("job", f"#!/usr/bin/env python\n{WORD}")
    os.chmod("job", 0o755)
    for name in ("one", "two"):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", name], check=True)
        (site,) = tmp_path.glob(f"{name}/lib/*/site-packages")
        (site / "ours.pth").write_text(os.path.dirname(snapfs.__path__[0]))
        (site / "lib.py").write_text(f"WORD = {name!r}")
    path = os.environ["PATH"]
    assert answer("./job", PATH=f"{tmp_path}/one/bin:{path}") == ("one", False)
    assert answer("./job", PATH=f"/unused:{tmp_path}/one/bin:{path}") == ("one", True)
    assert answer("./job", PATH=f"{tmp_path}/two/bin:{path}") == ("two", False)

    # The shebang is now an absolute path, so PATH no longer chooses the interpreter.
    write("job", f"#!{tmp_path}/one/bin/python\n{WORD}")
    assert answer("./job", PATH=f"{tmp_path}/one/bin:{path}") == ("one", False)
    assert answer("./job", PATH=f"{tmp_path}/two/bin:{path}") == ("one", True)


@pytest.mark.parametrize("way", ["cd", "zip", "script"])
def test_code_counts_however_it_was_reached(answer, write, tmp_path, way):
    write("job.py", WORD)
    python = f"exec {sys.executable} -B job.py"
    command = {"cd": f"cd deep/current && {python}", "zip": python, "script": "exec ./inner"}[way]
    env = {"PYTHONPATH": "lib.zip"} if way == "zip" else {}
    for word in ("one", "two"):
        (release := tmp_path / "deep" / word).mkdir(parents=True)
        (release / "job.py").write_text(WORD)
        (release / "lib.py").write_text(f"WORD = {word!r}")
        if way == "cd":
            subprocess.run(["ln", "-sfn", word, "deep/current"], check=True)
        elif way == "zip":
            shutil.make_archive("lib", "zip", release)
        else:
            write("inner", f"#!/bin/sh\nexec {sys.executable} -B {release}/job.py")
            os.chmod("inner", 0o755)
        assert [answer("sh", "-c", command, **env) for _ in "12"] == [(word, False), (word, True)]


@pytest.mark.parametrize("word", ["old", "new"])
def test_bytecode_counts_only_where_python_trusted_it_wrongly(answer, write, word):
    write("job.py", WORD)
    write("lib.py", "WORD = 'old'")
    os.utime("lib.py", (1, 1))
    cached = py_compile.compile("lib.py")
    while os.stat("lib.py").st_ctime_ns <= os.stat(cached).st_ctime_ns:
        write("lib.py", f"WORD = {word!r}")
        os.utime("lib.py", (1, 1))
    # Python trusts the stale bytecode, just as it would without snapfs.
    assert answer(sys.executable, "job.py") == ("old", False)
    os.remove(cached)
    assert answer(sys.executable, "job.py") == (word, word == "old")


def test_ready_waits_for_a_slow_hook_on_the_host(cli, write, tmp_path):
    write("config.toml", '[hooks]\npre-checkpoint = ["sh", "-c", "touch slow; sleep 1.5"]')
    job = """if True:
        import os, time
        from snapfs import app
        app._listener.current.announce_ready()
        while not os.path.exists("slow"): time.sleep(0.01)
        app._listener.READY_TIMEOUT = 0.1
        app.ready()
        print(app.replica_id())
    """
    words = "run", "job", "--", sys.executable, "-c", job
    done = cli(*words, env={"SNAPFS_CONFIG": str(tmp_path / "config.toml")})
    assert f"as replica {done.stdout.strip()} " in done.stderr


def test_a_store_that_is_down_does_not_keep_a_recording_replica(cli, client, link, until):
    words = "run", "job", "--ready=app", "--detach", "--", sys.executable, "-c"
    job = "from snapfs import app; import time; app.ready(); time.sleep(999)"
    cli(*words, job)
    link.inject("stall", None, method="PUT")
    started = cli.json(*words, job, env={"SNAPFS_RETRY_DEADLINE": "1h"})
    assert started["restored"]
    os.kill(started["supervisor_pid"], signal.SIGTERM)
    until(lambda: b"the store took too long" in b"".join(client.logs(started["replica"])))
    until(lambda: "exited" in [row["state"] for row in client.ps()])


def test_with_the_store_down_it_says_that_the_command_runs_on_the_host(cli, bucket, free_port):
    down = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}", "SNAPFS_RETRY_DEADLINE": "0.1s"}
    assert "runs on the host" in cli("run", "job", "--", "true", env=down).stderr
    assert not cli("run", "job", "--runtime=runc", "--", "echo", env=down, status=125).stdout


def test_a_workload_that_criu_cannot_dump_runs_on(cli, client, write):
    write(
        "job.py",
        "import os, time; os.open('/dev/fuse', os.O_RDWR); open('up', 'w'); time.sleep(999)",
    )
    words = "--ready", "exec:test -e up", "--detach", "--json", "--", sys.executable, "job.py"
    done = cli("run", "job", *words)
    assert "no snapshot was stored" in done.stderr and json.loads(done.stdout)["id"] is None
    assert ([row["state"] for row in client.ps()], client.ls()) == (["running"], [])


def test_code_that_is_edited_during_the_start_is_not_stored(cli, client, write, until, tmp_path):
    write("job.sh", "touch up; sleep 999")
    words = [
        *cli.command,
        "run",
        "job",
        "--ready=exec:test -e go",
        "--detach",
        "--",
        "sh",
        "job.sh",
    ]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        until((tmp_path / "up").exists)
        write("job.sh", "touch up; sleep 998")
        write("go", "")
        assert "job.sh changed while the workload was starting" in process.stderr.read()
    assert (process.returncode, client.ls()) == (0, [])


def test_a_signal_reaches_a_workload_that_is_not_ready_yet(cli, client):
    script = "trap 'exit 9' TERM; echo up; sleep 999 & wait"
    words = [*cli.command, "run", "job", "--ready", "exec:false", "--", "sh", "-c", script]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, client.ps(), client.ls()) == (9, [], [])


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (
            ["--detach", "--ready=app", "--", "sh", "-c", "echo oops; exit 4"],
            1,
            "4 before.*\n.*\noops",
        ),
        (["--ready=exec:false", "--ready-timeout=0.1s", "--", "sleep", "999"], 125, "not ready"),
        (["--ready=soon", "--", "true"], 2, "not a ready check"),
        (["--", "/no/such"], 125, "can't run /no/such"),
        (["--rootfs=", "--", "true"], 2, "--rootfs is empty"),
        (["--rootfs=/dev/null", "--", "true"], 2, "read only once"),
        ([], 125, "there is no ref"),
        (["--volume=/tmp:/data", "--", "true"], 125, "give --rootfs"),
    ],
)
def test_a_start_that_fails_says_why_and_leaves_nothing(cli, client, words, status, cause):
    assert re.search(cause, cli.fails("run", "job", *words, status=status))
    assert client.ps() == client.ls() == []


def test_a_check_that_someone_else_answers_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        check = f"tcp:{taken.getsockname()[1]}"
        message = cli.fails("run", "job", "--ready", check, "--detach", "--", "sleep", "999")
    assert "something else already answers" in message


def test_a_ref_of_plain_files_is_not_replaced(cli, client, write):
    write("weights", "1")
    client.publish("job", "weights")
    assert "holds plain files" in cli.fails("run", "job", "--", "true", status=2)


def test_a_mount_that_never_answers_does_not_hang_a_cold_start(cli, tmp_path):
    options = "fd=9,rootmode=40000,user_id=0,group_id=0,default_permissions"
    script = f'mkdir stuck; exec 9<>/dev/fuse; mount -it fuse -o {options} stuck stuck && "$@"'
    words = "run", "job", "--ready=exec:true", "--", "sleep", "1"
    command = ["unshare", "--mount", "timeout", "-sKILL", "60", "sh", "-c", script, "sh"]
    done = subprocess.run([*command, *cli.command, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{tmp_path}/stuck doesn't answer" in done.stderr
