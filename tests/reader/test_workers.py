"""Bulk reads through worker processes, and what their death or a fault of the store costs."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from snapfs import Client
from snapfs.errors import CorruptError, SnapfsError
from snapfs.format.ref import Ref
from snapfs.reader import handover
from snapfs.restore.linux import syscalls
from snapfs.restore.steps.cuda.streaming import _in_ring
from snapfs.telemetry import trace
from tests import snapshots
from tests.disks import small_disk
from tests.snapshots import MIB, noise
from tests.waiting import until
from tests.workers.counts import worker_jobs

DATA = noise(12 * MIB) + bytes(MIB) + noise(11 * MIB, 1)
READER = """
import sys
from snapfs.format.ref import Ref
from tests import snapshots
with snapshots.reader() as reader:
    file = reader.open(Ref("big")).open(b"file")
    print(flush=True)
    sys.stdin.read()
    assert len(file.read(0, file.size, sys.argv[1])) == file.size
"""


@pytest.fixture
def opened(home):
    """Return a function that opens the file with running workers."""
    readers = []

    def open_file(**chosen):
        readers.append(reader := snapshots.reader(workers=2, **chosen))
        reader.fetcher.workers.start(wait=True)
        return reader.open(Ref("big")).open(b"file")

    yield open_file
    for reader in readers:
        reader.close()
    assert not workers()


def workers():
    children = psutil.Process().children(recursive=True)
    running = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in running if "snapfs.workers.process" in child.cmdline()]


def test_workers_fetch_and_later_read_the_cache(link, opened):
    snapshots.write("big", {"file": DATA})
    for expected in (len(DATA) - MIB, 0):
        file, before = opened(), worker_jobs()
        link.reset()
        assert file.read(0, file.size, "fill") == DATA
        file.snapshot.reader.flush()
        assert worker_jobs() > before
        assert expected <= link.counters().fetched_bytes <= expected * 1.5


def test_a_small_read_starts_no_workers(home):
    snapshots.write("big", {"file": DATA})
    with snapshots.reader(workers=2) as reader:
        assert reader.open(Ref("big")).open(b"file").read(0, len(DATA), "fill") == DATA
        assert not workers()


def test_a_worker_that_dies_costs_a_retry(link, opened):
    snapshots.write("big", {"file": DATA})
    file = opened()
    file.extents(0, file.size)
    link.reset()
    link.shape(total_rate=12e6)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(file.read, 0, file.size, "fill")
        until(lambda: link.counters().fetched_bytes > 4 * MIB)
        before = trace.counters()["retries"]
        for worker in workers():
            if worker.parent().pid != os.getpid():
                worker.kill()
        link.shape()
        assert reading.result() == DATA
    assert trace.counters()["retries"] > before


def read_ahead(file, offset, size):
    return file.read(offset, size, "ahead")


def place(file, offset, size):
    """Read a range the way weights are read, and return it."""
    with open(syscalls.memfd_create("ring"), "rb") as ring:
        os.ftruncate(ring.fileno(), size)
        file.read_into(file.extents(offset, size), offset, size, _in_ring, ring.fileno(), 0)
        return ring.read()


@pytest.mark.parametrize("fault", ["reset", "stall", "flip"])
@pytest.mark.parametrize(
    ("read", "offset", "size"), [(read_ahead, 0, len(DATA)), (place, 9 * MIB + 5, 6 * MIB)]
)
def test_a_fault_of_the_store_in_a_worker_costs_a_retry(link, opened, fault, read, offset, size):
    snapshots.write("big", {"file": DATA})
    file = opened()
    file.extents(0, file.size)
    assert file.size == len(DATA)
    link.inject(fault, 2, path="/packs/")
    assert read(file, offset, size) == DATA[offset : offset + size]
    assert [request.fault for request in link.requests()].count(fault) == 2


@pytest.mark.parametrize(("fast_store", "is_kept"), [(1e12, True), (1, False)])
def test_gpu_memory_is_cached_only_from_a_slow_store(
    link, opened, monkeypatch, fast_store, is_kept
):
    monkeypatch.setattr(handover, "FAST_STORE", fast_store)
    snapshots.write("big", {"file": DATA})
    file, before = opened(), worker_jobs()
    place(file, 0, MIB)  # This shows how fast the store is.
    for _ in range(2):
        link.reset()
        assert place(file, 4 * MIB, 4 * MIB) == DATA[4 * MIB : 8 * MIB]
    assert worker_jobs() == before + 3
    assert (link.counters().fetched_bytes == 0) == is_kept


def test_damage_that_a_worker_finds_fails_that_chunk_alone(home, opened):
    snapshots.write("big", {"file": DATA})
    for pack in (home / "store/packs").iterdir():
        if (at := pack.read_bytes().find(DATA[4 * MIB :][:32])) >= 0:
            snapshots.flip(pack, at)
    file = opened()
    with pytest.raises(CorruptError, match="don't match its id"):
        file.read(0, 8 * MIB, "fill")
    assert file.read(0, 2 * MIB, "fill") == DATA[: 2 * MIB]
    assert file.read(6 * MIB, len(DATA), "fill") == DATA[6 * MIB :]


def test_a_worker_never_hands_over_a_damaged_cache(home, opened):
    snapshots.write("big", {"file": DATA})
    assert snapshots.read("big", "file") == DATA
    for path in (home / "cache/data").glob("*.data"):
        for at in range(0, path.stat().st_size, 3 * MIB):
            snapshots.flip(path, at)
    assert opened().read(0, len(DATA), "fill") == DATA


def test_a_full_disk_in_workers_costs_one_warning(opened, tmp_path, caplog):
    snapshots.write("big", {"file": DATA})
    with small_disk(tmp_path, "size=1m"):
        file = opened(cache=tmp_path)
        assert file.read(0, file.size, "fill") == DATA
        file.snapshot.reader.flush()
    assert caplog.text.count("can't write to the cache") == 1


def test_extract_writes_a_large_file_from_workers(home, tmp_path, monkeypatch):
    monkeypatch.setattr("snapfs.extract.writes.MIN_FILE", MIB)
    monkeypatch.setattr("snapfs.extract.writes.MIN_WORKERS", 2)
    monkeypatch.setattr(
        "snapfs.reader.fetcher.Fetcher.expect", lambda self, _: self.workers.start(wait=True)
    )
    snapshots.write("big", {"file": DATA, "small": b"x", "tail": [DATA[: 3 * MIB], 5 * MIB]})
    client, before = Client(workers=2), worker_jobs()
    client.extract("big", tmp_path / "out")
    assert worker_jobs() >= before + 6
    assert (tmp_path / "out/file").read_bytes() == DATA
    assert (tmp_path / "out/tail").read_bytes() == DATA[: 3 * MIB] + bytes(5 * MIB)
    (tmp_path / "small").mkdir()
    with small_disk(tmp_path / "small", "size=8m"):
        with pytest.raises(SnapfsError, match="Free some space"):
            client.extract("big", tmp_path / "small/out")
        assert not os.listdir(tmp_path / "small")


def test_closing_a_reader_frees_its_arena(home):
    def arenas():
        return sum("snapfs-arena" in area.path for area in psutil.Process().memory_maps(False))

    snapshots.write("big", {"file": DATA})
    assert snapshots.read("big", "file") == DATA
    gc.collect()
    before = arenas()
    with snapshots.reader() as reader:
        assert reader.open(Ref("big")).open(b"file").read(0, len(DATA), "ahead") == DATA
        assert arenas() == before + 1
    assert arenas() == before


def start_readers(urgencies):
    readers = [
        subprocess.Popen(
            [sys.executable, "-c", READER, urgency], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for urgency in urgencies
    ]
    for reader in readers:
        with reader.stdout:
            reader.stdout.readline()
    return readers


def test_processes_that_share_a_cache_fetch_each_chunk_once(link):
    snapshots.write("big", {"file": DATA})
    readers = start_readers(["demand", "ahead", "hot", "fill"])
    link.reset()
    for reader in readers:
        reader.stdin.close()
    assert [reader.wait() for reader in readers] == [0] * 4
    assert link.counters().fetched_bytes < 1.5 * len(DATA)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_the_claims_of_a_process_that_is_gone_hold_nobody_up(link, number):
    snapshots.write("big", {"file": DATA})
    (holder,) = start_readers(["fill"])
    try:
        link.reset()
        link.shape(total_rate=2e6)
        holder.stdin.close()
        until(lambda: link.counters().fetched_bytes > MIB // 2)
        holder.send_signal(number)
        link.shape()
        assert snapshots.read("big", "file") == DATA
    finally:
        holder.kill()
        holder.wait()
