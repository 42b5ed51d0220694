import fcntl
import os
import shutil
import stat
import subprocess
import sys

import pytest

from snapfs.cache.disk import DiskCache
from snapfs.chunker.ids import chunk_id
from tests import snapshots
from tests.disks import small_disk
from tests.snapshots import MIB, noise

WRITER = """
import os, sys
from snapfs.cache.disk import DiskCache
cache = DiskCache(sys.argv[1], 4 << 20)
for _ in range(60):
    cache.write([(os.urandom(32), bytes(100_000)) for _ in range(3)])
"""


def files(folder):
    return list(folder.glob("chunks/*/*"))


def keep(cache, data):
    cache.write([(chunk_id(data), data)])
    return chunk_id(data)


def test_the_limit_holds_across_processes(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert 2 * MIB < sum(path.stat().st_blocks * 512 for path in files(tmp_path)) <= 4 * MIB


def test_what_was_read_last_stays_longest(tmp_path):
    cache = DiskCache(str(tmp_path), 10 * 4096)
    ids = [keep(cache, noise(4096, seed)) for seed in range(10)]
    for age, id in enumerate(ids):
        os.utime(next(tmp_path.glob(f"chunks/*/{id.hex()}")), (age, age))
    assert cache.chunk(ids[0], 4096) == noise(4096, 0)
    keep(cache, b"one more")
    assert [cache.has(id) for id in ids] == [True, False, False, False, *[True] * 6]


def test_files_that_snapfs_did_not_create_are_neither_counted_nor_evicted(tmp_path):
    foreign = [tmp_path / "chunks" / name for name in ("2024/n.txt", "a/a.txt", "b/" + "a" * 64)]
    for path in foreign:
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(MIB))
    cache = DiskCache(str(tmp_path), 10 * 4096)
    ids = [keep(cache, noise(4096, seed)) for seed in range(11)]
    assert sum(map(cache.has, ids)) == 8
    assert all(path.exists() for path in foreign)


def test_a_stopped_holder_of_the_lock_makes_writes_misses(tmp_path, monkeypatch):
    monkeypatch.setattr("snapfs.cache.disk.LOCK_WAIT", 0.01)
    cache = DiskCache(str(tmp_path), MIB)
    keep(cache, b"before")
    with open(tmp_path / "chunks/usage") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        assert not cache.has(keep(cache, b"meanwhile"))
    assert cache.has(keep(cache, b"after"))


def test_it_is_private(tmp_path):
    keep(DiskCache(str(tmp_path / "cache"), MIB), b"secret")
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*")} == {0}


def each_file(harm):
    return lambda cache: [harm(path) for path in cache.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "harm",
    [
        shutil.rmtree,
        each_file(lambda path: snapshots.flip(path, path.stat().st_size // 2)),
        each_file(lambda path: os.truncate(path, path.stat().st_size // 2)),
        each_file(lambda path: os.truncate(path, 0)),
        each_file(lambda path: path.write_bytes(path.read_bytes() + b"more")),
        each_file(lambda path: (path.unlink(), path.mkdir())),
        lambda cache: (shutil.rmtree(cache), cache.write_text("a file")),
    ],
    ids=["deleted", "flipped", "cut", "emptied", "lengthened", "folders", "a file"],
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
    assert 0 < sum(path.stat().st_size for path in files(home / "cache")) <= 5 * MIB


def test_a_full_disk_costs_one_warning(tmp_path, caplog):
    data = noise(8 * MIB)
    snapshots.write("tree", {"file": data})
    with small_disk(tmp_path, "size=1m"):
        assert snapshots.read("tree", "file", cache=tmp_path) == data
    assert caplog.text.count("can't write to the cache") == 1
