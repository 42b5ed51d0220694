import os

import pytest

from snapfs import Client, NotFoundError, StoreError, UsageError, settings
from snapfs.format import history
from snapfs.format.ref import Ref
from snapfs.repository import Repository
from tests.snapshots import flip, read, write
from tests.stores.kinds import encrypted_only, on_both_kinds, plain_only

encrypted = on_both_kinds()


def versions(objects, ref, *contents):
    """Publish each content an hour after the last, and return the ids with the newest first."""
    ids = []
    for content in contents:
        objects.age(1 / 24)
        ids.insert(0, write(ref, {"f": content})["id"])
    return ids


def listed(client, ref):
    return [(row["id"], row["current"]) for row in client.history(ref)]


def test_each_snapshot_is_listed_once_and_can_be_rolled_back_to(client, objects, encrypted):
    third, second, first = versions(objects, "a", b"1", b"2", b"3")
    versions(objects, "a:other", b"4", b"5")
    client.gc()
    assert listed(client, "a") == [(third, True), (second, False), (first, False)]
    now, before, _ = client.history("a")
    assert (now["kind"], now["bytes"], now["until"]) == ("files", 1, None)
    assert before["until"] and bool(before["signer"]) == encrypted

    objects.age(1 / 24)
    client.tag(f"a@{first}", "a")
    assert read("a", "f") == b"1"
    assert listed(client, "a") == [(first, True), (third, False), (second, False)]


def test_a_removed_ref_has_a_history_until_gc_deletes_its_snapshots(client, objects):
    second, first = versions(objects, "a", b"1", b"2")
    objects.age(5)
    client.rm("a")
    client.gc()
    assert listed(client, "a") == [(second, False), (first, False)]
    objects.age(5)
    assert client.gc()["snapshots"] == [first]
    assert listed(client, "a") == [(second, False)]
    assert read(f"a@{second}", "f") == b"2"
    objects.age(5)
    client.gc()
    assert not objects("pins")
    with pytest.raises(NotFoundError, match="none that it has named is left"):
        client.history("a")


def test_a_gc_that_was_killed_before_it_removed_the_pins_leaves_no_entry(client, objects):
    second, first = versions(objects, "a", b"1", b"2")
    pins = {path: path.read_bytes() for path in objects("pins")}
    assert client.gc(grace=0)["snapshots"] == [first]
    for path, data in pins.items():
        path.write_bytes(data)
    assert listed(client, "a") == [(second, True)]


def test_damage_hides_only_its_own_entry(client, objects, caplog):
    _, _, first = versions(objects, "a", b"1", b"2", b"3")
    flip(objects.path / "refs/a/latest", 40)
    flip(max(objects("pins"), key=os.path.getmtime), 40)
    assert listed(client, "a") == [(first, False)]
    assert caplog.text.count("is damaged") == 2


@encrypted_only
def test_an_id_that_no_allowed_key_signed_for_this_ref_is_never_shown(
    client, objects, monkeypatch, caplog
):
    elsewhere = write("b", {"f": b"signed, but for another ref"})["id"]
    with monkeypatch.context() as patch:
        patch.delenv("SNAPFS_SIGNING_KEY")
        patch.delenv("SNAPFS_ALLOWED_SIGNERS")
        (unsigned,) = versions(objects, "a", b"0")
        unchecking = Client()
    second, first = versions(objects, "a", b"1", b"2")
    with Repository.open(settings.load()) as repository:
        repository.pins.pin([history.entry(Ref("a"), repository.refs.read(Ref("b")))], Ref("a"))

    assert listed(client, "a") == [(second, True), (first, False)]
    assert "it is not signed" in caplog.text and "made for another name" in caplog.text
    assert unsigned not in caplog.text and elsewhere not in caplog.text
    signed = {row["id"]: bool(row["signer"]) for row in unchecking.history("a")}
    assert signed == {second: True, first: True, unsigned: False, elsewhere: False}


@plain_only
def test_the_command_prints_a_row_for_each_snapshot(cli, client, objects):
    second, first = versions(objects, "a", b"1", b"2")
    rows = [line.split("\t") for line in cli("history", "a").stdout.splitlines()]
    until = client.history("a")[1]["until"]
    assert [row[3:] for row in rows] == [["current", second], [until, first]]
    assert cli.json("history", "a") == client.history("a")


@plain_only
def test_an_id_and_a_store_that_can_not_be_listed_are_refused(client):
    with pytest.raises(UsageError, match="Give a:latest, with no id"):
        client.history(f"a@{'0' * 64}")
    with pytest.raises(StoreError, match="can't be listed over HTTP"):
        Client("http://127.0.0.1:1/store").history("a")
