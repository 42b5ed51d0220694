"""Each failure has a short message, leaves the original running, and leaves nothing else."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

import snapfs
from snapfs import SnapfsError, UsageError, settings
from snapfs.format.ref import Ref
from snapfs.replicas.opening import require_trust
from snapfs.restore import registry
from snapfs.restore.linux import processes
from tests.e2e.process.workloads import HEAP, gone, until

PATIENT = {"SNAPFS_RETRY_DEADLINE": "1h"}


def nothing_left(home):
    return not list((home / "state").glob("replicas/*")) + list(home.glob("state/checkpoints/*"))


def frozen(pid):
    return "TracerPid:\t0\n" not in Path(f"/proc/{pid}/status").read_text()


def test_a_failed_upload_leaves_the_original_running(client, serve, link, home):
    server = serve(HEAP, 4)
    link.inject("deny", None, method="PUT", path="/packs/")
    with pytest.raises(snapfs.StoreError):
        client.checkpoint("heap", pid=server.pid)
    assert not frozen(server.pid)
    assert server.get("/check")
    assert client.ls() == [] and nothing_left(home)


@pytest.mark.parametrize("moment", ["dump", "upload"])
def test_a_killed_checkpoint_leaves_nothing_frozen(cli, client, serve, spawn, link, home, moment):
    server = serve(HEAP, 16)
    answer = server.get("/check")
    link.inject("stall", None, method="PUT", path="/packs/")
    run = spawn(*cli.command, "checkpoint", "heap", "--pid", server.pid)
    until(lambda: frozen(server.pid) if moment == "dump" else link.counters().faults)
    os.killpg(run.pid, signal.SIGKILL)
    until(lambda: not frozen(server.pid))
    assert server.get("/check") == answer
    link.heal()
    assert client.ls() == []
    client.checkpoint("heap", pid=server.pid)
    assert nothing_left(home)


def test_what_criu_cannot_dump_is_explained_by_its_log(client, spawn, home):
    script = "print(); input()"
    child = spawn(sys.executable, "-Suc", script, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    tracer = spawn("strace", "-o", os.devnull, "-p", child.pid)
    until(lambda: frozen(child.pid))
    with pytest.raises(SnapfsError, match=f"traced by process {tracer.pid}\nDetach") as raised:
        client.checkpoint("traced", pid=child.pid)
    assert "Error" in Path(str(raised.value).rpartition("Its log is ")[2]).read_text()
    assert child.poll() is None and tracer.poll() is None
    assert client.ls() == [] and nothing_left(home)


def test_a_stopped_job_is_refused_and_taken_once_it_runs(client, spawn):
    script = "set -m; sleep 600 >/dev/null & echo $!; exec sleep 600"
    job = psutil.Process(int(spawn("bash", "-c", script, stdout=subprocess.PIPE).stdout.readline()))
    # bash ends its stopped jobs when it reaches `exec`, so it must be past that too.
    until(lambda: job.name() == job.parent().name() == "sleep")
    job.suspend()
    until(lambda: job.status() == psutil.STATUS_STOPPED)
    assert f"kill -CONT {job.pid}" in str(client.doctor(pid=job.pid))
    with pytest.raises(SnapfsError, match=f"kill -CONT {job.pid}"):
        client.checkpoint("job", pid=job.pid)
    job.resume()
    client.checkpoint("job", pid=job.pid)
    assert not gone(client.restore("job")["pid"])


@pytest.mark.parametrize(("starter", "status"), [("", 1), ("setsid", 0)])
def test_a_process_without_a_session_is_told_to_use_setsid(cli, starter, status):
    script = f"""
        {starter} sleep 600 <&- >&- 2>&- &
        until [ "$(cat /proc/$!/comm)" = sleep ]; do :; done
        "$@" doctor --pid $!; "$@" checkpoint job --pid $!"""
    namespace = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    command = [*namespace, "sh", "-c", script, "sh", *cli.command]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert ("`setsid`" in done.stdout) == ("`setsid`" in done.stderr) == bool(status)


@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_a_socket_file_is_not_taken_from_its_holder(client, spawn, tmp_path, kind):
    script = (
        f"import socket, time; s = socket.socket(socket.AF_UNIX, socket.{kind}); s.bind('door')\n"
        "s.type == socket.SOCK_STREAM and s.listen(); print(flush=True); time.sleep(600)"
    )
    holder = spawn(sys.executable, "-Sc", script, cwd=tmp_path, stdout=subprocess.PIPE)
    holder.stdout.readline()
    client.checkpoint("holder", pid=holder.pid, leave_running=True)
    with pytest.raises(SnapfsError, match="door is taken"):
        client.restore("holder")
    holder.kill()
    holder.wait()
    assert not gone(client.restore("holder")["pid"])


def test_another_processs_file_in_proc_is_refused(client, spawn):
    with open(f"/proc/{os.getpid()}/stat") as file:
        child = spawn("sleep", 600, stdin=file)
    with pytest.raises(SnapfsError, match=f"/proc/{os.getpid()}/stat open"):
        client.checkpoint("watcher", pid=child.pid)
    assert child.poll() is None and not frozen(child.pid) and client.ls() == []


def test_wrong_calls_name_their_cause(cli, client, tmp_path, home):
    (tmp_path / "file").write_text("text")
    client.publish("files", tmp_path)
    assert "there is no process 4194305" in cli.fails("checkpoint", "x", "--pid", 4194305)
    assert "another shell" in cli.fails("checkpoint", "x", "--pid", os.getpid(), status=2)
    assert "there is no ref" in cli.fails("restore", "missing", "--detach")
    assert "holds files, but no process" in cli.fails("restore", "files", status=125)
    assert "there is no replica" in cli.fails("stop", "../../store")
    for options, cause in [
        ({"record": True}, "--record needs --ready"),
        ({"ready": "ftp:21"}, "is not a ready check"),
        ({"env": {"A=B": "C"}}, "variable"),
    ]:
        with pytest.raises(UsageError, match=cause):
            client.restore("files", **options)
    assert nothing_left(home)


def test_plain_http_to_another_host_needs_an_id():
    with pytest.raises(UsageError, match="heap@ID"):
        require_trust(settings.load("HTTP://localhost@cache.invalid/store"), Ref.parse("heap"))
    require_trust(settings.load("http://cache.invalid/store"), Ref.parse("heap@" + "0" * 64))
    for url in ("https://cache.invalid/", "http://localhost:1/", "http://[::1]:1/", "/store"):
        require_trust(settings.load(url), Ref.parse("heap"))


def test_without_root_it_says_so(client, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    for call in (lambda: client.restore("x"), lambda: client.checkpoint("x", pid=os.getpid())):
        with pytest.raises(SnapfsError, match="needs root"):
            call()


def test_roots_replicas_are_no_other_users_to_list(client, home):
    registry.private_folder(str(home / "state"), "replicas")
    client.ps()
    os.seteuid(65534)
    try:
        with pytest.raises(SnapfsError, match=r"Permission denied.*sudo -E"):
            client.ps()
    finally:
        os.seteuid(0)


def test_an_old_criu_is_named(client, stored, spawn, tmp_path, monkeypatch):
    (old := tmp_path / "criu").write_text('#!/bin/sh\necho Version: 3.17.1\n[ "$1" = --version ]\n')
    old.chmod(0o755)
    monkeypatch.setenv("SNAPFS_CRIU", str(old))
    pid = spawn("sleep", 600).pid
    for call in (lambda: client.restore("heap"), lambda: client.checkpoint("x", pid=pid)):
        with pytest.raises(SnapfsError, match=r"CRIU 3\.17\.1, which is too old"):
            call()


@pytest.fixture
def closed_port():
    """A port that refuses connections, and stays bound so that no parallel test can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_a_failed_start_leaves_nothing(client, stored, home, closed_port):
    for options, cause in [
        ({"netns": "/etc/passwd"}, "not a network namespace"),
        ({"ready": f"tcp:{closed_port}", "ready_timeout": 0.1}, "not ready after 0.1 s: .*refused"),
        ({"trace": "/nowhere/trace.json"}, "can't write the trace"),
    ]:
        with pytest.raises(SnapfsError, match=cause):
            client.restore("heap", **options)
        assert nothing_left(home)
    client.restore("heap")
    with pytest.raises(SnapfsError, match=f"port {stored.port} on 127.0.0.1 is taken"):
        client.restore("heap")
    assert len(client.ps()) == 1 and stored.get("/check")


def test_a_start_that_waits_for_the_store_can_be_interrupted(cli, spawn, link, home):
    link.inject("stall", None)
    run = spawn(*cli.command, "restore", "heap", "--detach", env=os.environ | PATIENT)
    until(lambda: link.counters().faults)
    run.terminate()
    assert run.wait() == 128 + signal.SIGTERM
    assert nothing_left(home)


def test_a_full_disk_is_named(client, stored, serve, tmp_path):
    server = serve(HEAP, 4)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "small", tmp_path], check=True)
    try:
        cramped = snapfs.Client(state=tmp_path)
        for call in (
            lambda: cramped.restore("heap"),
            lambda: cramped.checkpoint("x", pid=server.pid),
        ):
            with pytest.raises(SnapfsError, match=r"(?s)No space left.*SNAPFS_STATE"):
                call()
    finally:
        subprocess.run(["umount", tmp_path], check=True)
    assert server.get("/check")


def test_damaged_images_are_refused(client, stored, tmp_path, home):
    client.extract("heap", tmp_path / "good")
    for pattern, damage, cause in [
        ("pagemap-*.img", lambda data: data[:-3], "cut short"),
        ("pages-*.img", lambda data: data[:-4096], "not as long as its pagemap says"),
        ("pstree.img", lambda data: b"text", "not a pstree image"),
        ("core-*.img", lambda data: data[:20], "CRIU can't restore"),
    ]:
        shutil.copytree(tmp_path / "good/memory", tmp_path / "bad", dirs_exist_ok=True)
        victim = min((tmp_path / "bad").glob(pattern))
        victim.write_bytes(damage(victim.read_bytes()))
        client.publish("bad", memory=tmp_path / "bad")
        with pytest.raises(SnapfsError, match=cause):
            client.restore("bad")
        assert nothing_left(home)


def test_a_mapped_file_that_has_changed_is_refused(client, spawn, tmp_path):
    (weights := tmp_path / "weights").write_bytes(b"1" * 8192)
    script = "import mmap, sys; m = mmap.mmap(0, 0, prot=1); print(flush=True); sys.stdin.close()"
    with weights.open() as file:
        command = sys.executable, "-Sc", f"{script}; import time; time.sleep(600)"
        child = spawn(*command, stdin=file, stdout=subprocess.PIPE)
    child.stdout.readline()
    client.checkpoint("mapper", pid=child.pid)
    weights.write_bytes(b"2" * 8192)
    with pytest.raises(SnapfsError, match="weights has changed"):
        client.restore("mapper")


def test_after_a_reboot_ps_tells_the_truth_and_stop_spares_other_processes(
    client, stored, spawn, home
):
    started = client.restore("heap")
    (entry,) = registry.every(str(home / "state"))
    os.kill(started["supervisor_pid"], signal.SIGKILL)
    until(lambda: gone(started["pid"]) and gone(started["supervisor_pid"]))
    unrelated = spawn("sleep", 600)
    same = processes.identify(unrelated.pid)
    registry.save(
        replace(entry, boot="an earlier one", supervisor=same, guard=same, pid=unrelated.pid)
    )
    (lost := home / "state/replicas/lost").mkdir()
    (lost / "record.json").touch()
    os.utime(lost, (0, 0))
    (row,) = client.ps()
    assert (row["state"], row["reason"], row["pid"]) == ("failed", "the machine restarted", None)
    client.stop("heap")
    assert nothing_left(home) and unrelated.poll() is None
