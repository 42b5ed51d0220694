import shutil
import time

import pytest

from snapfs import CorruptError, UsageError, settings
from snapfs.format.entry import Entry
from snapfs.format.ref import Ref
from snapfs.maintenance import segments
from snapfs.publish import workset
from snapfs.publish.writer import Writer
from snapfs.repository import pins
from tests.snapshots import FILE, FOLDER, MIB, flip, noise, read, reader, write

A, B = noise(MIB, 1), noise(MIB, 2)


def test_data_goes_only_after_the_grace_period(client, objects):
    id = write("a", {"f": A})["id"]
    objects.age()
    client.rm("a")
    waiting = client.gc()
    assert (waiting["packs"], waiting["waiting_bytes"]) == (0, objects("packs")[0].stat().st_size)
    assert read(f"a@{id}", "f") == A
    objects.age()
    done = client.gc()
    assert (done["snapshots"], done["packs"], done["kept_bytes"]) == ([id], 1, 0)
    assert done["freed_bytes"] > MIB
    assert not objects("")


def test_a_moved_tag_keeps_its_old_data_for_the_grace_period(client, objects):
    id = write("a", {"f": A})["id"]
    objects.age()
    write("a", {"f": B})
    client.gc()
    assert read(f"a@{id}", "f") == A


def test_a_dry_run_says_the_same_and_changes_nothing(client, objects):
    write("a", {"f": A})
    write("b", {"f": B})
    client.rm("a")
    objects.age()
    before = objects("")
    said = client.gc(dry_run=True)
    assert objects("") == before
    assert said["packs"] == 1
    assert client.gc() == said | {"dry_run": False}


def test_dead_space_is_what_no_name_uses_in_a_pack_that_stays(client, objects):
    write("a", {"f": A, "g": B})
    write("b", {"f": A})
    assert client.gc()["dead_bytes"] == 0
    client.rm("a")
    objects.age()
    assert MIB <= client.gc()["dead_bytes"] < MIB + 100
    assert read("b", "f") == A


def test_a_working_set_lives_and_goes_with_its_snapshot(client, objects):
    write("a", {"f": A, "g": B})
    with reader() as opened:
        snapshot = opened.open(Ref("a"), recording=True)
        snapshot.open(b"g").read(0, 1)
        workset.save(settings.load(), snapshot)
    objects.age()
    done = client.gc()
    assert (done["packs"], done["reindexed_packs"], len(objects("packs"))) == (0, 0, 2)
    client.rm("a")
    objects.age()
    client.gc()
    assert not objects("")


def test_abandoned_uploads_go_and_other_files_stay(client, objects):
    with Writer(settings.load()) as writer:
        writer.add(Entry(b"", FOLDER))
        writer.add(Entry(b"f", FILE), writer.write([A]))
        writer.finish()
    (objects.path / "unfinished" / ("0" * 32)).write_bytes(b"half")
    foreign = {objects.path / name / "notes.txt" for name in ("packs", "index", "unfinished")}
    for path in foreign:
        path.write_text("mine")
    assert client.gc()["packs"] == client.gc()["unfinished"] == 0
    objects.age()
    done = client.gc()
    assert (done["packs"], done["unfinished"]) == (1, 1)
    assert set(objects("")) == foreign


@pytest.mark.parametrize(("segment_bytes", "left"), [(8 << 20, 1), (100, 2)])
def test_segments_are_merged_once(segment_bytes, left, client, objects, home, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", segment_bytes)
    for number in range(5):
        write(f"s{number}", {"f": noise(1000, number)})
    done = client.gc()
    merged = objects("index")
    assert (done["segments_before"], done["segments_after"], len(merged)) == (5, left, left)
    client.gc()
    assert objects("index") == merged
    shutil.rmtree(home / "cache")
    assert write("again", {str(n): noise(1000, n) for n in range(5)})["new_bytes"] == 0


@pytest.mark.parametrize("kind", ["refs", "snapshots", "pins"])
def test_what_can_not_be_marked_stops_it(kind, client, objects):
    write("garbage", {"f": A})
    client.rm("garbage")
    objects.age()
    before = set(objects(""))
    write("a", {"f": B})
    flip(min(set(objects(kind)) - before), 20)
    with pytest.raises(CorruptError, match="nothing was deleted"):
        client.gc()
    assert before < set(objects(""))


def test_a_damaged_doomed_record_makes_a_publisher_trust_nothing(objects):
    write("a", {"f": A})
    (objects.path / "doomed").mkdir()
    (objects.path / "doomed" / ("0" * 32)).write_bytes(b"rot")
    assert write("b", {"f": A})["new_bytes"] == MIB


def test_ages_come_from_the_stores_clock(client, monkeypatch):
    id = write("a", {"f": A})["id"]
    client.rm("a")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 30 * 86_400)
    client.gc()
    assert read(f"a@{id}", "f") == A


def test_a_reader_keeps_its_snapshot_past_the_grace_period(client, objects, monkeypatch):
    monkeypatch.setattr(pins, "FIRST_RENEWAL", 0)
    write("a", {"f": A})
    with reader() as opened:
        snapshot = opened.open(Ref("a"))
        client.rm("a")
        objects.age()
        before = len(objects("pins"))
        with opened.repository.pins.renewing(lambda: [snapshot.head]):
            while len(objects("pins")) == before:
                time.sleep(0.01)
        client.gc()
        assert snapshot.open(b"f").read(0, MIB) == A


def test_a_fleet_shares_its_pins(objects):
    write("a", {"f": A})
    before = len(objects("pins"))
    with reader() as opened:
        for _ in range(20):
            opened.repository.pins.renew(opened.open(Ref("a")).head)
    # There are two new pins if the hour changed during the loop.
    assert len(objects("pins")) - before in (1, 2)


def test_a_publish_that_a_hasty_gc_overtakes_fails_and_moves_no_name(client):
    write("a", {"f": A})
    with Writer(settings.load()) as writer:
        writer.add(Entry(b"", FOLDER))
        writer.add(Entry(b"f", FILE), writer.write([B]))
        writer.finish()
        client.gc(grace=0)
        with pytest.raises(CorruptError, match="longer --grace"):
            writer.commit(Ref("a"))
    assert read("a", "f") == A


def test_a_short_grace_period_gets_a_warning_and_a_bad_one_is_refused(client, caplog):
    write("a", {"f": A})
    client.gc(grace="1d")
    assert not caplog.text
    client.gc(grace="90m")
    assert "not safe" in caplog.text
    for grace in ("soon", "-1d", -1, float("nan")):
        with pytest.raises(UsageError, match="not a duration"):
            client.gc(grace=grace)


def test_a_mistyped_store_is_not_created(client, objects, caplog):
    client.gc()
    assert "Check --store" in caplog.text
    assert not objects.path.exists()
