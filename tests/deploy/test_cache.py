"""The shipped nginx configuration, between readers and MinIO."""

import random
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import snapfs
from tools import nginx

DATA = random.Random(1).randbytes(12 << 20)


@pytest.fixture
def cached(minio, bucket, link, tmp_path):
    nginx.allow_anonymous_reads(minio, bucket)
    with nginx.cache(tmp_path / "nginx", link.port) as url:
        yield bucket.replace("s3:/", url)


def test_eight_workers_cost_the_store_little_more_than_one(cached, link, tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    snapfs.Client().publish("model", tmp_path / "file")
    link.shape(delay=0.03)
    link.reset()

    def work(number):
        snapfs.Client(cached, tmp_path / f"cache{number}").extract("model", tmp_path / f"{number}")
        return (tmp_path / f"{number}" / "file").read_bytes() == DATA

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert link.counters().fetched_bytes <= 1.3 * len(DATA)


def test_a_moved_tag_shows_at_once_and_only_reads_pass(cached, tmp_path):
    for content in ("one", "two"):
        (tmp_path / "file").write_text(content)
        id = snapfs.Client().publish("packs:abc", tmp_path / "file")["id"]
        assert snapfs.Client(cached).inspect("packs:abc")["id"] == id
    with pytest.raises(snapfs.NotFoundError):
        snapfs.Client(cached).inspect("missing")
    for method, path, status in (("DELETE", "refs/packs/abc", 405), ("GET", "index/", 404)):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(urllib.request.Request(f"{cached}/{path}", method=method))
        with refusal.value:
            assert refusal.value.status == status


def test_an_encrypted_store_is_cached_but_a_removed_key_fails_at_once(cached, keys, link, tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    admin, other = snapfs.Client(), tmp_path / "other-key"
    admin.init()
    admin.publish("model", tmp_path / "file")
    other_id = admin.key_new(other)["id"]
    admin.key_add(other)

    def work(name):
        snapfs.Client(cached, tmp_path / f"{name}-cache", key_file=other).extract(
            "model", tmp_path / name
        )
        return (tmp_path / name / "file").read_bytes()

    assert work("first") == DATA
    link.reset()
    assert work("second") == DATA
    assert link.counters().fetched_bytes < 10_000
    admin.key_remove(other_id)
    with pytest.raises(snapfs.LockedError, match="doesn't open the store"):
        work("third")
