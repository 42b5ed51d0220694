"""How a mount starts, ends, and survives the death of its server."""

import errno
import json
import os
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

import snapfs
from snapfs.mount import mountinfo
from snapfs.mount.status import SERVER, Status, location
from tests.waiting import until

BIG = random.Random(1).randbytes(6 << 20)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_mounted(path):
    return mountinfo.at(str(path)) is not None


def test_the_api_mounts_for_its_own_caller_and_leaves_nothing(publish, mountpoint, home):
    published = publish("tree", {"a": b"one"})
    client = snapfs.Client()
    mounted = client.mount("tree", mountpoint)
    assert (mounted["ref"], mounted["id"]) == ("tree:latest", published["id"])
    assert (mountpoint / "a").read_bytes() == b"one"
    assert client.unmount(mountpoint) == {"mountpoint": str(mountpoint), "recorded": False}
    assert not is_mounted(mountpoint)
    until(lambda: is_gone(mounted["pid"]) and is_gone(mounted["server_pid"]))
    assert not os.listdir(home / "state" / "mounts")


@pytest.mark.parametrize("end", ["SIGTERM", "SIGINT", "SIGKILL", "umount"])
def test_a_foreground_mount_reports_ready_and_ends_cleanly(cli, publish, mountpoint, end):
    publish("tree", {"a": b"one"})
    address = f"snapfs-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{address}")
        systemd.settimeout(60)
        with subprocess.Popen(
            [*cli.command, "mount", "tree", mountpoint, "--json"],
            env=os.environ | {"NOTIFY_SOCKET": f"@{address}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as process:
            try:
                assert systemd.recv(100) == b"READY=1"
                assert (mountpoint / "a").read_bytes() == b"one"
                if end == "umount":
                    subprocess.run(["umount", mountpoint], check=True)
                else:
                    process.send_signal(getattr(signal, end))
                output, errors = process.communicate(timeout=60)
            finally:
                process.kill()
    assert (process.returncode, errors) == (-9 if end == "SIGKILL" else 0, b"")
    until(lambda: is_gone(json.loads(output)["pid"]))
    assert not is_mounted(mountpoint)


def test_bad_calls_name_the_cause_and_mount_nothing(cli, publish, mountpoint, home):
    publish("tree", {"a": b"one"})
    assert "no ref nothing:latest" in cli.fails("mount", "nothing", mountpoint, "--detach")
    assert "is not a ref" in cli.fails("mount", "a b", mountpoint, status=2)
    assert "is not a ref" in cli.fails("mount", "", mountpoint, status=2)
    assert "mountpoint is empty" in cli.fails("unmount", "", status=2)
    assert "does not exist" in cli.fails("mount", "tree", mountpoint / "missing")
    assert "not a directory" in cli.fails("mount", "tree", sys.executable)
    assert "would hide the store" in cli.fails("mount", "tree", home, status=2)
    metrics = "--metrics", mountpoint / "metrics"
    assert "would hide the metrics" in cli.fails("mount", "tree", mountpoint, *metrics, status=2)
    assert "Give --record a REF" in cli.fails("mount", mountpoint, "--record", status=2)
    assert "can't write the trace" in cli.fails("mount", "tree", mountpoint, "--trace", "/no/where")
    assert "is not a snapfs mount" in cli.fails("unmount", mountpoint)
    assert "is not a snapfs mount" in cli.fails("unmount", "/proc")
    assert not is_mounted(mountpoint)


def test_it_works_with_its_standard_streams_closed(cli, publish, mountpoint):
    publish("tree", {"a": b"one"})
    words = [*cli.command, "mount", "tree", mountpoint, "--detach"]
    subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *words], check=True)
    assert (mountpoint / "a").read_bytes() == b"one"


def test_a_full_state_folder_is_named(cli, publish, mountpoint, home):
    publish("tree", {"a": b"one"})
    (home / "state").mkdir()
    script = 'mount -t tmpfs -o size=4k full "$0"; echo >"$0/filler"; exec "$@"'
    words = [*cli.command, "mount", "tree", mountpoint, "--detach"]
    command = ["unshare", "--mount", "sh", "-c", script, home / "state", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "No space left" in done.stderr


def test_a_busy_mount_stays_unless_it_is_unmounted_lazily(cli, publish, mountpoint):
    publish("tree", {"big": BIG})
    mounted = cli.json("mount", "tree", mountpoint, "--detach")
    assert "already" in cli.fails("mount", "tree", mountpoint)
    with open(mountpoint / "big", "rb") as file:
        assert "is busy" in cli.fails("unmount", mountpoint)
        cli("unmount", mountpoint, "--lazy")
        assert not is_mounted(mountpoint)
        assert file.read() == BIG
        cli("mount", "tree", mountpoint, "--detach")
    until(lambda: is_gone(mounted["pid"]))
    # The old mount's exit must not have unmounted the new one.
    assert os.listdir(mountpoint) == ["big"]


def test_a_new_server_takes_over_open_files_and_waiting_reads(cli, link, publish, mountpoint):
    publish("tree", {"big": BIG, "folder/other": b"other"})
    mounted = cli.json("mount", "tree", mountpoint, "--detach")
    publish("tree", {"big": b"the tag has moved"})
    with open(mountpoint / "big", "rb", buffering=0) as file, ThreadPoolExecutor() as pool:
        link.inject("stall", None, path="/packs/")
        waiting = pool.submit(os.pread, file.fileno(), 4096, 5 << 20)
        until(lambda: link.counters().faults)
        os.kill(mounted["server_pid"], signal.SIGKILL)
        link.heal()
        assert waiting.result() == BIG[5 << 20 :][:4096]
        assert file.read() == BIG
    assert (mountpoint / "folder" / "other").read_bytes() == b"other"
    with open(mounted["log"]) as log:
        assert "another takes over" in log.read()


def test_the_server_works_on_without_its_keeper(cli, publish, mountpoint):
    publish("tree", {"a": b"one"})
    mounted = cli.json("mount", "tree", mountpoint, "--detach")
    os.kill(mounted["pid"], signal.SIGKILL)
    assert (mountpoint / "a").read_bytes() == b"one"
    cli("unmount", mountpoint)
    until(lambda: is_gone(mounted["server_pid"]))


def test_a_dead_mount_can_be_mounted_again(cli, publish, mountpoint):
    publish("tree", {"a": b"one"})
    mounted = cli.json("mount", "tree", mountpoint, "--detach")
    for pid in mounted["pid"], mounted["server_pid"]:
        os.kill(pid, signal.SIGKILL)
        until(lambda pid=pid: is_gone(pid))
    with pytest.raises(OSError) as failure:
        os.listdir(mountpoint)
    # The kernel returns ECONNABORTED while the connection is still being torn down.
    assert failure.value.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    cli("mount", "tree", mountpoint, "--detach")
    assert (mountpoint / "a").read_bytes() == b"one"
    cli("unmount", mountpoint)
    assert not is_mounted(mountpoint)


def test_a_server_that_keeps_dying_ends_the_mount(cli, publish, mountpoint):
    publish("tree", {"a": b"one"})
    mounted = cli.json("mount", "tree", mountpoint, "--detach")
    keeper = psutil.Process(mounted["pid"])

    def kill_the_server():
        try:
            for server in keeper.children():
                server.kill()
        except psutil.NoSuchProcess:
            pass
        return is_gone(keeper.pid)

    until(kill_the_server)
    assert not is_mounted(mountpoint)
    with open(mounted["log"]) as log:
        assert "it keeps dying" in log.read()


def test_an_ordinary_user_publishes_mounts_and_extracts():
    # The script runs in its own mount namespace, where /dev/fuse has the usual mode whatever the
    # host's has. Its one capability lets the user read a Python that is installed under root's
    # home.
    script = """
        mount -t tmpfs -o mode=777 none /mnt && cd /mnt
        mknod -m 666 fuse c 10 229 && mount --bind fuse /dev/fuse
        setpriv --reuid=65534 --regid=65534 --clear-groups --reset-env \\
            --inh-caps=+dac_read_search --ambient-caps=+dac_read_search sh -ec '
            export HOME=/mnt SNAPFS_CONFIG=/dev/null
            mkdir source "at,here" && echo hello > source/a
            "$0" -m snapfs publish tree source >&2
            "$0" -m snapfs mount tree "at,here" --detach >&2
            cat "at,here/a" || true
            "$0" -m snapfs unmount "at,here" >&2
            "$0" -m snapfs extract tree copy >&2 && cat copy/a
            "$0" -m snapfs doctor | grep -E "^(ok.fuse|warning.root)" | cut -f 2
            ls "at,here"' "$0"
    """
    command = ["unshare", "--mount", "sh", "-ec", script, sys.executable]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "hello\nhello\nfuse\nroot\n"), done.stderr


@pytest.mark.parametrize("end", ["unmount", "SIGTERM"])
def test_a_stopped_server_holds_up_no_command(cli, publish, mountpoint, monkeypatch, end):
    monkeypatch.setenv("SNAPFS_STALL_SECONDS", "1")
    publish("data", {"a": b"a"})
    mounted = cli.json("mount", "data", mountpoint, "--detach")
    os.kill(mounted["server_pid"], signal.SIGSTOP)
    if end == "unmount":
        os.kill(mounted["pid"], signal.SIGSTOP)
        assert "already" in cli.fails("mount", "data", mountpoint, "--detach")
        assert "made no progress, and was killed" in cli("unmount", mountpoint).stderr
    else:
        os.kill(mounted["pid"], signal.SIGTERM)
    until(lambda: is_gone(mounted["pid"]) and is_gone(mounted["server_pid"]))
    assert not is_mounted(mountpoint)


def test_a_start_waits_for_a_silent_store_but_not_for_a_stopped_server(
    cli, link, publish, mountpoint, monkeypatch
):
    monkeypatch.setenv("SNAPFS_STALL_SECONDS", "1")
    monkeypatch.setenv("SNAPFS_RETRY_DEADLINE", "1h")
    publish("data", {"a": b"a"})
    link.inject("stall", None)
    with ThreadPoolExecutor() as pool:
        mounting = pool.submit(cli.fails, "mount", "data", mountpoint, "--detach")
        until(lambda: link.counters().faults >= 2)  # The second try comes after 3 s of silence.
        assert not mounting.done()
        with closing(Status.find(location(os.environ["SNAPFS_STATE"], str(mountpoint)))) as status:
            os.kill(status.holder(SERVER), signal.SIGSTOP)
        assert "the mount has made no progress" in mounting.result()
    assert not is_mounted(mountpoint)
