"""An encrypted store shows no content, no file name and no id, in its bytes or in its names."""

from types import SimpleNamespace

from snapfs import Client, settings
from snapfs.chunker.ids import chunk_id
from snapfs.format import record
from snapfs.format.ref import Ref
from snapfs.publish import workset
from snapfs.repository import pins
from snapfs.store.directory import DirectoryStore
from tests.snapshots import flip, noise, reader, write
from tests.stores.kinds import on_both_kinds

encrypted = on_both_kinds()

NAME, NOTE = "patient-4711.csv", "the model of next quarter"
# Random bytes don't compress, so a plain pack holds them as they are.
FILES = {NAME: noise(600_000, 1), "small": noise(100, 2)}
# These make the snapshot store metadata blocks, which are chunks too.
MANY = {f"many/{number}": b"" for number in range(1500)}


def use_the_store(home):
    """Write every kind of object, and return what must stay secret, by name."""
    client = Client()
    secrets = {"the file's name": NAME.encode(), "the description": NOTE.encode()}
    secrets |= {f"the content of {name}": data[40:72] for name, data in FILES.items()}
    ids = [
        write("a", FILES | MANY, {"note": NOTE})["id"],
        write("gone", {"data": noise(1000, 3)})["id"],
    ]
    with reader(cache_size=0) as opened:
        repository, snapshot = opened.repository, opened.open(Ref("a"), recording=True)
        snapshot.open(NAME.encode()).read(0, 1)
        workset.save(settings.load(), snapshot)
        repository.pins.renew(snapshot.head)
        repository.pins.note_use(snapshot.id)
        packs = [path.name for path in home.glob("store/packs/*")]
        chunks = {chunk.id for pack in packs for chunk in repository.packs.contents(pack)}
        (garbage,) = opened.open(Ref("gone")).head.packs
    assert {chunk_id(FILES["small"]), snapshot.head.root.chunk(0).id} < chunks
    for id in [*map(bytes.fromhex, ids), *chunks]:
        secrets |= {f"the id {id.hex()}": id, f"the start of {id.hex()}": id[:8]}
    # Anyone who guesses the snapshot's id could compute this name.
    pin = record.serialize("pin", sorted(pins.keys_of(snapshot.head)))
    secrets["the renewed pin's name"] = chunk_id(b"0 " + pin)[:16]
    secrets["the name of the note of use"] = chunk_id(f"snapshots/{snapshot.id}".encode())[:16]

    flip(home / "store/packs" / garbage, 500)
    (problem,) = client.verify()["problems"]
    secrets["the damage mark's text"] = problem["problem"].encode()
    client.rm("gone")
    assert client.gc(grace=0)["snapshots"] == ids[1:]
    return secrets


def test_a_search_finds_every_secret_in_a_plain_store_and_none_in_an_encrypted_one(
    encrypted, home, monkeypatch
):
    monkeypatch.setattr(pins, "time", SimpleNamespace(time=lambda: 0))
    # This also keeps the objects that `gc` deletes, and those that it writes only for a moment.
    seen, put = [], DirectoryStore.put

    def spy(self, key, parts, **options):
        seen.append((key, b"".join(parts)))
        put(self, key, parts, **options)

    monkeypatch.setattr(DirectoryStore, "put", spy)
    secrets = use_the_store(home)
    kinds = {"refs", "snapshots", "packs", "worksets", "index", "pins", "doomed", "damaged"}
    assert {key.split("/")[0] for key, _ in seen} == kinds
    for path in (home / "store").rglob("*"):
        seen.append((str(path.relative_to(home)), path.read_bytes() if path.is_file() else b""))
    everything = b"\n".join(key.encode() + b"\n" + data for key, data in seen)

    found = {
        name
        for name, secret in secrets.items()
        for form in (secret, secret.hex().encode(), secret.hex().upper().encode())
        if form in everything
    }
    assert found == (set() if encrypted else secrets.keys())
