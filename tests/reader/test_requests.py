"""What reading costs in requests and bytes, counted by a link in front of MinIO."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapfs import settings
from snapfs.errors import CorruptError
from snapfs.format.ref import Ref
from snapfs.publish import workset
from snapfs.reader.ahead import ReadAhead
from tests import snapshots
from tests.snapshots import MIB, noise

DATA = noise(64 * MIB)
SCATTERED = [n * 2 * MIB for n in random.Random(1).sample(range(32), 32)]


@pytest.fixture
def stored(link):
    published = snapshots.write("big", {"file": DATA})
    link.reset()
    return published


@pytest.fixture
def no_hedging(monkeypatch):
    """Keep a pause of a busy machine from adding a hedged request to an exact count."""
    monkeypatch.setattr("snapfs.reader.stragglers.FLOOR", 3600)


def touch(snapshot, offsets):
    file = snapshot.open(b"file")
    for at in offsets:
        assert file.read(at, 4096) == DATA[at : at + 4096]


def record(offsets):
    with snapshots.reader(cache=settings.load().cache + "-recorder") as reader:
        snapshot = reader.open(Ref("big"), recording=True)
        touch(snapshot, offsets)
        return workset.save(reader.settings, snapshot)


def kinds(link):
    return [request.path.split("/")[-2] for request in link.requests()]


def test_the_first_byte_is_four_round_trips_away_and_nothing_is_listed(link, stored, no_hedging):
    with snapshots.reader() as reader:
        touch(reader.open(Ref("big"), hot=False), [40 * MIB])
    assert kinds(link) == ["big", "snapshots", "packs", "packs"]
    assert link.counters().fetched_bytes < 1.1 * MIB


def test_one_small_file_among_60000(link, no_hedging):
    files = {f"d{n % 300}/f{n}": b"%d" % n for n in range(60_000)}
    snapshots.write("many", files)
    link.reset()
    assert snapshots.read("many", "d145/f31345") == b"31345"
    assert link.counters().requests <= 5
    assert link.counters().fetched_bytes < MIB // 4


def test_holes_are_neither_stored_nor_fetched(link):
    published = snapshots.write("sparse", {"file": [b"start", 1 << 40, bytes(8 * MIB), b"end"]})
    assert published["uploaded_bytes"] < 2000
    with snapshots.reader() as reader:
        file = reader.open(Ref("sparse")).open(b"file")
        link.reset()
        assert file.read(1 << 40, 4 * MIB) == bytes(4 * MIB)
    assert link.counters().requests == 0


def test_a_chunk_is_fetched_once_however_many_wait(link, stored):
    with snapshots.reader() as reader, ThreadPoolExecutor(16) as pool:
        snapshot = reader.open(Ref("big"))
        touch(snapshot, [0])
        link.reset()
        link.shape(delay=0.1)
        list(pool.map(touch, [snapshot] * 16, [[MIB * 9]] * 16))
    assert len({request.range for request in link.requests()}) == 1
    # On a busy machine the request may be slow enough to get a hedged second request.
    assert link.counters().requests <= 2


def test_read_ahead_grows_on_sequential_reads_and_stays_away_from_random_ones(link, stored):
    def read(offsets, cache):
        link.reset()
        with snapshots.reader(cache=settings.load().cache + cache) as reader:
            file = reader.open(Ref("big")).open(b"file")
            ahead = ReadAhead(file)
            for at in offsets:
                ahead.note(at, 128 << 10)
                assert file.read(at, 128 << 10) == DATA[at : at + (128 << 10)]
        return link.counters()

    assert read(range(0, len(DATA), 128 << 10), "sequential").requests < 50
    assert read(SCATTERED[:8], "random").fetched_bytes < 8 * MIB


def test_a_straggler_gets_a_hedged_request(link, stored, monkeypatch):
    # The retry timeout is made so long that only a hedged request can finish the read.
    monkeypatch.setattr("snapfs.store.retry.FIRST_TIMEOUT", 3600)
    with snapshots.reader() as reader:
        snapshot = reader.open(Ref("big"))
        touch(snapshot, [0])
        link.reset()
        link.inject("stall", path="/packs/")
        touch(snapshot, [30 * MIB])
        first, second = link.requests()
    assert (first.fault, second.fault, first.range) == ("stall", None, second.range)


def test_a_working_set_turns_scattered_reads_into_a_few_requests(link, stored, cli):
    recorded = record(SCATTERED)
    assert cli.json("ls")[0]["id"] == stored["id"]
    link.reset()
    with snapshots.reader() as reader:
        snapshot = reader.open(Ref("big"))
        touch(snapshot, SCATTERED)
        ranges = snapshot.hot_ranges()
    assert len(set(link.requests())) <= 8
    assert [
        n for at in SCATTERED for n, (_, start, size) in enumerate(ranges) if 0 <= at - start < size
    ] == list(range(32))
    assert len(recorded.packs) == 1


@pytest.mark.minio
def test_long_runs_of_a_working_set_are_not_stored_twice(link, stored):
    record(range(0, len(DATA), 60_000))
    assert link.counters().uploaded_bytes < len(DATA) // 10


@pytest.mark.parametrize("harm", ["stale", "damaged", "pack gone", "pack damaged"])
def test_a_bad_working_set_costs_only_time(home, harm):
    id = snapshots.write("big", {"file": DATA[: 16 * MIB]})["id"]
    offsets = [at for at in SCATTERED if at < 16 * MIB]
    (pack,) = record([MIB] if harm == "stale" else offsets).packs
    if harm == "damaged":
        snapshots.flip(home / "store/worksets" / id, 40)
    elif harm == "pack gone":
        os.unlink(home / "store/packs" / pack)
    elif harm == "pack damaged":
        snapshots.flip(home / "store/packs" / pack, 100_000)
    with snapshots.reader() as reader:
        touch(reader.open(Ref("big")), offsets)


def test_a_prefetched_snapshot_opens_by_id_with_the_store_down(link, stored, cli):
    assert cli.json("prefetch", "big")["fetched_bytes"] >= len(DATA)
    assert cli.json("prefetch", "big")["fetched_bytes"] < 10_000
    link.inject("reset", None)
    assert snapshots.read(f"big@{stored['id']}", "file") == DATA


def test_prefetch_hot_takes_only_the_working_set(link, stored, cli):
    assert "has no working set" in cli.fails("prefetch", "big", "--hot")
    record(SCATTERED[:4])
    assert cli.json("prefetch", "big", "--hot")["fetched_bytes"] < 4 * MIB
    link.reset()
    with snapshots.reader() as reader:
        touch(reader.open(Ref("big")), SCATTERED[:4])
    assert "packs" not in kinds(link)


def test_damage_fails_one_chunk_and_no_other(home):
    snapshots.write("big", {"file": DATA[: 8 * MIB]})
    (pack,) = (home / "store/packs").iterdir()
    snapshots.flip(pack, pack.read_bytes().index(DATA[4 * MIB :][:32]))
    with snapshots.reader() as reader:
        snapshot = reader.open(Ref("big"))
        with pytest.raises(CorruptError, match=f"packs/{pack.name} is damaged"):
            snapshot.open(b"file").read(0, 8 * MIB)
        touch(snapshot, [0, 2 * MIB, 6 * MIB])


def test_a_pinned_id_refuses_another_snapshots_head(home):
    good, bad = (snapshots.write("a", {"file": data})["id"] for data in (b"good", b"bad"))
    os.replace(home / "store/snapshots" / bad, home / "store/snapshots" / good)
    with pytest.raises(CorruptError, match="another id"):
        snapshots.read(f"a@{good}", "file")


def test_a_full_link_gets_only_a_few_hedged_requests(link, stored):
    link.shape(total_rate=5e6)
    with snapshots.reader() as reader:
        assert reader.open(Ref("big")).open(b"file").read(0, 12 * MIB) == DATA[: 12 * MIB]
    assert link.counters().requests - len(set(link.requests())) <= 3
