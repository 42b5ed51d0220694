"""`snapfs exec` in a process, a runc container and a gVisor sandbox, with pipes and a terminal."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import snapfs
from tests.restore.runtimes.rootfs import make_rootfs
from tests.waiting import until

RUNTIMES = ["criu", "runc", "runsc"]
SHELL = "env", "PS1=ready> ", "bash", "--norc"


@pytest.fixture(scope="module")
def rootfs(tmp_path_factory):
    return make_rootfs(tmp_path_factory.mktemp("rootfs"), "bash", "env", "stty")


@pytest.fixture
def start(rootfs):
    """Return a function that starts a replica of the ref "app" in /tmp, and returns its pid."""

    def start(runtime, *command, **more):
        image = {} if runtime == "criu" else {"rootfs": rootfs, "runtime": runtime}
        options = {"setup_env": {"GREETING": "good day"}, "workdir": "/tmp", "detach": True} | image
        return snapfs.Client().run("app", command or ["sleep", "600"], **options, **more)["pid"]

    return start


class Screen:
    """The user's side of a terminal in which `snapfs exec` runs."""

    def __init__(self, master, slave):
        self.master, self.slave, self._unread = master, slave, b""

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, text):
        while text.encode() not in self._unread:
            assert select.select([self.master], [], [], 20)[0], (text, self._unread)
            self._unread += os.read(self.master, 4096)
        self._unread = self._unread.partition(text.encode())[2]

    def type(self, keys, *answers):
        os.write(self.master, keys.encode())
        for answer in answers:
            self.expect(answer)


@contextmanager
def in_terminal(cli, *arguments):
    """Run `snapfs exec`, and check that it leaves the terminal's mode as it was."""
    master, slave = os.openpty()
    with open(master), open(slave):
        screen, mode = Screen(master, slave), termios.tcgetattr(slave)
        screen.resize(31, 97)
        command = ["setsid", "--ctty", *cli.command, "exec", *arguments]
        with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave) as process:
            try:
                yield screen, process
            finally:
                process.kill()
        assert termios.tcgetattr(slave) == mode


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_pipes_options_and_statuses(cli, start, runtime, tmp_path):
    start(runtime)
    script = 'cat; echo "$GREETING" "$PWD" "$@"; echo oops >&2; exit 3'
    done = cli("exec", "app", "--", "sh", "-c", script, "sh", "--", "-t", input="in\n", status=3)
    assert (done.stdout, done.stderr) == ("in\ngood day /tmp -- -t\n", "oops\n")

    flags = "-e", "A=$b 'c'", "app", "-u", "1000:50", "-w", "/etc"
    script = 'echo "$A" $PWD $(id -u) $(id -G)'
    assert cli("exec", *flags, "--", "sh", "-c", script).stdout == "$b 'c' /etc 1000 50\n"

    with open(tmp_path / "out", "wb", 0) as file:
        file.write(b"before ")
        subprocess.run([*cli.command, "exec", "app", "cat"], input=b"after", stdout=file)
    assert (tmp_path / "out").read_text() == "before after"
    assert "typed" in cli("exec", "-t", "app", "cat", input="typed").stdout

    assert "absent" in cli.fails("exec", "app", "absent", status=127)
    assert "/etc/passwd" in cli.fails("exec", "app", "/etc/passwd", status=126)
    assert "/absent" in cli.fails("exec", "-w", "/absent", "app", "ls", status=125)
    assert "no such user" in cli.fails("exec", "-u", "absent", "app", "ls", status=125)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_shell_in_a_restored_replica_has_job_control(cli, start, runtime):
    pid = start(runtime)
    replica = snapfs.Client().ps()[0]["replica"]
    cli("checkpoint", "warm", "--container", replica)
    assert snapfs.Client().restore("warm")["pid"] != pid
    job = "sh -c 'echo $((6 * 7))nd; exec sleep 600'\r"
    with in_terminal(cli, "-it", "warm", "--", *SHELL) as (screen, process):
        screen.expect("ready> ")
        screen.type("stty size\r", "31 97", "ready> ")
        screen.resize(40, 120)
        screen.type("until [[ $(stty size) = 40* ]]; do :; done; stty size\r", "40 120", "ready> ")
        screen.type(job, "42nd")
        screen.type("\x03", "ready> ")
        screen.type("echo status $?\r", "status 130", "ready> ")
        screen.type(job, "42nd")
        screen.type("\x1a", "Stopped", "ready> ")
        screen.type("kill -9 %1; exec sh -c 'exit 7'\r")
        assert process.wait(20) == 7


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_signals_reach_it_and_it_ends_with_the_replica(cli, start, runtime):
    def running(script):
        script += "; sleep 600 >/dev/null 2>&1 & echo; wait"
        command = [*cli.command, "exec", "app", "sh", "-c", script]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        assert process.stdout.readline() == b"\n"
        return process

    start(runtime)
    with running("trap 'exit 9' TERM") as process:
        process.terminate()
        assert process.wait(20) == 9
    with running(":") as suspended, in_terminal(cli, "app", *SHELL) as (screen, process):
        screen.expect("ready> ")
        suspended.send_signal(signal.SIGSTOP)
        try:
            assert not cli("stop", "app", "--grace=0").stderr
        finally:
            suspended.send_signal(signal.SIGCONT)
        assert (process.wait(20), suspended.wait(20)) == (137, 137)


def test_it_is_where_and_who_the_process_is(cli, start, capfd):
    drop = "setpriv", "--reuid=1234", "--regid=56", "--groups=7,8", "--no-new-privs"
    pid = start("criu", *drop, "env", "LD_PRELOAD=/absent.so", "sleep", "600")
    until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    script = (
        "cd /proc/{}; readlink ns/pid ns/mnt ns/net ns/ipc; cat cgroup; "
        "grep -E '^(Uid|Gid|Groups|CapEff|NoNewPrivs)' status"
    )
    expected = subprocess.check_output(["sh", "-c", script.format(pid)], text=True)
    capfd.readouterr()
    assert snapfs.Client().exec("app", ["sh", "-c", script.format("self")])["status"] == 0
    assert capfd.readouterr().out == expected
    # The loader complains once in setsid and once in the command, which both run as the user.
    assert cli("exec", "app", "true").stderr.count("/absent.so") == 2


@pytest.mark.parametrize("runtime", ["criu", "runc"])
def test_another_user_gets_no_variable_that_the_workload_chose(cli, start, runtime):
    pid = start(runtime, "env", "CHOSEN=yes", "sleep", "600", user="1000")
    until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    for flags, expected in (((), "yes"), (("-u", "1000:50"), "yes"), (("-u", "0"), "no")):
        said = cli("exec", *flags, "app", "sh", "-c", "echo ${CHOSEN-no}")
        assert said.stdout == f"{expected}\n"


def test_a_workload_in_a_setuid_program_does_not_make_the_command_root(cli, start):
    pid = start("criu", "setpriv", "--ruid=1234", "--rgid=56", "--clear-groups", "sleep", "600")
    until(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    assert cli("exec", "app", "sh", "-c", "echo $(id -u) $(id -G)").stdout == "1234 56\n"


def test_the_environment_is_read_from_memory_that_has_not_arrived(cli, start, monkeypatch):
    monkeypatch.setenv("LONG", "x" * 100_000)
    cli("checkpoint", "warm", "--pid", start("criu"))
    snapfs.Client().restore("warm")
    monkeypatch.delenv("LONG")
    assert cli("exec", "warm", "sh", "-c", "echo ${#LONG} $GREETING").stdout == "100000 good day\n"


def test_a_stopped_command_does_not_hold_up_the_replicas_end(cli, start):
    start("criu")
    with in_terminal(cli, "app", "sh", "-c", "echo here; kill -STOP $$") as (screen, process):
        screen.expect("here")
        (nsenter,) = psutil.Process(process.pid).children()
        until(lambda: nsenter.status() == psutil.STATUS_STOPPED)
        cli("stop", "app", "--grace=0")
        assert process.wait(20) == 137


def test_bad_calls_are_explained(cli):
    assert "there is no replica app" in cli.fails("exec", "app", "--", "ls", status=125)
    assert "give the command" in cli.fails("exec", "app", status=125)
    # The kernel takes this id for "unchanged", which would leave the command root.
    assert "--user can't be" in cli.fails("exec", "-u", 2**32 - 1, "app", "id", status=125)
    for user in (0, ""):
        with pytest.raises(snapfs.UsageError, match="--user can't be"):
            snapfs.Client().exec("app", ["id"], user=user)
    with pytest.raises(snapfs.UsageError, match="NUL"):
        snapfs.Client().exec("app", ["a\0b"])
