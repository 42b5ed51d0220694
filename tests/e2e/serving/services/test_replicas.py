"""`--replicas`, `--restart`, and replacing a service by its `--name`."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from snapfs.restore import registry
from tests.ports import free_port


def test_replicas_share_a_port_and_a_busy_one_is_passed_over(web, until):
    web.start("--replicas", 3)
    answers = [web.who() for _ in range(9)]
    assert len({answer["replica"] for answer in answers}) == len(web.row()["replicas"]) == 3
    assert len({answer["born"] for answer in answers}) == 1

    with ThreadPoolExecutor() as pool, closing(web.connect()) as kept:
        waiting = pool.submit(web.request, "wait", name="slow")
        until(Path("slow.begun").exists)
        others = {web.who(kept)["replica"], *(web.who()["replica"] for _ in range(6))}
        Path("slow.go").touch()
        assert waiting.result()[1]["replica"] not in others

    # Without a policy, a replica that fails stays away, and the service ends with the last one.
    for left in (2, 1):
        assert web.request("leave", status=3)[0] == 502
        until(lambda: len(web.row()["replicas"]) == left)  # noqa: B023
        assert web.who()
    web.request("leave", status=4)
    assert web.reaches("exited")["status"] == 4
    assert web.log().count("leaving") == 3


def test_a_crash_loop_pauses_longer_each_time_and_ends_in_a_503(served, cli):
    served.start("--restart", "on-failure")
    statuses = []
    while 503 not in statuses:
        status, answer = served.request("leave", status=3)
        statuses.append(status)
    assert set(statuses) == {502, 503} and "keeps crashing" in answer["error"]
    pauses = re.findall(r"the next starts in (\S+) s: it exited with status 3", served.log())
    assert pauses == ["0.1", "0.2", "0.4", "0.8", "1.6", "3.2", "6.4"]
    assert "restarting after 7 restarts: it exited with status 3" in cli("ps").stdout


def test_any_killed_process_is_survived_and_a_clean_exit_is_final(served, until):
    served.start("--restart", "on-failure")
    for restarts, find in enumerate((workload_of, supervisor_of, starter_of), 1):
        before = served.who()
        os.kill(find(served), signal.SIGKILL)
        until(lambda: served.row()["restarts"] == restarts)  # noqa: B023
        after = served.who()
        assert (after["born"], after["calls"]) == (before["born"], 1)
        until(lambda: len(served.row()["replicas"]) == 1)
    served.request("leave", status=0)
    assert served.reaches("exited")["status"] == 0


def workload_of(web):
    return web.row()["pid"]


def supervisor_of(web):
    (member,) = web.row()["replicas"]
    return registry.by_id(os.environ["SNAPFS_STATE"], member["replica"]).supervisor[0]


def starter_of(web):
    """It is the only process with this command line that has no entry and no child."""
    entries = registry.every(os.environ["SNAPFS_STATE"])
    known = {entry.supervisor[0] for entry in entries}
    command = psutil.Process(entries[0].supervisor[0]).cmdline()
    alike = (
        one for one in psutil.process_iter(["cmdline", "ppid"]) if one.info["cmdline"] == command
    )
    others = {one.pid: one.info["ppid"] for one in alike}
    (starter,) = (
        pid for pid, parent in others.items() if pid not in known and parent not in others
    )
    return starter


def test_the_replicas_of_a_killed_service_end(served, until, cli, home):
    started = served.start("--replicas", 2, "--name", "web")
    pids = [member["pid"] for member in served.row()["replicas"]]
    os.kill(started["supervisor_pid"], signal.SIGKILL)
    until(lambda: not any(map(psutil.pid_exists, pids)))
    assert served.reaches("failed")["reason"] == "its supervisor was killed"
    again = served.start("--name", "web")
    assert served.row()["replica"] == again["replica"]
    cli("stop", "web")
    assert os.listdir(home / "state" / "replicas") == []


def test_a_new_version_takes_over_while_the_old_one_finishes(web, until, client):
    old = web.start("--name", "web")
    with ThreadPoolExecutor() as pool, closing(web.connect()) as a, closing(web.connect()) as b:
        assert web.who(a)["version"] == "1"
        waiting = pool.submit(web.request, "wait", b, name="slow")
        until(Path("slow.begun").exists)
        sockets = a.sock, b.sock

        starting = pool.submit(web.start, "--name", "web", "--setup-env", "VERSION=2")
        until(lambda: [row["state"] for row in client.ps()] == ["draining", "running"])
        assert web.who(a)["version"] == web.who()["version"] == "2"
        Path("slow.go").touch()
        assert waiting.result()[1]["version"] == "1"
        assert web.who(b)["version"] == "2"
        assert (a.sock, b.sock) == sockets
    until(lambda: [row["replica"] for row in client.ps()] == [starting.result()["replica"]])
    assert not psutil.pid_exists(old["pid"])
    assert starting.result()["replaced"] == old["replica"]

    Path("actions.py").write_text("raise SystemExit('a broken release')")
    assert "a broken release" in web.fails("--name", "web")
    assert web.who()["version"] == "2"
    assert len(client.ps()) == 1


def test_a_new_version_keeps_the_log_and_names_a_port_that_closes(served, cli):
    served.start("--name", "web")
    old_port, served.port = served.port, free_port()
    done = cli(*served.words("-d", "--name", "web", "--setup-env", "VERSION=2"))
    assert f"web no longer listens on 127.0.0.1:{old_port}" in done.stderr
    assert re.findall("this is version (.)", served.log()) == ["1", "2"]


def test_in_the_foreground_a_failed_job_is_run_again_and_its_status_passes(cli, make_web):
    script = "echo out; echo err >&2; test -e again || { touch again; exit 3; }"
    done = cli("run", "job", "--restart", "on-failure", "--", "sh", "-c", script)
    assert (done.stdout, done.stderr.splitlines().count("err")) == ("out\nout\n", 2)
    cli("run", "job", "--name", "job", "--", "sh", "-c", "exit 7", status=7)
    assert cli.json("ps") == []


@pytest.mark.parametrize("how", ["stop", "interrupt"])
def test_a_start_can_be_ended_and_keeps_its_name_until_then(cli, client, until, home, how):
    hanging = "--name=slow", "-p", f"127.0.0.1:{free_port()}:80"
    words = "run", "slow", "-d", *hanging, "--", sys.executable, "-c", "import time; time.sleep(99)"
    with subprocess.Popen([*cli.command, *words], stderr=subprocess.PIPE, text=True) as starting:
        until(lambda: [one for row in client.ps() for one in row["replicas"] if one["pid"]])
        assert "another command is starting slow" in cli.fails(*words)
        if how == "stop":
            cli("stop", "slow")
            assert "stopped while it was starting" in starting.communicate()[1]
        else:
            starting.send_signal(signal.SIGINT)
    assert starting.returncode
    assert os.listdir(home / "state" / "replicas") == []


def test_a_stop_gives_the_whole_grace_that_was_asked_for(cli, client, until):
    script = "trap 'sleep 11; exit 5' TERM; touch trapped; while sleep 0.05; do :; done"
    cli("run", "job", "-d", "--name=job", "--", "sh", "-c", script)
    until(Path("trapped").exists)
    assert client.stop("job", grace=60)["status"] == 5
