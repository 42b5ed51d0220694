import fcntl
import os
import shutil
import stat
import subprocess
import sys

import pytest

from snapfs.cache import index
from snapfs.cache.disk import DiskCache
from snapfs.chunker.ids import chunk_id
from snapfs.format.ref import Ref
from tests import snapshots
from tests.disks import small_disk
from tests.snapshots import MIB, noise
from tests.waiting import until

WRITER = """
import os, sys
from snapfs.cache.disk import DiskCache
cache = DiskCache(sys.argv[1], 4 << 20)
for _ in range(60):
    cache.write([(os.urandom(32), bytes(100_000)) for _ in range(3)])
"""


def files(folder):
    return list(folder.glob("data/*.data"))


def used(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.glob("data/*"))


def keep(cache, data):
    cache.write([(chunk_id(data), data)])
    return chunk_id(data)


def holds(cache, ids):
    present = cache.present(ids)
    return [id in present for id in ids]


def test_the_limit_holds_across_processes(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert 3 * MIB < used(tmp_path) <= 4 * MIB


def test_the_limit_holds_when_the_index_grows_after_another_writer_has_filled_the_cache(
    tmp_path, monkeypatch
):
    slow, other = DiskCache(str(tmp_path), 4 * MIB), DiskCache(str(tmp_path), 4 * MIB)

    def overtaken(*entry):
        monkeypatch.setattr(index, "insert", insert)
        for _ in range(200):
            keep(other, bytes(32_000))
        insert(*entry)

    insert = index.insert
    monkeypatch.setattr(index, "insert", overtaken)
    slow.write([(chunk_id(b"%d" % n), b"small") for n in range(500)])
    assert 3 * MIB < used(tmp_path) <= 4 * MIB


def test_the_limit_holds_once_it_is_lowered_or_the_ledger_is_lost(tmp_path):
    DiskCache(str(tmp_path), 64 * MIB).write([(os.urandom(32), bytes(1000)) for _ in range(20_000)])
    assert used(tmp_path) > 20 * MIB
    snapshots.flip(tmp_path / "data/ledger", 3)
    cache = DiskCache(str(tmp_path), MIB)
    assert holds(cache, [keep(cache, b"new")]) == [True]
    assert used(tmp_path) <= MIB


def test_what_was_read_last_stays_longest(tmp_path):
    cache, ids = DiskCache(str(tmp_path), 10 * MIB + MIB // 2), []
    for age in range(10):
        before = set(files(tmp_path))
        ids.append(keep(cache, noise(MIB, age)))
        os.utime(*set(files(tmp_path)) - before, (age, age))
    assert cache.read(ids[0], MIB) == noise(MIB, 0)
    keep(cache, noise(MIB, 10))
    assert holds(cache, ids) == [True, False, *[True] * 8]


def test_many_small_chunks_take_few_files_and_are_all_found(tmp_path):
    cache = DiskCache(str(tmp_path), 1 << 30)
    items = {chunk_id(b"%d" % n): b"%d" % n for n in range(100_000)}
    cache.write(items.items())
    assert len(files(tmp_path)) < 50
    assert cache.present([*items, chunk_id(b"absent")]) == items.keys()
    assert all(cache.read(id, 10) == items[id] for id in list(items)[::1000])


def test_the_index_reuses_the_entries_of_evicted_chunks(tmp_path):
    cache = DiskCache(str(tmp_path), 2 * MIB)
    for _ in range(100):
        cache.write(items := [(os.urandom(32), bytes(600)) for _ in range(300)])
        assert all(holds(cache, [id for id, _ in items]))
    assert (tmp_path / "data/index").stat().st_blocks * 512 < MIB // 2


def test_a_key_gives_what_was_written_last(tmp_path):
    cache = DiskCache(str(tmp_path), MIB)
    for data in (b"first", b"the second"):
        cache.write([(bytes(range(32)), data)])
    assert cache.read(bytes(range(32)), 100) == b"the second"
    assert cache.read(bytes(range(32)), 5) is None


def test_files_that_snapfs_did_not_create_are_neither_counted_nor_evicted(tmp_path):
    foreign = [tmp_path / "data" / name for name in ("2024/n.txt", "a.data", "b" * 16)]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(8 * MIB))
    cache = DiskCache(str(tmp_path), 4 * MIB + MIB // 2)
    ids = [keep(cache, noise(MIB, seed)) for seed in range(6)]
    assert sum(holds(cache, ids)) == 4
    assert all(path.exists() for path in foreign)


def test_the_first_releases_cache_is_cleared_but_nothing_beside_it(home):
    old = home / "cache/chunks"
    own, foreign = [old / "usage", old / "a" / ("a" * 64)], [old / "b/notes", old / "2024/n.txt"]
    for path in own + foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"data")
    snapshots.write("tree", {"file": b"new"})
    assert snapshots.read("tree", "file") == b"new"
    until(lambda: not any(path.exists() for path in own))
    assert all(path.exists() for path in foreign)


def test_a_stopped_holder_of_the_lock_makes_writes_misses(tmp_path, monkeypatch):
    monkeypatch.setattr("snapfs.cache.ledger.LOCK_WAIT", 0.01)
    cache = DiskCache(str(tmp_path), MIB)
    keep(cache, b"before")
    with open(tmp_path / "data/ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert holds(cache, [keep(cache, b"meanwhile")]) == [False]
    assert holds(cache, [keep(cache, b"after")]) == [True]


def test_no_read_waits_for_a_write_to_the_cache(home, monkeypatch):
    data = noise(48 * MIB)
    snapshots.write("tree", {"file": data})
    monkeypatch.setattr("snapfs.cache.ledger.LOCK_WAIT", 3600)
    keep(DiskCache(str(home / "cache"), MIB), b"before")
    with snapshots.reader() as reader, open(home / "cache/data/ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        file = reader.open(Ref("tree")).open(b"file")
        # There are more of these reads than connections, and none of their writes can end.
        for at in range(0, len(data), MIB):
            assert file.read(at, 100) == data[at : at + 100]


def test_chunks_that_wait_for_the_cache_hold_up_no_mount_and_no_other_process(home, monkeypatch):
    data = noise(4 * MIB)
    snapshots.write("tree", {"file": data})
    monkeypatch.setattr("snapfs.cache.ledger.LOCK_WAIT", 3600)
    monkeypatch.setattr("snapfs.reader.runner.DEMAND_CLAIM_TIMEOUT", 3600)
    keep(DiskCache(str(home / "cache"), MIB), b"before")
    with (
        snapshots.reader() as reader,
        snapshots.reader() as other,
        open(home / "cache/data/ledger") as ledger,
    ):
        fcntl.flock(ledger, fcntl.LOCK_EX)
        file = reader.open(Ref("tree")).open(b"file")
        assert file.read(0, len(data), "ahead") == data
        with reader.nowait():
            assert file.read(MIB, 100) == data[MIB:][:100]
        assert other.open(Ref("tree")).open(b"file").read(MIB, 100) == data[MIB:][:100]


def test_it_is_private(tmp_path):
    keep(DiskCache(str(tmp_path / "cache"), MIB), b"secret")
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*")} == {0}


def each_file(harm):
    return lambda cache: [harm(path) for path in cache.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "harm",
    [
        shutil.rmtree,
        each_file(
            lambda path: path.stat().st_size and snapshots.flip(path, path.stat().st_size // 2)
        ),
        each_file(lambda path: path.write_bytes(noise(path.stat().st_size, 7))),
        each_file(lambda path: (path.unlink(), os.mkfifo(path))),
        each_file(lambda path: os.truncate(path, path.stat().st_size // 2)),
        each_file(lambda path: os.truncate(path, 0)),
        each_file(lambda path: path.write_bytes(path.read_bytes() + b"more")),
        each_file(lambda path: (path.unlink(), path.mkdir())),
        lambda cache: (shutil.rmtree(cache), cache.write_text("a file")),
    ],
    ids=[
        "deleted",
        "flipped",
        "noise",
        "pipes",
        "cut",
        "emptied",
        "lengthened",
        "folders",
        "a file",
    ],
)
def test_a_damaged_cache_costs_a_refetch_and_nothing_else(home, harm):
    data = noise(3 * MIB)
    snapshots.write("tree", {"file": data})
    assert snapshots.read("tree", "file") == data
    harm(home / "cache")
    assert snapshots.read("tree", "file") == data
    assert snapshots.write("again", {"file": data})["new_bytes"] == 0


def test_a_snapshot_larger_than_the_cache_reads_whole(home):
    data = noise(24 * MIB)
    snapshots.write("tree", {"file": data})
    assert snapshots.read("tree", "file", cache_size="5MiB") == data
    assert 0 < used(home / "cache") <= 5 * MIB


def test_a_full_disk_costs_one_warning(tmp_path, caplog):
    data = noise(8 * MIB)
    snapshots.write("tree", {"file": data})
    with small_disk(tmp_path, "size=1m"):
        assert snapshots.read("tree", "file", cache=tmp_path) == data
    assert caplog.text.count("can't write to the cache") == 1
