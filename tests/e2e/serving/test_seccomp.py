"""The filter of a cold start, the second start without it, and a container's own profile."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import snapfs
from snapfs.format.ref import Ref
from snapfs.replicas.replay import MAX_KEPT
from snapfs.restore.criu import filters
from snapfs.restore.criu.protobuf import Message
from snapfs.restore.linux import seccomp
from snapfs.warm import recipe
from snapfs.warm.fingerprint.code import identify
from tests.restore.runtimes.rootfs import make_rootfs

# It prints the errno of each call, or 0: io_uring, MPTCP over IPv4 and IPv6, TCP, and mkdir.
PROBE = r"""
#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static int closed(long fd) { return fd < 0 ? errno : close(fd); }

int main(void) {
    char parameters[120] = {0};
    printf("%d", closed(syscall(425, 8, parameters)));
    printf(" %d", closed(socket(AF_INET, SOCK_STREAM, 262)));
    printf(" %d", closed(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 262)));
    printf(" %d", closed(socket(AF_INET, SOCK_STREAM, 6)));
    printf(" %d\n", mkdir("/", 0) ? errno : 0);
}
"""
REFUSED = [errno.ENOSYS, errno.EPROTONOSUPPORT, errno.EPROTONOSUPPORT, 0, errno.EEXIST]
# It runs the probe whenever the file `ask` appears. The loop starts no process until then.
ASKED = "while :; do [ -e {0}/ask ] && probe > {0}/new && rm {0}/ask; done"
IS_FILTERED = "grep -q 'Seccomp:.2' /proc/self/status"


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "probe"
    subprocess.run(["cc", "-x", "c", "-o", path, "-"], input=PROBE, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def unfiltered(probe):
    return numbers(subprocess.check_output([probe], text=True))


@pytest.fixture(scope="module")
def rootfs(tmp_path_factory, probe):
    return make_rootfs(tmp_path_factory.mktemp("root"), str(probe), "grep")


@pytest.fixture(params=["process", "container"])
def place(request, rootfs, probe, tmp_path, monkeypatch):
    """The flags that run a command with the probe on its PATH, and with this test's folder."""
    monkeypatch.setenv("PATH", f"{probe.parent}:{os.environ['PATH']}")
    if request.param == "process":
        return []
    return ["--rootfs", rootfs, f"--volume={tmp_path}:{tmp_path}"]


@pytest.fixture
def asked(cli, client, tmp_path, until):
    """Start a workload, and return whether it was restored and what the probe gets in it."""

    def asked(*flags):
        command = "sh", "-c", ASKED.format(tmp_path)
        started = cli.json("run", "app", "--detach", "--ready=exec:true", *flags, "--", *command)
        (tmp_path / "ask").touch()
        until(lambda: not (tmp_path / "ask").exists())
        if started["restored"]:
            cli("checkpoint", "app:again", "--container", started["replica"], "--leave-running")
        client.stop(started["replica"], grace=0)
        return started["restored"], numbers((tmp_path / "new").read_text())

    return asked


def numbers(text):
    return list(map(int, text.split()))


def test_the_filter_lasts_through_restores_and_unconfined_has_its_own_snapshot(
    asked, place, unfiltered, cli
):
    assert [asked(*place) for _ in range(2)] == [(False, REFUSED), (True, REFUSED)]
    assert asked(*place, "--seccomp=unconfined") == (False, unfiltered)
    again = cli.json("restore", "app:again", "--detach")
    status = Path(f"/proc/{again['pid']}/status").read_text()
    assert "Seccomp_filters:\t1\n" in status and "NoNewPrivs:\t0\n" in status


def test_a_replicas_filter_leaves_speculation_on(client, tmp_path):
    client.run("app", ["sleep", "999"], ready="exec:true", detach=True)
    client.extract("app", tmp_path / "out")
    filters.allow_speculation(str(tmp_path / "out/memory"))
    (stored,) = Message((tmp_path / "out/memory/seccomp.img").read_bytes()[12:]).messages(1)
    assert stored.number(3) & seccomp.FLAG_SPEC_ALLOW


def test_keys_without_a_choice_of_filter_stay_as_they_were_released(monkeypatch):
    monkeypatch.setattr(recipe, "worker_class", lambda: "worker")
    plain = recipe.Recipe(Ref.parse("app"), ["true"])
    assert plain.key("rootfs") == identify(["worker", ["true"], {}, "rootfs", "runc", {}])


def test_a_ready_check_is_not_filtered(cli, place, unfiltered, tmp_path):
    check = f"--ready=exec:probe > {tmp_path}/seen"
    assert cli.json("run", "app", *place, check, "--detach", "--", "sleep", 999)["id"]
    assert numbers((tmp_path / "seen").read_text()) == unfiltered


def test_without_a_snapshot_to_take_there_is_no_filter_and_no_second_start(
    cli, client, rootfs, unfiltered, probe
):
    def run(ref, *flags, program="probe"):
        done = cli("run", ref, *flags, "--", "sh", "-c", f"{program}; exit 3", status=3)
        return numbers(done.stdout)

    assert run("job", program=probe) == unfiltered
    pinned = f"image@{client.publish('image', rootfs=rootfs)['id']}"
    assert run(pinned, "--ready=exec:false") == unfiltered


def test_a_workload_that_needs_what_is_refused_starts_again(cli, place, tmp_path):
    script = f"{IS_FILTERED} && exit 1; touch {tmp_path}/up; exec sleep 999"
    check = f"--ready=exec:test -e {tmp_path}/up"
    done = cli("run", "app", *place, check, "--detach", "--", "sh", "-c", script)
    assert "status 1" in done.stderr and "once more without the filter" in done.stderr
    assert "The cause is unknown, but may be" in done.stderr
    assert [row["replica"] for row in snapfs.Client().ps()] == done.stdout.split()


@pytest.mark.parametrize(
    ("ending", "status", "starts"),
    [("exit 3", 3, 2), ("kill -ABRT $$", 134, 2), ("exit 0", 0, 1), ("kill -KILL $$", 137, 1)],
)
def test_only_a_failure_of_its_own_is_repeated(cli, ending, status, starts):
    script = f"ulimit -c 0; echo started; {ending}"
    done = cli("run", "job", "--ready=app", "--", "sh", "-c", script, status=status)
    assert done.stdout == "started\n" * starts
    assert done.stderr.count("once more") == starts - 1


@pytest.mark.parametrize(
    ("text", "starts"),
    [
        ("# It might call app.ready() one day.", 1),
        ("'It might call app.ready() one day.'", 1),
        ("# from snapfs import app; app.ready()", 1),
        ("from snapfs import app  # But it never calls app.ready().", 1),
        ("from snapfs import app; later = app.ready", 2),
        ("import os, snapfs.app; later = snapfs.app.ready", 2),
    ],
)
def test_without_ready_only_a_script_that_uses_snapfs_is_repeated(cli, write, text, starts):
    write("job.py", f"{text}\nprint('started'); raise SystemExit(1)")
    done = cli("run", "job", "--", sys.executable, "job.py", status=1)
    assert done.stdout == "started\n" * starts


def test_a_job_that_becomes_ready_between_two_tries_is_not_repeated(cli):
    # The check can't pass while the job runs, since the job holds the lock until it exits.
    script = "exec 9>lock; flock 9; touch up; echo charged; exit 3"
    check = "--ready=exec:test -e up && flock -n -s lock true"
    assert cli("run", "job", check, "--", "sh", "-c", script, status=3).stdout == "charged\n"


def test_a_workload_that_fails_on_being_signalled_is_not_repeated(cli):
    script = "trap 'exit 1' TERM; echo started; while :; do sleep 0.05; done"
    command = [*cli.command, "run", "job", "--ready=app", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as caller:
        assert caller.stdout.readline() == "started\n"
        caller.send_signal(signal.SIGTERM)
        assert caller.stdout.read() == ""
    assert caller.returncode == 1


@pytest.mark.parametrize("kind", ["pipe", "file"])
def test_the_second_start_gets_all_of_the_input(cli, tmp_path, kind):
    text = "".join(f"{number}\n" for number in range(100_000))
    (tmp_path / "input").write_text(text)
    script = f"{IS_FILTERED} && head -c 100000 > /dev/null && exit 1; cat"
    with open("input") as file:
        source = {"input": text} if kind == "pipe" else {"stdin": file}
        assert cli("run", "job", "--ready=app", "--", "sh", "-c", script, **source).stdout == text


def test_input_that_was_not_kept_prevents_the_second_start(cli):
    words = "run", "job", "--ready=app", "--", "sh", "-c", "wc -c; exit 1"
    done = cli(*words, input="x" * (MAX_KEPT + 1), status=125)
    assert done.stdout == f"{MAX_KEPT + 1}\n" and "--seccomp unconfined" in done.stderr


def test_a_filter_that_the_kernel_refuses_is_reported():
    # Without CAP_SYS_ADMIN, only a process with no_new_privs may install a filter.
    code = (
        "import os; from snapfs.restore.linux import seccomp; os.setuid(1); seccomp.installer()()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "refuses a seccomp filter (Permission denied)" in done.stderr


def test_a_profile_adds_to_the_filter_and_its_content_chooses_the_snapshot(asked, rootfs, tmp_path):
    def run(number, text=str):
        rule = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": number}
        profile = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}
        (tmp_path / "profile").write_text(text(json.dumps(profile, indent=1)))
        return asked(*flags, "--seccomp=profile")

    flags = "--rootfs", rootfs, f"--volume={tmp_path}:{tmp_path}"
    assert asked(*flags) == (False, REFUSED)
    assert run(errno.EROFS) == (False, [*REFUSED[:4], errno.EROFS])
    from_windows = run(errno.EROFS, lambda text: "\ufeff" + text.replace("\n", "\r\n"))
    assert from_windows == (True, [*REFUSED[:4], errno.EROFS])
    assert run(errno.EPERM) == (False, [*REFUSED[:4], errno.EPERM])


def test_a_profile_that_kills_runc_fails_the_start(cli, write, rootfs):
    write("profile", '{"defaultAction": "SCMP_ACT_KILL"}')
    flags = "--rootfs", rootfs, "--seccomp=profile"
    assert "If the seccomp profile" in cli.fails("run", "app", *flags, "--", "ls", status=125)


def test_a_profile_that_cannot_apply_is_refused(cli, write, rootfs, free_port):
    write("profile", '{"defaultAction": "SCMP_ACT_ALLOW"}')
    write("bad", '{"defaultAction": "allow"}')
    for flags, cause in (
        (["--seccomp=profile"], "is for a container"),
        (["--seccomp=profile", "--rootfs", rootfs, "--runtime=runsc"], "gVisor takes no"),
        (["--seccomp=missing"], "No such file"),
        (["--seccomp=/dev/zero"], "over the limit"),
        (["--seccomp=bad"], "$.defaultAction"),
    ):
        assert cause in cli.fails("run", "app", *flags, "--", "true", status=2)
    write("model.py", "")
    words = "serve", "app", "model.py:Model", "--port", free_port(), "--seccomp=profile"
    assert "is for a container" in cli.fails(*words, status=2)
