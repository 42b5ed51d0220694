"""`copy` and `verify` give the same results on worker processes as on threads."""

import pytest

from snapfs import Client, CorruptError
from snapfs.chunker import codec
from snapfs.publish import offload, packer
from tests.snapshots import MIB, flip, noise, read, write
from tests.workers.counts import worker_jobs

FILES = {"first": noise(4 * MIB, 1), "second": noise(4 * MIB, 2), "text": b"some words " * MIB}


@pytest.fixture(autouse=True)
def small_jobs(home, monkeypatch):
    monkeypatch.setenv("SNAPFS_WORKERS", "2")
    monkeypatch.setattr(offload, "WORTH_WORKERS", 1)
    monkeypatch.setattr(packer, "PACK_BYTES", MIB)


def test_a_copy_goes_to_a_bucket_and_back(bucket, tmp_path):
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
    done = Client(workers=workers).copy("a", tmp_path)
    assert done["uploaded_bytes"] > done["bytes"]
    assert Client(tmp_path).verify()["problems"] == []


def test_damage_is_named_and_is_not_copied(client, objects, tmp_path):
    write("a", FILES)
    flip(objects("packs")[0], MIB // 2)
    with pytest.raises(CorruptError):
        client.copy("a", tmp_path)
    assert Client(tmp_path).ls() == []
    jobs, found = worker_jobs(), client.verify()
    assert worker_jobs() > jobs
    assert [len(each["files"]) for each in found["damaged"]] == [1]
    assert found == Client(workers=0).verify()
