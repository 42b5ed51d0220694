"""What a mount asks of its store, and what it does when the store fails."""

import errno
import json
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.waiting import until

CHANCE = random.Random(1)
BIG = CHANCE.randbytes(24 << 20)


def content(path):
    try:
        return path.read_bytes()
    except OSError:
        return None


def test_a_small_read_fetches_little(cli, link, publish, mountpoint):
    publish("tree", {"big": BIG})
    link.reset()
    cli("mount", "tree", mountpoint, "--detach")
    with open(mountpoint / "big", "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 4096, 9 << 20) == BIG[9 << 20 :][:4096]
    assert link.counters().requests <= 8
    assert link.counters().fetched_bytes < 2 << 20
    link.reset()
    assert (mountpoint / "big").read_bytes() == BIG
    # The file has about 96 chunks, so requests must have been merged.
    assert link.counters().requests < 30
    assert link.counters().fetched_bytes <= len(BIG) * 1.05


def test_waiting_reads_take_no_threads_and_hold_up_nothing(cli, link, publish, mountpoint):
    publish(
        "tree", {"small": b"cached"} | {f"many/{n}": CHANCE.randbytes(300_000) for n in range(60)}
    )
    mounted = cli.json("mount", "tree", mountpoint, "--detach")
    with open(mountpoint / "small", "rb", buffering=0) as small, ThreadPoolExecutor(60) as pool:
        assert small.read() == b"cached"
        os.posix_fadvise(small.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        link.inject("stall", None, path="/packs/")
        reads = [pool.submit((mountpoint / f"many/{n}").read_bytes) for n in range(60)]
        until(lambda: link.counters().faults >= 4)
        assert os.pread(small.fileno(), 10, 0) == b"cached"
        assert not (mountpoint / "missing").exists()
        assert psutil.Process(mounted["server_pid"]).num_threads() < 60
        assert not all(read.done() for read in reads)
        link.heal()
        assert [len(read.result()) for read in reads] == [300_000] * 60


def test_damage_is_eio_with_its_cause_logged_and_the_mount_lives_on(cli, publish, mountpoint, home):
    publish("tree", {"big": BIG[: 4 << 20], "small": b"fine"})
    shutil.rmtree(home / "cache", ignore_errors=True)
    pack = max((home / "store" / "packs").iterdir(), key=os.path.getsize)
    whole = pack.read_bytes()
    at = whole.index(BIG[2 << 20 :][:64])
    pack.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    mounted = cli.json("mount", "tree", mountpoint, "--detach")
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        (mountpoint / "big").read_bytes()
    with open(mounted["log"]) as log:
        line = log.readline()
    assert "can't read /big" in line and pack.name in line
    assert (mountpoint / "small").read_bytes() == b"fine"
    pack.write_bytes(whole)
    until(lambda: content(mountpoint / "big") == BIG[: 4 << 20])


def test_a_recorded_working_set_is_fetched_before_it_is_read(cli, link, publish, mountpoint, home):
    files = {f"file{n:02}": BIG[n << 19 : n + 1 << 19] for n in range(48)}
    used = sorted(files)[::4]
    publish("tree", files)
    cli("mount", "tree", mountpoint, "--detach", "--record")
    for name in used:
        (mountpoint / name).read_bytes()
    assert cli.json("unmount", mountpoint)["recorded"]

    shutil.rmtree(home / "cache")
    link.reset()
    cli("mount", "tree", mountpoint, "--detach", "--trace", home / "trace.json")
    until(lambda: link.counters().fetched_bytes >= len(used) << 19)
    assert all((mountpoint / name).read_bytes() == files[name] for name in used)
    assert link.counters().requests < len(used)
    assert link.counters().fetched_bytes < 1.1 * (len(used) << 19)
    cli("unmount", mountpoint)
    events = json.loads((home / "trace.json").read_text())["traceEvents"]
    assert {"phase", "request", "read"} <= {event.get("cat") for event in events}


def test_half_a_recording_is_not_stored(cli, publish, mountpoint, home):
    publish("tree", {"a": b"one", "b": b"two"})
    mounted = cli.json("mount", "tree", mountpoint, "--detach", "--record")
    (mountpoint / "a").read_bytes()
    os.kill(mounted["server_pid"], signal.SIGKILL)
    (mountpoint / "b").read_bytes()
    assert "no working set was stored" in cli.fails("unmount", mountpoint)
    assert not list((home / "store").glob("worksets/*"))


def test_an_empty_recording_is_not_stored(cli, publish, mountpoint, home):
    publish("tree", {"a": b"one"})
    cli("mount", "tree", mountpoint, "--detach", "--record")
    assert not cli.json("unmount", mountpoint)["recorded"]
    assert not list((home / "store").glob("worksets/*"))


@pytest.mark.parametrize("whole_store", [False, True])
def test_an_open_file_reads_again_after_a_repair(cli, mountpoint, home, tmp_path, whole_store):
    (source := tmp_path / "a").write_bytes(BIG[:300_000])
    cli("publish", "tree", source)
    cli("mount", *([] if whole_store else ["tree"]), mountpoint, "--detach")
    (pack,) = (home / "store").glob("packs/*")
    with pack.open("r+b") as file:
        file.seek(1000)
        file.write(bytes(100))
    with (mountpoint / ("tree/latest/a" if whole_store else "a")).open("rb") as file:
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            file.read()
        cli("verify", status=1)
        cli("publish", "tree", source)
        assert os.pread(file.fileno(), 1 << 20, 0) == BIG[:300_000]


def test_unmount_reports_a_working_set_that_was_refused(cli, link, publish, mountpoint):
    publish("tree", {"a": b"one"})
    cli("mount", "tree", mountpoint, "--detach", "--record")
    (mountpoint / "a").read_bytes()
    link.inject("deny", None, method="PUT")
    assert "AccessDenied" in cli.fails("unmount", mountpoint)
    assert not os.path.ismount(mountpoint)


def test_a_short_outage_delays_a_read_and_a_long_one_is_eio(cli, link, publish, mountpoint):
    publish("tree", {"a": BIG[:300_000], "b": BIG[-300_000:]})
    env = {"SNAPFS_RETRY_DEADLINE": "3s"}
    mounted = cli.json("mount", "tree", mountpoint, "--detach", env=env)
    link.inject("reset")
    assert (mountpoint / "a").read_bytes() == BIG[:300_000]
    link.inject("reset", None)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        (mountpoint / "b").read_bytes()
    with open(mounted["log"]) as log:
        assert "can't read /b: the store" in log.read()
    link.heal()
    until(lambda: content(mountpoint / "b") == BIG[-300_000:])


def test_small_files_bring_their_neighbours_but_not_for_one_read(cli, link, publish, mountpoint):
    files = {f"{n // 10:02}/{n % 10}": BIG[n * 3000 :][:3000] for n in range(400)}
    publish("tree", files)
    link.reset()
    cli("mount", "tree", mountpoint, "--detach")
    assert (mountpoint / "20/5").read_bytes() == files["20/5"]
    assert link.counters().fetched_bytes < 100_000
    assert all((mountpoint / name).read_bytes() == data for name, data in files.items())
    assert link.counters().requests < 40
