"""Commands give the same results on worker processes as on threads."""

import logging
from contextlib import contextmanager

import pytest

from snapfs import Client, CorruptError, settings
from snapfs.chunker import codec
from snapfs.format.ref import Ref
from snapfs.publish import offload, packer, workset
from tests import keyed
from tests.snapshots import MIB, flip, noise, read, reader, write
from tests.stores.kinds import encrypted_only, on_both_kinds
from tests.workers.counts import worker_jobs

encrypted = on_both_kinds()

FILES = {"first": noise(4 * MIB, 1), "second": noise(4 * MIB, 2), "text": b"some words " * MIB}


@pytest.fixture(autouse=True)
def small_jobs(home, monkeypatch):
    monkeypatch.setenv("SNAPFS_WORKERS", "2")
    monkeypatch.setattr(offload, "WORTH_WORKERS", 1)
    monkeypatch.setattr(packer, "PACK_BYTES", MIB)


def test_a_copy_goes_to_a_bucket_and_back(bucket, tmp_path):
    for store in (tmp_path, f"{bucket}/other"):
        Client(store).init()
    id, jobs = write("a", FILES)["id"], worker_jobs()
    assert Client().copy("a", tmp_path)["id"] == id
    assert Client(tmp_path).copy("a", f"{bucket}/other")["id"] == id
    assert worker_jobs() >= jobs + 12
    assert read("a", "second", store=f"{bucket}/other") == FILES["second"]
    jobs = worker_jobs()
    assert Client(f"{bucket}/other").verify()["problems"] == []
    assert worker_jobs() >= jobs + 6


@pytest.mark.parametrize("workers", [0, 2])
def test_a_copy_keeps_the_stored_form(tmp_path, monkeypatch, workers):
    with monkeypatch.context() as patch:
        patch.setattr(codec, "MIN_SAVING", 1)  # Every chunk is stored raw.
        write("a", {"text": b"".join(b"%d " % number for number in range(500_000))})
    Client(tmp_path).init()
    done = Client(workers=workers).copy("a", tmp_path)
    assert done["uploaded_bytes"] > done["bytes"]
    assert Client(tmp_path).verify()["problems"] == []


def test_damage_is_named_and_is_not_copied(client, objects, tmp_path):
    write("a", FILES)
    flip(objects("packs")[0], MIB // 2)
    Client(tmp_path).init()
    with pytest.raises(CorruptError):
        client.copy("a", tmp_path)
    assert Client(tmp_path).ls() == []
    jobs, found = worker_jobs(), client.verify()
    assert worker_jobs() > jobs
    assert [len(each["files"]) for each in found["damaged"]] == [1]
    assert found == Client(workers=0).verify()


@pytest.fixture
def on_workers(caplog, monkeypatch):
    """Return a context in which workers must do so many jobs, and may fail none.

    A job that fails on a worker is repeated on a thread, so a right result alone shows nothing.
    """
    caplog.set_level(logging.DEBUG, "snapfs.workers")
    monkeypatch.setattr(
        "snapfs.reader.fetcher.Fetcher.expect", lambda self, _: self.workers.start(wait=True)
    )

    @contextmanager
    def expect(jobs):
        before = worker_jobs()
        yield
        assert "a job failed" not in caplog.text
        assert worker_jobs() >= before + jobs

    return expect


@encrypted_only
def test_workers_encrypt_and_decrypt(on_workers, tmp_path):
    (source := tmp_path / "source").mkdir()
    for name, data in FILES.items():
        (source / name).write_bytes(data)
    client = Client(cache_size=0)
    with on_workers(8):
        client.publish("a", source)
    with on_workers(1):
        client.extract("a", tmp_path / "out")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == FILES
    with on_workers(6):
        assert client.verify()["problems"] == []


@encrypted_only
def test_workers_copy_between_keys_and_the_working_set_comes_along(on_workers, home, tmp_path):
    id = write("a", FILES)["id"]
    with reader(cache_size=0) as opened:
        snapshot = opened.open(Ref("a"), recording=True)
        snapshot.open(b"second").read(MIB, 1)
        ranges = workset.save(settings.load(), snapshot).ranges
    assert [path for path, _, _ in ranges] == [b"second"]
    first, second = home / "key", keyed.new_key(tmp_path / "second-key")
    plain, other, last = (tmp_path / name for name in ("plain", "other", "last"))
    Client(other, key_file=second).init()
    Client(last).init()
    for source, target, keys in [
        (home / "store", plain, {"to_plain": True}),
        (plain, other, {"from_plain": True, "to_key_file": second}),
        (other, last, {"from_key_file": second, "to_key_file": first}),
    ]:
        with on_workers(6):
            done = Client(source).copy("a", target, **keys)
        assert (done["id"], done["working_set"]) == (id, True)
    assert Client(last).verify()["problems"] == []
    with reader(store=last, cache_size=0) as opened:
        assert opened.open(Ref("a")).hot_ranges() == ranges
    # The working set's own pack is enough for what it covers.
    with reader(store=last, cache_size=0) as opened:
        snapshot = opened.open(Ref("a"))
        file = snapshot.open(b"second")
        for pack in snapshot.head.packs:
            (last / "packs" / pack).unlink()
        assert file.read(MIB, 1) == FILES["second"][MIB : MIB + 1]
