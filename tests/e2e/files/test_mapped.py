"""Mapped data and libraries, on a worker that lacks them or has others."""

import os
import random
import re
import shutil
import signal
import subprocess
import time
import zlib
from pathlib import Path

import pytest

from snapfs.errors import SnapfsError
from snapfs.restore.steps.files import content, saving
from snapfs.warm.fingerprint import code
from tests.e2e.process.workloads import until

MAPS = """
    import zlib
    with open("models/a/weights", "rb") as file:
        weights = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
"""
CHECKSUM = "zlib.crc32(weights)"


def write_weights(size=4 << 20, seed=0):
    data = random.Random(seed).randbytes(size)
    (path := Path("models/a/weights").absolute()).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path, zlib.crc32(data)


def mapping(pid):
    """Return the device and the figures of the mapping of the weights."""
    text = Path(f"/proc/{pid}/smaps").read_text()
    found = re.search(r"(\S+) +\d+ +\S+/weights\n((?:[A-Z].*\n)+)", text)
    return found[1], {name: int(size) for name, size in re.findall(r"(\w+): +(\d+)", found[2])}


@pytest.mark.parametrize("missing", ["file", "folder"])
def test_a_worker_without_the_weights_gets_them_lazily_and_privately(job, missing):
    path, checksum = write_weights(32 << 20)
    stored = (job := job(MAPS)).store()
    path.unlink() if missing == "file" else shutil.rmtree("models")
    replica = job.run()
    assert (replica["restored"], replica["id"]) == (True, stored)
    assert replica["fetched_bytes"] < 16 << 20
    assert replica.ask(CHECKSUM) == checksum
    assert os.listdir(path.parent) == []
    by_name = replica.ask("zlib.crc32(open('models/a/weights', 'rb').read())")
    assert by_name == (checksum if missing == "folder" else "FileNotFoundError")
    job.stop()
    assert os.path.exists("models") == (missing == "file")

    job.restore().ask("open('models/a/result', 'w').write('kept')")
    job.stop()
    assert os.listdir("models") == ["a"] and Path("models/a/result").read_text() == "kept"


def test_a_workers_own_copy_is_used_if_it_is_known_to_be_the_same(job, monkeypatch):
    path, checksum = write_weights()
    (job := job(MAPS)).checkpoint()
    local = f"{os.major(path.stat().st_dev):02x}:{os.minor(path.stat().st_dev):02x}"
    os.replace(shutil.copy(path, "copy"), path)
    assert mapping(job.restore()["pid"])[0] == local

    # Of a file that is too large to hash, a copy may differ in a place that the sample misses.
    monkeypatch.setattr(content, "HASHED_BYTES", 0)
    job.checkpoint()
    assert mapping(job.restore()["pid"])[0] == local
    with path.open("r+b") as file:
        file.seek(content.SAMPLE_SIZE + 1)
        file.write(b"an edit")
    assert job.restore().ask(CHECKSUM) == checksum


def test_other_weights_at_the_same_path_are_a_conflict(job):
    write_weights()
    (job := job(MAPS)).store()
    path, checksum = write_weights(seed=1)
    with pytest.raises(SnapfsError, match=f"{path} has changed"):
        job.restore()
    again = job.run()
    assert (again["restored"], again.ask(CHECKSUM)) == (False, checksum)
    assert str(path) in again["reason"]
    assert [row["ref"] for row in job.client.ls()] == ["job:latest"]


def test_weights_behind_a_link_on_the_command_line_may_be_missing(job):
    path, checksum = write_weights()
    os.symlink(path, "models/link")
    (job := job(MAPS)).command.append("models/link")
    job.store()
    shutil.rmtree("models")
    assert (replica := job.run())["restored"] and replica.ask(CHECKSUM) == checksum


def test_finding_a_snapshot_only_samples_large_files(job, home, monkeypatch):
    path, _ = write_weights(1 << 20)
    os.truncate(path, 4 << 30)
    (job := job(MAPS)).store()
    shutil.rmtree(home / "state")
    hashed, digest = [], code._digest
    monkeypatch.setattr(code, "_digest", lambda *given: hashed.append(given[0]) or digest(*given))
    assert job.run()["restored"] and hashed and str(path) not in hashed
    with path.open("r+b") as file:
        file.seek(content.SAMPLE_SIZE + 1)
        file.write(b"an edit that the sample misses")
    assert f"{path} has changed" in job.run()["reason"]


def test_a_kernel_that_the_workload_compiled_runs_whatever_the_worker_has(job):
    Path("kernel.c").write_text("int answer(void) { return ANSWER; }")
    build = "mkdir -p built && cc -shared -fPIC -DANSWER={} kernel.c -o built/kernel.so"
    job = job(f"os.system({build.format(42)!r}); kernel = ctypes.CDLL('built/kernel.so')")
    job.store()
    shutil.rmtree("built")
    assert (replica := job.run())["restored"] and replica.ask("kernel.answer()") == 42
    job.stop()
    subprocess.run(build.format(7), shell=True, check=True)
    assert job.restore().ask("kernel.answer()") == 42


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_replicas_share_the_pages_and_outlive_the_one_that_serves(job, link, end):
    _, checksum = write_weights(32 << 20)
    (job := job(MAPS)).store()
    shutil.rmtree("models")
    first, second = job.restore(), job.restore()
    assert first.ask("zlib.crc32(weights[:1 << 20])") == second.ask("zlib.crc32(weights[:1 << 20])")
    figures = mapping(first["pid"])[1]
    assert figures["Shared_Clean"] >= 1 << 10

    until(lambda: all(row["filled_bytes"] == row["lazy_bytes"] for row in job.client.ps()))
    link.inject("stall", None, method="GET")
    second.send("weights[-1] + 1 and " + CHECKSUM)
    until(lambda: link.counters().faults)  # The first supervisor has taken the read.
    if end == "stop":
        job.client.stop(first["replica"], grace=0)
    else:
        os.kill(first["supervisor_pid"], signal.SIGKILL)
    link.heal()
    assert second.receive() == checksum
    third = job.restore()
    assert third.ask(CHECKSUM) == checksum and mapping(third["pid"])[1]["Shared_Clean"] == 32 << 10
    assert third.ask("len(open('models/a/weights', 'rb').read())") == 32 << 20
    job.stop()
    assert not os.path.exists("models")


@pytest.mark.parametrize("missing", ["file", "folder"])
def test_a_checkpoint_of_a_replica_carries_the_weights_on(job, missing):
    path, checksum = write_weights()
    (job := job(MAPS)).store()
    path.unlink() if missing == "file" else shutil.rmtree("models")
    done = job.client.checkpoint("second", pid=job.restore()["pid"])
    assert done["new_bytes"] < done["bytes"] - (4 << 20)
    assert job.carried("second") == [{"path": str(path), "kind": "mapped", "bytes": 4 << 20}]
    assert job.restore("second").ask(CHECKSUM) == checksum


def test_inspect_names_what_is_carried_and_what_is_excluded(job, cli):
    path, _ = write_weights()
    (job := job(MAPS)).checkpoint()
    assert re.search(rf"carries\t{path} \(mapped, 4.0 MiB\)", cli("inspect", "job").stdout)

    cli("checkpoint", "lean", "--pid", job.restore()["pid"], "--exclude", "models")
    found = job.client.inspect("lean")
    assert (job.carried("lean"), found["needs"]["files"][0]) == ([], str(path))
    assert "files" not in found["parts"]
    assert "looks like a pattern" in cli.fails("run", "job", "--exclude=*.bin", status=2)
    path.unlink()
    assert f"{path} can't be opened" in cli.fails("restore", "lean", "--detach")


def test_files_past_the_limit_stay_out_with_a_warning(job, monkeypatch, caplog):
    path, checksum = write_weights()
    monkeypatch.setattr(saving, "MAX_LAZY_TOTAL", 1 << 20)
    (job := job(MAPS)).checkpoint()
    assert f"leaves out {path}" in caplog.text
    assert job.carried() == []
    assert job.restore().ask(CHECKSUM) == checksum


@pytest.mark.parametrize("access", ["READ", "WRITE"])
def test_weights_that_were_opened_for_writing_are_carried_too(job, access, caplog):
    path, checksum = write_weights()
    writable = MAPS.replace('"rb"', '"r+b"')
    job = job(writable.replace("prot=mmap.PROT_READ", f"access=mmap.ACCESS_{access}"))
    time.sleep(0.05)  # A file that is this much older than the workload is not its own.
    job.store()
    write_weights(seed=1)
    with pytest.raises(SnapfsError, match=f"{path} has changed"):
        job.restore()
    shutil.rmtree("models")
    replica = job.run()
    assert replica["restored"] and replica.ask(CHECKSUM) == checksum
    assert "what it writes there ends with it" in caplog.text and not os.path.exists("models")


def test_a_replica_that_deletes_its_weights_leaves_nothing_on_the_host(job):
    _, checksum = write_weights()
    (job := job(MAPS)).store()
    shutil.rmtree("models")
    assert job.restore().ask(f"os.unlink('models/a/weights'), {CHECKSUM}") == (None, checksum)
    assert job.restore().ask(CHECKSUM) == checksum
    job.stop()
    assert not os.path.exists("models")
