"""Long sequential reads, which worker processes push into the kernel's page cache."""

import json
import mmap
import os
import time

import psutil
import pytest

from snapfs import Client
from tests import snapshots
from tests.snapshots import MIB, noise

# It ends within a page, and has a hole.
DATA = noise(100 * MIB) + bytes(9 * MIB + 1) + noise(51 * MIB + 77, 1)


@pytest.fixture
def file(home, mountpoint, tmp_path):
    snapshots.write("big", {"file": DATA})
    Client(workers=2).mount("big", mountpoint, trace=tmp_path / "trace")
    return mountpoint / "file"


def workers(home):
    """Return the worker processes of this test's mount, without their fork server."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ", "ppid"]):
        is_ours = str(home) in str(process.info["environ"])
        if is_ours and "snapfs.workers.process" in (process.info["cmdline"] or ()):
            found.append(process)
    return [p for p in found if p.info["ppid"] in {other.pid for other in found}]


def start_stream(opened, home):
    """Read until the workers run, and return how far that is."""
    assert opened.read(30 * MIB) == DATA[: 30 * MIB]
    deadline = time.monotonic() + 60
    while len(workers(home)) < 2:
        assert time.monotonic() < deadline
    time.sleep(0.3)  # They have yet to greet the server.
    return 30 * MIB


def test_much_of_a_long_read_never_reaches_the_server(file, home, mountpoint, tmp_path):
    with file.open("rb", buffering=0) as opened:
        at = start_stream(opened, home)
        while data := opened.read(MIB):
            assert data == DATA[at : at + MIB]
            at += len(data)
    assert at == len(DATA)
    Client().unmount(mountpoint)
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert sum(e["args"]["size"] for e in events if e.get("cat") == "read") < len(DATA) - 24 * MIB


def test_a_direct_reader_gets_the_right_bytes(file):
    buffer, fd = mmap.mmap(-1, MIB), os.open(file, os.O_RDONLY | os.O_DIRECT)
    try:
        for at in range(0, len(DATA), MIB):
            assert buffer[: os.preadv(fd, [buffer], at)] == DATA[at : at + MIB]
    finally:
        os.close(fd)


@pytest.mark.parametrize("victim", ["workers", "server"])
def test_a_stream_outlives_its_processes(file, home, victim):
    with file.open("rb", buffering=0) as opened:
        at = start_stream(opened, home)
        doomed = workers(home) if victim == "workers" else [workers(home)[0].parent().parent()]
        assert opened.read(20 * MIB) == DATA[at : at + 20 * MIB]
        for process in doomed:
            process.kill()
        assert opened.read() == DATA[at + 20 * MIB :]


def test_unmounting_in_a_stream_leaves_no_process(file, home, mountpoint):
    with file.open("rb", buffering=0) as opened:
        at = start_stream(opened, home)
        running = workers(home)
        assert opened.read(MIB) == DATA[at : at + MIB]
    Client().unmount(mountpoint)
    assert not psutil.wait_procs(running, 30)[1]
