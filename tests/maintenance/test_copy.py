import shutil
from pathlib import Path

import pytest

from snapfs import Client, CorruptError, StoreError, UsageError, settings
from snapfs.format.ref import Ref
from snapfs.publish import workset
from snapfs.telemetry import trace
from tests.snapshots import MIB, flip, noise, read, reader, write

FILES = {"first": noise(2 * MIB, 1), "second": noise(2 * MIB, 2)}


def test_every_kind_of_entry_keeps_the_id(tmp_path):
    source = Client(Path(__file__).parent.parent / "stores" / "v1")
    done = source.copy("sample", tmp_path)
    assert (done["id"], done["working_set"]) == (source.ls()[0]["id"], True)
    assert Client(tmp_path).verify()["problems"] == []


def test_only_what_is_missing_is_read_and_sent(client, tmp_path):
    write("a", FILES)
    write("b:v2", FILES | {"third": noise(MIB, 3)})
    client.copy("a", tmp_path)
    before = trace.counters()["fetched_bytes"]
    done = client.copy("b:v2", tmp_path)
    assert done["new_bytes"] == MIB
    assert done["uploaded_bytes"] < 1.1 * MIB > trace.counters()["fetched_bytes"] - before
    assert read("b:v2", "second", store=tmp_path) == FILES["second"]


def test_the_working_set_comes_along_with_its_metadata(client, objects, tmp_path):
    write("a", FILES | {f"many/{number}": b"%d" % number for number in range(2500)})
    with reader() as opened:
        snapshot = opened.open(Ref("a"), recording=True)
        snapshot.open(b"second").read(MIB, 1)
        snapshot.open(b"first").read(0, 1)
        snapshot.find(b"many/999")
        recorded = workset.save(settings.load(), snapshot)
    assert client.copy("a", tmp_path)["working_set"]
    assert client.copy("a", tmp_path)["uploaded_bytes"] < 200
    shutil.rmtree(objects.path)
    with reader(store=tmp_path) as opened:
        copied = opened.open(Ref("a")).workset
    assert (copied.ranges, len(copied.chunks)) == (recorded.ranges, len(recorded.chunks))
    assert Client(tmp_path).verify()["problems"] == []


def test_damage_does_not_spread_and_a_good_copy_repairs_it(client, objects, tmp_path):
    write("a", FILES)
    client.copy("a", tmp_path / "mirror")
    flip(objects("packs")[0], 1000)
    with pytest.raises(CorruptError):
        client.copy("a", tmp_path / "other")
    assert not Client(tmp_path / "other").ls()
    assert not client.verify()["ok"]
    Client(tmp_path / "mirror").copy("a", objects.path)
    assert client.verify()["ok"]


def test_a_web_server_takes_no_copy(client):
    write("a", FILES)
    with pytest.raises(StoreError, match="read-only"):
        client.copy("a", "http://127.0.0.1:1/store")


def test_a_mistaken_target_makes_no_folder(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a", {"f": b"data"})
    for target, way_out in (("s3:/bucket/x", "s3://bucket"), ("a:v2", "snapfs tag a a:v2")):
        with pytest.raises(UsageError, match=way_out):
            client.copy("a", target)
    assert not any(tmp_path.iterdir())
    assert client.copy("a", "./a:v2")["store"] == client.copy("a", "a:v2")["store"]
