"""`init`, the keys of one store, and copies between plain and encrypted stores."""

import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapfs import Client, LockedError, NotFoundError, SnapfsError, UsageError
from snapfs.repository import slots
from snapfs.store.directory import DirectoryStore
from tests.keyed import new_key, protect


@pytest.fixture
def keys(tmp_path):
    return [new_key(tmp_path / f"key{number}") for number in range(2)]


def id_of(key):
    return key.read_text().split("-")[2]


def test_init_leaves_a_store_with_data_as_it_is(cli, keys, tree, objects):
    assert "stays plain" in cli("init").stdout and not objects()
    Client().publish("tree", tree)
    before = objects()
    assert "already has data" in cli.fails("init", env={"SNAPFS_KEY_FILE": str(keys[0])})
    assert objects() == before


def test_init_leaves_an_encrypted_store_as_it_is(keys, objects):
    assert Client(key_file=keys[0]).init()["key"] == id_of(keys[0])
    before = objects()
    for key in (*keys, None):
        with pytest.raises(SnapfsError, match="already encrypted"):
            Client(key_file=key).init()
    assert objects() == before


def at_once(*calls):
    """Return whether each call succeeded. One that fails must give a message of snapfs's."""
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        try:
            return bool(call())
        except SnapfsError as error:
            return str(error)

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


@pytest.mark.parametrize("second", [0, 1], ids=["the same key", "another key"])
def test_of_two_inits_at_once_one_wins_and_its_data_opens(link, keys, tree, second):
    link.shape(delay=0.02)  # Each request of one then overlaps the same request of the other.
    clients = Client(key_file=keys[0]), Client(key_file=keys[second])
    outcomes = at_once(*(lambda c=c: c.init() and c.publish("tree", tree) for c in clients))
    assert outcomes.count(True) == 1
    assert "already encrypted" in outcomes[not outcomes.index(True)]
    winner = clients[outcomes.index(True)]
    assert len(winner.key_list()) == 1
    assert (done := winner.verify())["snapshots"] == 1 and done["problems"] == []


def test_two_removals_at_once_leave_a_key(link, keys):
    clients = [Client(key_file=key) for key in keys]
    clients[0].init()
    clients[0].key_add(keys[1])
    link.shape(delay=0.02)
    removals = (lambda c=c, k=k: c.key_remove(id_of(k)) for c, k in zip(clients, keys, strict=True))
    outcomes = at_once(*removals)
    assert outcomes.count(True) == 1 and "last key" in outcomes[kept := not outcomes.index(True)]
    assert [row["id"] for row in clients[kept].key_list()] == [id_of(keys[kept])]


@pytest.mark.parametrize("writes", [1, 2])
def test_a_killed_init_can_be_repeated(keys, tree, home, monkeypatch, writes):
    client, put, count = Client(key_file=keys[0]), DirectoryStore.put, itertools.count()

    def dying_put(*arguments, **options):
        if next(count) == writes:
            shutil.copytree(home / "store", home / "killed")
            raise KeyboardInterrupt
        put(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DirectoryStore, "put", dying_put)
        client.init()
    client = Client(home / "killed", key_file=keys[0])
    (claim,) = (home / "killed/keys").iterdir()
    monkeypatch.setattr(slots, "WAIT_SECONDS", 0)
    with pytest.raises(SnapfsError, match=f"If it was killed, delete keys/{claim.name}"):
        client.init()
    os.utime(claim, (0, 0))
    client.init()
    client.publish("tree", tree)
    assert client.verify()["problems"] == []


def test_keys_come_and_go_but_the_last_stays(cli, keys, tree):
    first, second = ({"SNAPFS_KEY_FILE": str(key)} for key in keys)
    cli("init", env=first)
    cli("publish", "tree", tree, env=first)
    assert "last key" in cli.fails("key", "remove", id_of(keys[0]), env=first)
    assert cli.json("key", "add", keys[1], env=first) == {"id": id_of(keys[1]), "added": True}
    assert "already opens" in cli("key", "add", keys[1], env=first).stdout
    listed = cli.json("key", "list", env=second)
    assert {row["id"]: row["current"] for row in listed} == {
        id_of(keys[0]): False,
        id_of(keys[1]): True,
    }
    cli("key", "remove", id_of(keys[0]).upper(), env=second)
    assert "doesn't open" in cli.fails("ls", env=first)
    assert "there is no key" in cli.fails("key", "remove", id_of(keys[0]), env=second)
    cli("extract", "tree", out := tree.with_name("out"), env=second)
    assert (out / "file").read_text() == "content"


@pytest.mark.parametrize("damage", ["a flipped bit", "the slot of another store"])
def test_a_damaged_slot_is_reported_and_does_not_count_as_a_key(keys, home, damage):
    client = Client(key_file=keys[0])
    client.init()
    client.key_add(keys[1])
    slot = home / "store/keys" / id_of(keys[1])
    if damage == "a flipped bit":
        slot.write_bytes((data := slot.read_bytes())[:40] + bytes([data[40] ^ 1]) + data[41:])
        with pytest.raises(LockedError, match="is damaged"):
            Client(key_file=keys[1]).ls()
    else:
        Client(home / "other", key_file=keys[1]).init()
        shutil.copy(home / "other/keys" / slot.name, slot)
    assert [problem["key"] for problem in client.verify()["problems"]] == [f"keys/{slot.name}"]
    with pytest.raises(SnapfsError, match="last key"):
        client.key_remove(id_of(keys[0]))
    assert client.key_add(keys[1])["added"]
    assert Client(key_file=keys[1]).verify()["problems"] == []


def test_the_marker_is_hidden_and_permanent(monkeypatch, tmp_path, tree, home):
    protect(monkeypatch, tmp_path, sign=False)
    client, name = Client(), "_snapfs:encrypted"
    marker = (path := home / "store/refs/_snapfs/encrypted").read_bytes()
    client.publish("tree", tree)
    assert [row["ref"] for row in client.ls()] == ["tree:latest"]
    for call in (client.rm, lambda n: client.tag("tree", n), lambda n: client.publish(n, tree)):
        with pytest.raises(UsageError, match="permanent"):
            call(name)
    client.gc(grace=0)
    assert path.read_bytes() == marker
    path.write_bytes(marker[:-1])
    with monkeypatch.context() as patch, pytest.raises(LockedError, match="no key is set"):
        patch.delenv("SNAPFS_KEY_FILE")
        Client().rm("other")
    path.unlink()
    assert [problem["key"] for problem in client.verify()["problems"]] == ["refs/_snapfs/encrypted"]
    assert path.exists() and client.verify()["problems"] == []


def test_the_slot_of_another_store_changes_nothing(keys, tree, home, objects):
    Client(key_file=keys[0]).init()
    Client(home / "other", key_file=keys[1]).init()
    shutil.copytree(home / "other/keys", home / "store/keys", dirs_exist_ok=True)
    client, before = Client(key_file=keys[1]), objects()
    for call in (lambda: client.publish("a", tree), lambda: client.key_remove(id_of(keys[0]))):
        with pytest.raises(LockedError, match="different stores"):
            call()
    assert objects() == before


def test_a_store_that_has_lost_its_slots_or_its_disk_says_so(monkeypatch, tmp_path, tree, home):
    protect(monkeypatch, tmp_path, sign=False)
    client = Client()
    id = client.publish("tree", tree)["id"]
    client.prefetch("tree")
    shutil.rmtree(home / "store/keys")
    for call in (client.ls, client.init):
        with pytest.raises(SnapfsError, match="from a backup"):
            call()
    shutil.rmtree(home / "store")
    with pytest.raises(LockedError, match="its disk is mounted"):
        client.ls()
    assert client.extract(f"tree@{id}", tmp_path / "out")["id"] == id


def test_in_a_plain_store_the_markers_name_is_like_any_other(tree):
    client = Client()
    client.publish("_snapfs:encrypted", tree)
    client.publish("tree", tree)
    assert len(client.ls()) == 2 and client.rm("_snapfs:encrypted")
    with pytest.raises(UsageError, match="not encrypted, so it has no keys"):
        client.key_list()


def test_a_copy_keeps_the_id_and_needs_a_key_or_a_flag_for_each_side(cli, keys, tree, tmp_path):
    id = Client().publish("tree", tree)["id"]
    first, second, plain = (tmp_path / name for name in ("first", "second", "plain"))
    Client(first, key_file=keys[0]).init()
    Client(second, key_file=keys[1]).init()
    own = {"SNAPFS_KEY_FILE": str(keys[0])}

    assert "--to-key-file" in cli.fails("copy", "tree", first)
    assert "--from-plain" in cli.fails("copy", "tree", first, "--to-key-file", keys[0], status=2)
    assert "--from-plain" in cli.fails("copy", "tree", first, env=own)
    assert cli.json("copy", "tree", first, "--from-plain", env=own)["id"] == id

    assert "--to-key-file" in cli.fails("copy", "tree", second, "--store", first, env=own)
    flags = "--store", first, f"--to-key-command=cat {keys[1]}"
    assert cli.json("copy", "tree", second, *flags, env=own)["id"] == id

    flags = "--store", second, "--from-key-file", keys[1]
    assert "--to-plain" in cli.fails("copy", "tree", plain, *flags, status=2)
    assert "--to-plain" in cli.fails("copy", "tree", plain, *flags, env=own)
    assert not plain.exists()
    assert cli.json("copy", "tree", plain, *flags, "--to-plain")["id"] == id
    Client(plain, tmp_path / "empty").extract(f"tree@{id}", tmp_path / "out")
    assert (tmp_path / "out/file").read_text() == "content"


def test_a_ref_and_the_key_slot_share_a_round_trip(link, monkeypatch, tmp_path, tree):
    protect(monkeypatch, tmp_path)
    client = Client(cache_size=0)
    client.publish("tree", tree)
    link.reset()
    client.extract("tree", tmp_path / "out")
    asked = [request.path.split("/")[3] for request in link.requests()]
    assert sorted(asked) == ["keys", "packs", "refs", "snapshots"]
    # If the slot never arrives, the ref has been asked for all the same.
    link.reset()
    link.inject("stall", None, path="/keys/")
    with pytest.raises(SnapfsError):
        Client(retry_deadline=0.3).extract("tree", tmp_path / "again")
    assert any("/refs/" in request.path for request in link.requests())


def test_a_cached_snapshot_opens_by_its_id_while_the_store_is_down(
    link, monkeypatch, tmp_path, tree
):
    protect(monkeypatch, tmp_path)
    client = Client()
    id = client.publish("tree", tree)["id"]
    client.prefetch("tree")
    with pytest.raises(NotFoundError):
        client.inspect(f"tree@{'0' * 64}")
    link.inject("reset", None)
    client.extract(f"tree@{id}", tmp_path / "out")
    assert (tmp_path / "out/file").read_text() == "content"
