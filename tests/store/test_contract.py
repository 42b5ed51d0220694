"""One suite that every kind of store passes."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from snapfs.errors import CorruptError, NotFoundError
from snapfs.store import open_store, open_writable
from snapfs.telemetry import trace
from tools import servers
from tools.link import Link

DATA = random.Random(0).randbytes(3_000_000)
# CI always tests SeaweedFS. Elsewhere it is skipped if missing, and tools/setup reports that.
S3 = ["minio", *(["seaweedfs"] if servers.find("weed") or os.environ.get("CI") else [])]


def on(*kinds):
    return pytest.mark.parametrize("stores", kinds, indirect=True)


everywhere = on("directory", "http", *S3)
writable = on("directory", *S3)


@pytest.fixture(scope="module")
def buckets():
    return {}


@pytest.fixture
def stores(request, tmp_path, monkeypatch, nginx, buckets):
    """The store under test, and one that writes to it."""
    with ExitStack() as stack:
        url = source = str(tmp_path / "a store")
        if request.param == "http":
            url = f"http://127.0.0.1:{stack.enter_context(nginx(f'root {tmp_path};'))}/a store/"
        elif request.param in S3:
            server = request.getfixturevalue(request.param)
            for name, value in server.environment().items():
                monkeypatch.setenv(name, value)
            if server not in buckets:
                buckets[server] = server.bucket()
            url = source = f"{buckets[server]}/{tmp_path.name} ü+%"
        yield (
            stack.enter_context(closing(open_store(url))),
            stack.enter_context(closing(open_writable(source))),
        )


@everywhere
def test_get_returns_the_parts_joined(stores):
    store, writer = stores
    writer.put("packs/a", [DATA[:10], b"", memoryview(DATA)[10:]])
    writer.put("refs/a.b/c_d-e", [])
    assert store.get("packs/a", limit=len(DATA)) == DATA
    assert store.get("refs/a.b/c_d-e", limit=0) == b""
    with pytest.raises(CorruptError, match="over its limit"):
        store.get("packs/a", limit=len(DATA) - 1)


@everywhere
def test_a_range_is_one_request(stores):
    store, writer = stores
    writer.put("packs/a", [DATA])
    before = trace.counters()
    with store.stream("packs/a", 5, 2_000_000) as stream:
        pieces = [stream.read(size) for size in (0, 1, 99_999, 1_900_000)]
    assert b"".join(pieces) == DATA[5:2_000_005]
    assert trace.counters() - before == {"requests": 1, "fetched_bytes": 2_000_000}


@everywhere
def test_an_abandoned_range_does_not_reach_the_next_read(stores):
    store, writer = stores
    writer.put("packs/a", [DATA])
    for offset in (0, 7, 2_999_990):
        with store.stream("packs/a", offset, len(DATA)) as stream:
            assert stream.read(10) == DATA[offset : offset + 10]


@everywhere
def test_a_range_past_the_end_is_corrupt(stores):
    store, writer = stores
    writer.put("packs/a", [b"0123456789"])
    for offset in (5, 10, 500):
        with (
            pytest.raises(CorruptError, match="ends before"),
            store.stream("packs/a", offset, 6) as stream,
        ):
            stream.read(6)


@everywhere
def test_tail(stores):
    store, writer = stores
    writer.put("packs/a", [DATA])
    writer.put("packs/short", [b"abc"])
    writer.put("packs/empty", [])
    assert store.tail("packs/a", 300_000) == (DATA[-300_000:], len(DATA))
    assert store.tail("packs/a", 0) == (b"", len(DATA))
    assert store.tail("packs/short", 100) == (b"abc", 3)
    assert store.tail("packs/empty", 100) == (b"", 0)


@everywhere
def test_a_missing_key_is_not_found(stores):
    store, writer = stores
    writer.put("packs/a", [b"a"])
    with pytest.raises(NotFoundError):
        store.get("packs/b", limit=1)
    with pytest.raises(NotFoundError):
        store.tail("refs/b/c", 1)
    with pytest.raises(NotFoundError), store.stream("packs/b", 0, 1) as stream:
        stream.read(1)


@everywhere
def test_many_threads_share_a_store(stores):
    store, writer = stores
    writer.put("packs/a", [DATA])

    def read(offset):
        with store.stream("packs/a", offset, 30_000) as stream:
            return stream.read(30_000)

    with ThreadPoolExecutor(32) as pool:
        assert b"".join(pool.map(read, range(0, len(DATA), 30_000))) == DATA


@writable
def test_a_reader_sees_the_old_object_or_the_new_one(stores):
    store, _ = stores
    versions = [bytes([n]) * 100_000 for n in range(8)]
    store.put("refs/a/b", versions[:1], mutable=True)
    with ThreadPoolExecutor(1) as pool:
        writes = [pool.submit(store.put, "refs/a/b", [data], mutable=True) for data in versions]
        while not writes[-1].done():
            assert store.get("refs/a/b", limit=100_000) in versions
    assert store.get("refs/a/b", limit=100_000) == versions[-1]


@writable
def test_list_and_delete(stores):
    store, _ = stores
    assert list(store.list("refs/")) == []
    for key in ("refs/a/x", "refs/a/y", "refs/b/x", "refsx/c", "packs/d"):
        store.put(key, [key.encode()])
    store.delete("refs/a/y")
    store.delete("refs/a/y")
    found = sorted(store.list("refs/"))
    assert [(item.key, item.size) for item in found] == [("refs/a/x", 8), ("refs/b/x", 8)]
    assert all(abs(item.modified - time.time()) < 600 for item in found)
    assert store.clear_unfinished(time.time() + 1) == 0


@on("minio")
def test_list_goes_past_one_page(stores):
    store, _ = stores
    keys = {f"pins/{n}" for n in range(1010)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store.put(key, []), keys))
    assert sorted(item.key for item in store.list("pins/")) == sorted(keys)


@pytest.mark.minio
@pytest.mark.parametrize("kind", S3)
def test_a_bit_flipped_on_the_way_up_is_not_stored(kind, request, monkeypatch):
    server = request.getfixturevalue(kind)
    with Link(server.port) as link:
        for name, value in server.environment(link.endpoint).items():
            monkeypatch.setenv(name, value)
        link.inject("flip_upload", 2)
        with closing(open_writable(server.bucket())) as store:
            store.put("packs/a", [DATA])
            assert link.counters().faults == 2
            assert store.get("packs/a", limit=len(DATA)) == DATA
