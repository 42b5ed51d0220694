"""Which data a publish uploads again, and which it deduplicates."""

import random
import shutil

from snapfs.format.ref import Ref
from snapfs.reader.queue import FILL, REQUEST_BYTES, neighbours
from tests import snapshots
from tests.snapshots import MIB, noise

DATA = noise(24 * MIB)


def test_the_same_data_is_stored_once_at_any_offset_and_from_any_worker(home):
    first = snapshots.write("a", {"weights": DATA, "copy": DATA})
    assert first["new_bytes"] == len(DATA) == first["bytes"] // 2
    shutil.rmtree(home / "cache")
    heap = noise(12_345, 1) + DATA + noise(999, 2)
    assert snapshots.write("b", {"heap": heap})["uploaded_bytes"] < 2 * MIB
    assert snapshots.read("b", "heap") == heap


def test_a_tree_of_small_files_published_again_uploads_under_one_percent(home):
    files = {f"d{n % 50}/f{n}": noise(n % 5000, n) for n in range(4000)}
    first = snapshots.write("a", files)
    shutil.rmtree(home / "cache")
    again = snapshots.write("b", files | {"d7/new": b"one more"})
    assert again["uploaded_bytes"] < first["bytes"] / 100


def test_losing_the_index_or_a_pack_costs_space_and_never_data(home):
    snapshots.write("a", {"file": DATA})
    max((home / "store/packs").iterdir(), key=lambda pack: pack.stat().st_size).unlink()
    assert 15 * MIB < snapshots.write("a", {"file": DATA})["new_bytes"] < 18 * MIB
    assert snapshots.read("a", "file", cache=home / "empty") == DATA
    shutil.rmtree(home / "store/index")
    assert snapshots.write("b", {"file": DATA})["new_bytes"] == len(DATA)
    assert snapshots.read("b", "file", cache=home / "empty too") == DATA


def test_fragmentation_stays_bounded_over_generations(monkeypatch):
    # This allowance would be negligible in a large snapshot, so it is turned off here.
    monkeypatch.setattr("snapfs.publish.reuse.FREE_SHORT_RUNS", 0)
    chance, data, stored = random.Random(1), bytearray(DATA), 0
    for _ in range(30):
        for at in chance.sample(range(len(data)), 4):
            data[at] ^= 1
        stored += snapshots.write("heap", {"pages": bytes(data)})["new_bytes"]
    with snapshots.reader() as reader:
        file = reader.open(Ref("heap")).open(b"pages")
        chunks = [extent.chunk for extent in file.extents(0, file.size)]
        assert file.read(0, file.size) == data
    assert len(list(neighbours(chunks, REQUEST_BYTES[FILL]))) <= len(data) // MIB * 1.5
    assert stored < 6 * len(data)
