import os
import shutil

import pytest

from snapfs import CorruptError, NotFoundError, settings
from snapfs.format.ref import Ref
from snapfs.publish import workset
from snapfs.telemetry import trace
from tests.snapshots import MIB, flip, noise, read, reader, write
from tests.stores.kinds import on_both_kinds, plain_only

encrypted = on_both_kinds()

FILES = {"first": noise(MIB, 1), "d/second": noise(MIB, 2), "third": noise(MIB, 3)}
MANY = {f"{number:04}": b"%d" % number for number in range(2500)}


def harm(done):
    assert done["ok"] == (not done["damaged"])
    return {", ".join(each["refs"]): each["files"] for each in done["damaged"]}


def test_a_whole_store_passes_and_is_left_as_it_was(client, objects):
    write("a", FILES)
    write("b", MANY)
    before = objects("")
    full, quick = client.verify(), client.verify(quick=True)
    assert (full["ok"], full["snapshots"], full["problems"]) == (True, 2, [])
    assert full["checked_bytes"] > 3 * MIB
    assert quick == full | {"checked_bytes": 0}
    assert objects("") == before


def test_damage_is_named_whatever_the_cache_holds_and_publishing_repairs_it(client, objects, home):
    id = write("a", FILES)["id"]
    client.tag("a", "a:v1")
    write("sharing", {"copy": FILES["third"]})
    write("unharmed", {"copy": FILES["first"]})
    client.prefetch("a")
    flip(objects("packs")[0], MIB + MIB // 2)
    assert client.verify(quick=True)["ok"]
    assert client.verify("unharmed")["ok"]
    assert harm(client.verify("sharing")) == {"sharing:latest": ["copy"]}
    assert harm(client.verify()) == {"a:latest, a:v1": ["third"], "sharing:latest": ["copy"]}

    assert write("a", FILES)["id"] == id
    write("sharing", {"copy": FILES["third"]})
    assert client.verify()["ok"]
    shutil.rmtree(home / "cache")
    assert read("a:v1", "third") == FILES["third"]
    client.rm("unharmed")
    objects.age()
    client.gc()
    assert not objects("damaged")
    assert client.verify()["problems"] == []


@pytest.mark.parametrize(
    ("damage", "quick", "files"),
    [
        (os.unlink, True, sorted(FILES)),
        (lambda path: os.truncate(path, MIB + MIB // 2), True, ["d/second", "third"]),
        (lambda path: flip(path, -10), True, []),
        (lambda path: flip(path, 3), False, []),
    ],
    ids=["missing", "cut", "contents", "first line"],
)
def test_damage_to_a_pack_as_a_whole(damage, quick, files, client, objects):
    write("a", FILES)
    damage(objects("packs")[0])
    assert harm(client.verify(quick=quick)) == {"a:latest": files}
    write("a", FILES)
    assert client.verify()["ok"]


@pytest.mark.parametrize("kind", ["refs", "snapshots", "packs"])
def test_damaged_metadata(kind, client, objects):
    write("a", MANY)
    with reader(cache_size=0) as opened:
        metadata = objects.path / "packs" / opened.open(Ref("a")).head.root.chunk(0).pack
    flip(metadata if kind == "packs" else objects(kind)[0], 40)
    done = client.verify(quick=True)
    assert [each["metadata"] for each in done["damaged"]] == [True]
    assert [problem["key"].split("/")[0] for problem in done["problems"]] == [kind]
    write("a", MANY)
    assert client.verify()["ok"]


def test_damage_is_found_among_many_tiny_chunks(client, objects):
    files = {str(number): b"file %05d" % number for number in range(100)}
    write("a", files)
    assert client.verify()["ok"]
    with reader(cache_size=0) as opened:
        (extent,) = opened.open(Ref("a")).open(b"7").extents(0, len(files["7"]))
    flip(objects.path / "packs" / extent.chunk.pack, extent.chunk.end - 1)
    assert harm(client.verify()) == {"a:latest": ["7"]}


def test_damage_in_unused_data_is_kept_from_the_next_publish(client, objects):
    write("a", FILES)
    client.rm("a")
    flip(objects("packs")[0], 1000)
    done = client.verify()
    assert (done["ok"], len(done["problems"])) == (True, 1)
    write("b", FILES)
    assert client.verify("b")["ok"]


def test_a_damaged_working_set_harms_no_snapshot(client, objects):
    id = write("a", FILES)["id"]
    with reader() as opened:
        snapshot = opened.open(Ref("a"), recording=True)
        snapshot.open(b"third").read(0, 1)
        workset.save(settings.load(), snapshot)
    flip(objects("packs")[-1], 100)
    done = client.verify("a")
    assert done["ok"]
    assert f"worksets/{id}" in [problem["key"] for problem in done["problems"]]


@pytest.mark.parametrize("lose", [os.unlink, lambda path: flip(path, 30)])
@pytest.mark.parametrize("verb", ["verify", "gc"])
def test_a_lost_index_is_rebuilt_from_the_packs(verb, lose, client, objects, home):
    write("a", FILES)
    lose(objects("index")[0])
    shutil.rmtree(home / "cache")
    assert getattr(client, verb)()["reindexed_packs"] == 1
    assert write("b", FILES)["new_bytes"] == 0


def test_what_is_not_there_is_an_error(client):
    write("a", FILES)
    for ref in ("b", "a@" + "0" * 64):
        with pytest.raises(NotFoundError):
            client.verify(ref)


@pytest.mark.parametrize("kind", ["refs", "snapshots"])
def test_an_object_past_its_limit_is_refused_unread(kind, client, objects):
    write("a", FILES)
    os.truncate(objects(kind)[0], 1 << 40)
    before = trace.counters()["fetched_bytes"]
    with pytest.raises(CorruptError, match="over its limit"):
        read("a", "first")
    assert not client.verify(quick=True)["ok"]
    assert trace.counters()["fetched_bytes"] - before < 100_000


@plain_only
def test_a_wrong_store_is_not_called_whole(cli, bucket, tmp_path):
    for store in (f"{bucket}/typo", tmp_path, tmp_path / "absent"):
        done = cli("verify", "--store", store)
        assert done.stderr.count("Check --store") == 1
        assert "whole" not in done.stdout


def test_a_damaged_pin_is_named_and_harms_no_snapshot(client, objects):
    write("a", FILES)
    flip(pin := objects("pins")[0], 20)
    done = client.verify(quick=True)
    assert done["ok"]
    assert [problem["key"] for problem in done["problems"]] == [f"pins/{pin.name}"]
