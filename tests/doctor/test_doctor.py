import os
import random
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

import snapfs
from snapfs import settings
from snapfs.doctor import store, trial
from snapfs.restore.criu import program as criu


def by_check(findings):
    return {found["check"]: found for found in findings}


def test_this_worker_is_fit_and_nothing_is_left(cli, home):
    found = by_check(cli.json("doctor", "--cache-size=1M"))
    for check in (
        "fuse",
        "root",
        "userfaultfd",
        "criu",
        "runc",
        "runsc",
        "uplink",
        "cache",
        "store",
    ):
        assert found[check]["status"] == "ok", found[check]
    assert found["mount"]["status"] == found["replica"]["status"] == "ok", found
    assert not os.listdir(home)


def test_a_python_on_which_the_commands_fail_is_a_problem(cli, home, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; del os.pipe2")
    found = by_check(cli.json("doctor", env={"PYTHONPATH": str(tmp_path)}, status=1))
    problems = {check for check in found if found[check]["status"] == "problem"}
    assert problems == {"mount", "replica"}
    assert "`snapfs mount` failed" in found["mount"]["detail"]
    assert not os.listdir(home)


def test_a_criu_that_passes_its_own_check_but_cannot_dump_is_a_problem(tmp_path, monkeypatch):
    script = f'#!/bin/sh\ncase "$*" in dump*|*" dump "*) exit 1;; esac\nexec {criu.find()} "$@"'
    (tmp_path / "criu").write_text(script)
    (tmp_path / "criu").chmod(0o755)
    monkeypatch.setenv("SNAPFS_CRIU", str(tmp_path / "criu"))
    found = trial.replica(str(tmp_path))
    assert found["status"] == "problem" and "no snapshot was stored" in found["detail"]


def test_each_problem_comes_with_its_fix(cli, tmp_path):
    (old := tmp_path / "criu").write_text("#!/bin/sh\necho Version: 3.17.1")
    old.chmod(0o755)
    env = {"SNAPFS_CRIU": str(old), "SNAPFS_CACHE": "/proc/cache", "SNAPFS_STORE": "ftp://x"}
    found = by_check(cli.json("doctor", env=env | {"SNAPFS_RUNC": "/no/runc"}, status=1))
    problems = {check for check in found if found[check]["status"] == "problem"}
    assert problems == {"criu", "runc", "cache", "store"}
    assert found["replica"]["status"] == "absent"
    assert "too old" in found["criu"]["detail"]
    assert all(found[check]["fix"] for check in problems)


def test_a_machine_without_fuse_is_told_so_by_doctor_and_by_mount(cli, tmp_path):
    snapfs.Client().publish("tree", tmp_path)
    script = 'mount -t tmpfs none /dev; mknod /dev/null c 1 3; "$@" doctor; "$@" mount tree "$0"'
    command = ["unshare", "--mount", "sh", "-c", script, tmp_path, *cli.command]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "modprobe fuse" in done.stdout and "modprobe fuse" in done.stderr


def test_a_store_is_measured(link, bucket, tmp_path):
    (tmp_path / "file").write_bytes(random.Random(1).randbytes(store.ENOUGH))
    snapfs.Client().publish("tree", tmp_path)
    link.shape(delay=0.11, total_rate=40e6)
    link.inject("deny", None, method="PUT")
    found = by_check(store.check(settings.load(bucket), None))
    assert [item["status"] for item in found.values()] == ["warning"] * 3 + ["absent"] * 3
    assert "AccessDenied" in found["store"]["detail"]
    assert float(found["latency"]["detail"].split()[0]) >= 110


@pytest.mark.minio
def test_wrong_credentials_are_a_problem(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the secret")
    (found,) = store.check(settings.load(bucket), None)
    assert found["status"] == "problem" and found["fix"]


@contextmanager
def workload(setup, **options):
    code = f"import ctypes, os, socket, struct, time\nlibc = ctypes.CDLL(None)\n{setup}\n"
    command = [sys.executable, "-S", "-c", f"{code}print(flush=True); time.sleep(600)"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **streams, **options) as process:
        try:
            assert process.stdout.readline()
            yield process.pid
        finally:
            os.killpg(process.pid, signal.SIGKILL)


NESTED = """
done, tell = os.pipe()
if not os.fork():
    assert libc.unshare({}) == 0
    os.write(tell, b"."), time.sleep(600)
os.read(done, 1)
"""
URING = "ring = libc.syscall(425, 1, bytes(120)); assert ring > 0"
PERF = "struct.pack('IIQ', 1, 128, 0).ljust(128, bytes(1))"
OBSTACLES = {
    "on io_uring": URING,
    "maps io_uring": f"{URING}; libc.mmap(None, 4096, 3, 1, ring, 0); os.close(ring)",
    "protocol MPTCP": "it = socket.socket(proto=262)",
    "protocol XDP": "it = socket.socket(44, socket.SOCK_RAW)",
    "unread messages": "it = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW); "
    "it.send(struct.pack('IHHII16x', 32, 18, 0x301, 1, 0))",
    "another network namespace": "home = os.open('/proc/self/ns/net', 0); libc.unshare(1 << 30); "
    "it = socket.socket(socket.AF_UNIX); libc.setns(home, 0); os.close(home)",
    "userfaultfd": "assert libc.syscall(323, 0) > 0",
    "perf_event": f"assert libc.syscall(298, {PERF}, 0, -1, -1, 0) > 0",
    "the device /dev/fuse": "os.open('/dev/fuse', os.O_RDWR)",
    "message queue /q": "assert libc.unshare(1 << 27) == 0; libc.mq_open(b'/q', 0o102, 0, None)",
    "a pidfd of process": "assert libc.syscall(434, os.getppid(), 0) > 0",
    "traced by": "assert libc.ptrace(0, 0, 0, 0) == 0",
    "another uts namespace": NESTED.format(1 << 26),
    "another net namespace": NESTED.format(1 << 30),
    "a user namespace": "assert libc.unshare(1 << 28) == 0",
}


@pytest.mark.parametrize("problem", OBSTACLES)
def test_doctor_and_checkpoint_give_the_same_cause_and_way_out(cli, problem):
    with workload(OBSTACLES[problem]) as pid:
        (found,) = snapfs.Client().doctor(pid=pid)
        assert found["status"] == "problem" and problem in found["detail"]
        said = cli.fails("checkpoint", "it", "--pid", pid)
    assert found["detail"] in said and found["fix"] in said


@pytest.mark.parametrize("use", ["", "libc.mmap(None, 1, 1, 1, fd, 0); os.close(fd)"])
def test_a_file_that_has_lost_its_name_is_named(cli, tmp_path, use):
    (tmp_path / "old").write_text("data")
    setup = f"fd = os.open('old', 0); os.link('old', 'new'); os.unlink('old'); {use}"
    with workload(setup, cwd=tmp_path) as pid:
        (found,) = snapfs.Client().doctor(pid=pid)
        assert found["status"] == "problem" and f"{tmp_path}/old, which" in found["detail"]
        said = cli.fails("checkpoint", "it", "--pid", pid)
    assert found["detail"] in said and found["fix"] in said
    assert os.listdir(tmp_path) == ["new"]


def test_what_a_checkpoint_can_take_is_no_problem(cli):
    setup = """
pair = socket.socketpair(); os.eventfd(0); libc.inotify_add_watch(libc.inotify_init(), b"/usr", 2)
assert libc.unshare(1 << 27) == 0; libc.shmat(libc.shmget(0, 4096, 0o600), None, 0)
assert libc.syscall(434, os.getpid(), 0) > 0
os.open("/tmp", os.O_TMPFILE | os.O_RDWR); libc.memfd_create(b"it", 0)
"""
    ours, theirs = socket.socketpair()
    with ours, theirs, workload(setup, pass_fds=[theirs.fileno()]) as pid:
        (found,) = snapfs.Client().doctor(pid=pid)
        assert found["status"] == "ok"
        cli("checkpoint", "it", "--pid", pid, "--leave-running")


def test_a_failure_that_doctor_cannot_see_still_has_its_way_out(cli):
    with workload("it = socket.socket(type=socket.SOCK_DGRAM); it.setsockopt(17, 1, 1)") as pid:
        assert "Turn UDP_CORK off" in cli.fails("checkpoint", "it", "--pid", pid)


def test_a_traced_process_names_its_tracer():
    with workload("assert libc.ptrace(0, 0, 0, 0) == 0") as pid:
        (found,) = snapfs.Client().doctor(pid=pid)
    assert f"traced by process {os.getpid()}" in found["detail"]


def test_a_pid_that_is_no_workload(cli):
    assert "there is no process 0" in cli.fails("doctor", "--pid", 0)
    assert "ancestor" in cli("doctor", "--pid", os.getpid(), status=1).stdout
