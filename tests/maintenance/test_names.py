import pytest

from snapfs import CorruptError, NotFoundError, SnapfsError, UsageError
from snapfs.format import record
from tests.snapshots import flip, read, write


def refs(client):
    return {row["ref"]: row["id"] for row in client.ls()}


def test_a_tag_outlives_its_source(client, objects):
    id = write("a", {"f": b"data"})["id"]
    assert client.tag("a", "b:v1") == {"ref": "b:v1", "id": id}
    assert client.rm("a") == {"refs": ["a:latest"]}
    objects.age()
    client.gc()
    assert refs(client) == {"b:v1": id}
    assert read("b:v1", "f") == b"data"


def test_a_removed_snapshot_can_be_named_again_by_its_id(client, objects):
    id = write("a", {"f": b"data"})["id"]
    client.rm("a")
    objects.age()
    client.tag(f"a@{id}", "a")
    client.gc()
    assert read("a", "f") == b"data"


def test_a_doomed_snapshot_gets_no_new_name_unless_it_has_one(client, objects):
    id = write("a", {"f": b"data"})["id"]
    (objects.path / "doomed").mkdir()
    doomed = [f"packs/{path.name}" for path in objects("packs")]
    (objects.path / "doomed" / ("0" * 32)).write_bytes(record.serialize("doomed", doomed))
    client.tag(f"a@{id}", "b")
    with pytest.raises(SnapfsError, match="is removing it"):
        client.tag(f"other@{id}", "c")


def test_rm_by_id_removes_each_tag_of_that_name_for_it(client):
    id, other = write("a:1", {"f": b"1"})["id"], write("a:2", {"f": b"2"})["id"]
    client.tag("a:1", "a:3")
    client.tag("a:1", "b")
    assert client.rm(f"a@{id}") == {"refs": ["a:1", "a:3"]}
    assert refs(client) == {"a:2": other, "b:latest": id}


@pytest.mark.parametrize("tag", ["old", "latest"])
def test_rm_by_tag_and_id_removes_only_that_tag_and_only_for_that_id(tag, client):
    id, other = write("a:prod", {"f": b"1"})["id"], write("a:other", {"f": b"2"})["id"]
    client.tag("a:prod", f"a:{tag}")
    with pytest.raises(NotFoundError, match=f"a:{tag} doesn't name {other}"):
        client.rm(f"a:{tag}@{other}")
    assert client.rm(f"a:{tag}@{id}") == {"refs": [f"a:{tag}"]}
    assert refs(client) == {"a:prod": id, "a:other": other}


def test_a_damaged_ref_can_be_removed(client, objects):
    write("a", {"f": b"data"})
    flip(objects("refs")[0], 20)
    client.rm("a")
    assert not client.ls()


def test_no_name_is_given_to_a_snapshot_that_lacks_a_pack(client, objects):
    write("a", {"f": b"data"})
    objects("packs")[0].unlink()
    with pytest.raises(CorruptError, match="b:latest was left as it was"):
        client.tag("a", "b")
    assert [*refs(client)] == ["a:latest"]


def test_wrong_names(client):
    id = write("a", {"f": b"data"})["id"]
    for call in (
        lambda: client.rm("a:no"),
        lambda: client.rm(f"b@{id}"),
        lambda: client.tag("b", "c"),
    ):
        with pytest.raises(NotFoundError, match="snapfs ls"):
            call()
    for call in (lambda: client.rm("../a"), lambda: client.tag("a", f"b@{id}")):
        with pytest.raises(UsageError):
            call()
    assert refs(client) == {"a:latest": id}
