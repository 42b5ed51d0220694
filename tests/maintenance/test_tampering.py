"""In an encrypted store, an object that was changed in any way is damage, and never data."""

import shutil

import pytest
from msgspec.structs import replace

from snapfs import Client, CorruptError, LockedError, settings
from snapfs.chunker import codec
from snapfs.chunker.ids import chunk_id
from snapfs.crypto import key as user_key
from snapfs.format import keys, record
from snapfs.format.pack import PackBuilder
from snapfs.format.ref import Ref
from snapfs.format.slot import MARKER, KeySlot
from snapfs.publish import workset
from snapfs.repository import Repository
from tests import keyed
from tests.snapshots import noise, read, reader, write

# The two snapshots have the same layout, so that only a check can tell their objects apart.
DATA = {"a": noise(5000, 1), "b": noise(5000, 2)}


class TwinStore:
    """An encrypted, signed store with two objects of each kind: one for `a`, and one for `b`."""

    def __init__(self, home, repository):
        self.folder, self.repository = home / "store", repository
        self.keys = {name: self._fill(name) for name in DATA}
        self.other_key = keyed.new_key(home / "other-key")
        self.keys["a"]["key"] = keys.SLOTS + user_key.of(repository.settings).id
        self.keys["b"]["key"] = keys.SLOTS + Client().key_add(self.other_key)["id"]
        self.keys["a"]["marker"], self.keys["b"]["marker"] = MARKER.key, Ref("b").key
        shutil.rmtree(home / "cache")

    def _fill(self, name):
        repository = self.repository
        earlier = repository.list_own(keys.INDEX).keys()
        id = write(name, {"data": DATA[name]})["id"]
        (index,) = repository.list_own(keys.INDEX).keys() - earlier
        with reader(cache_size=0) as opened:
            snapshot = opened.open(Ref(name), recording=True)
            snapshot.open(b"data").read(0, 1)
            (hot,) = workset.save(repository.settings, snapshot).packs
        (pack,), fresh = snapshot.head.packs, keys.fresh_name()
        repository.records.write_key_list(keys.PINS + fresh, "pin", [keys.SNAPSHOTS + id])
        repository.records.write_key_list(keys.DOOMED + fresh, "doomed", [keys.PACKS + fresh])
        repository.records.mark_damaged(fresh, "it is damaged")
        return {
            "ref": Ref(name).key,
            "head": keys.SNAPSHOTS + id,
            "pack": keys.PACKS + pack,
            "hot pack": keys.PACKS + hot,
            "workset": keys.WORKSETS + id,
            "index": index,
            "pin": keys.PINS + fresh,
            "doomed": keys.DOOMED + fresh,
            "damaged": keys.DAMAGED + fresh,
        }

    def path(self, kind, name="a"):
        return self.folder / self.repository.encryption.stored_key(self.keys[name][kind])

    def plain(self, kind):
        """Return what a plain store would hold in place of an object."""
        key, encryption = self.keys["a"][kind], self.repository.encryption
        if key.startswith(keys.PACKS):
            pack = PackBuilder(key.removeprefix(keys.PACKS))
            pack.add(chunk_id(DATA["a"]), len(DATA["a"]), codec.encode(DATA["a"]))
            return b"".join(pack.finish())
        if kind == "key":
            slot = KeySlot.parse(self.path(kind).read_bytes(), key)
            return replace(slot, master=encryption.grant()).serialize()
        return record.serialize("ref", b"") if kind == "marker" else encryption.get(key, None)


def flipped(store, kind):
    """Flip a bit of the ciphertext: in a pack's chunk, a slot's master key or a record's body."""
    data = bytearray(store.path(kind).read_bytes())
    data[{"marker": 24, "key": 40}.get(kind, 60)] ^= 1
    return bytes(data)


def flipped_under_a_new_checksum(store, kind):
    if "pack" not in kind:
        data = flipped(store, kind)[:-32]
        return data + chunk_id(data)
    # A pack's only checksum is that of its list of contents.
    data = bytearray(store.path(kind).read_bytes())
    data[-40] ^= 1
    data[-36:-4] = chunk_id(data[-4 - int.from_bytes(data[-4:], "little") : -36])
    return bytes(data)


CHANGES = {
    "flipped": flipped,
    "new checksum": flipped_under_a_new_checksum,
    "swapped": lambda store, kind: store.path(kind, "b").read_bytes(),
    "plain": TwinStore.plain,
}


@pytest.fixture
def store(home, monkeypatch):
    keyed.protect(monkeypatch, home)
    with Repository.open(settings.load(), writable=True) as repository:
        yield TwinStore(home, repository)


@pytest.fixture(params=CHANGES)
def how(request):
    return request.param


@pytest.fixture
def change(store, how):
    """Return a function that changes the object of one kind, and returns its key."""

    def change(kind):
        store.path(kind).write_bytes(CHANGES[how](store, kind))
        return store.keys["a"][kind]

    return change


def problems(**chosen):
    return {each["key"] for each in Client(**chosen).verify()["problems"]}


def test_the_unchanged_store_is_whole(store):
    assert problems() == set()
    assert {name: read(name, "data") for name in DATA} == DATA
    assert store.repository.pins.doomed({"packs/wanted"}) == set()


@pytest.mark.parametrize("kind", ["ref", "head"])
def test_a_ref_or_a_head_fails_the_read_and_stops_gc(kind, change):
    key = change(kind)
    with pytest.raises(CorruptError):
        read("a", "data")
    with pytest.raises(CorruptError, match="nothing was deleted"):
        Client().gc(grace=0)
    assert problems() == {key}
    write("a", {"data": DATA["a"]})
    assert read("a", "data") == DATA["a"]


def test_a_pack_gives_no_wrong_byte_and_is_not_reused(store, change, how):
    for kind in ("workset", "hot pack"):  # Otherwise the working set's copy would be used.
        store.path(kind).unlink()
    key = change("pack")
    if how == "new checksum":  # A read doesn't need the list of contents.
        assert read("a", "data", cache_size=0) == DATA["a"]
    else:
        with pytest.raises(CorruptError):
            read("a", "data", cache_size=0)
    assert problems() == {key}
    assert write("a", {"data": DATA["a"]})["new_bytes"] == len(DATA["a"])
    assert read("a", "data", cache_size=0) == DATA["a"]


@pytest.mark.parametrize("kind", ["workset", "hot pack"])
def test_a_start_does_without_the_working_set(kind, store, change):
    key = change(kind)
    assert read("a", "data") == DATA["a"]
    with reader() as opened:
        assert (opened.open(Ref("a")).workset is None) == (kind == "workset")
    assert problems() == {key, store.keys["a"]["workset"]}


def test_an_index_segment_is_rebuilt_from_the_packs(store, change):
    change("index")
    assert Client().verify()["reindexed_packs"] == 1
    assert not store.path("index").exists()
    assert write("c", {"data": DATA["a"]})["new_bytes"] == 0


def test_a_pin_is_named_and_stops_gc_unless_it_is_plain(change, how):
    assert {change("pin")} == problems()
    if how == "plain":  # An earlier release wrote it, and that can't read any snapshot here.
        assert Client().gc()["snapshots"] == []
    else:
        with pytest.raises(CorruptError, match="nothing was deleted"):
            Client().gc()


def test_a_doomed_record_counts_as_listing_everything(store, change):
    change("doomed")
    assert store.repository.pins.doomed({"packs/wanted"}) == {"packs/wanted"}


def test_a_damage_mark_is_unreadable_and_still_counts(store, change):
    key, records = change("damaged"), store.repository.records
    with pytest.raises(CorruptError):
        records.read(key, lambda data, _: data)
    assert key.removeprefix(keys.DAMAGED) in records.damaged_packs()


def test_a_key_slot_opens_nothing_and_another_key_repairs_it(store, change, home):
    key = change("key")
    with pytest.raises(LockedError, match="is damaged"):
        read("a", "data")
    assert problems(key_file=store.other_key) == {key}
    assert Client(key_file=store.other_key).key_add(home / "key")["added"]
    assert read("a", "data") == DATA["a"]


def test_the_marker_is_never_needed_for_a_read_and_verify_restores_it(store, change, how):
    key = change("marker")
    assert read("a", "data") == DATA["a"]
    if how not in ("flipped", "plain"):  # It is whole, so it may be another store's.
        with pytest.raises(LockedError, match=f"delete {key}"):
            problems()
        store.path("marker").unlink()
    assert problems() == {key} and problems() == set()
