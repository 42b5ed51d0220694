"""The retry policy, on MinIO behind a link that breaks requests."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from snapfs.errors import ReadOnlyError, StoreError, UnavailableError
from snapfs.store import open_store, open_writable, retry
from snapfs.telemetry import trace

DATA = random.Random(0).randbytes(1_000_000)
PASSING = ["throttle", "error", "expired", "reset", "lose_reply"]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)


def read(store, offset=10, length=900_000):
    with store.stream("packs/a", offset, length) as stream:
        return stream.read(1000) + stream.read(length - 1000)


@pytest.mark.parametrize("fault", [*PASSING, "cut", "stall", "stall_body", "ignore_range"])
def test_reads_get_past(fault, store, link, monkeypatch):
    store.put("packs/a", [DATA])
    monkeypatch.setattr(retry, "FIRST_TIMEOUT", 0.1)
    monkeypatch.setattr(retry, "MIN_TIMEOUT", 0.1)
    for call, expected in [
        (lambda: read(store), DATA[10:900_010]),
        (lambda: store.get("packs/a", limit=len(DATA)), DATA),
        (lambda: store.tail("packs/a", 1000), (DATA[-1000:], len(DATA))),
    ]:
        link.heal()
        link.reset()
        link.inject(fault, 1 if "stall" in fault else 3)
        assert call() == expected
        assert link.counters().faults


@pytest.mark.parametrize("fault", [*PASSING, "stall"])
def test_writes_get_past(fault, store, link, monkeypatch):
    store.put("packs/b", [b""])
    if fault == "stall":
        monkeypatch.setattr("snapfs.store.boto.TIMEOUT_FACTOR", 0.5)
        monkeypatch.setattr(retry, "FIRST_TIMEOUT", 0.5)
    for method in ("PUT", "DELETE", "GET"):
        link.inject(fault, 1, method=method)
    store.put("packs/a", [DATA[:5], DATA[5:]])
    store.delete("packs/b")
    assert [item.key for item in store.list("packs/")] == ["packs/a"]
    assert link.counters().faults == 3
    assert store.get("packs/a", limit=len(DATA)) == DATA


def test_a_listing_that_is_cut_is_not_taken_for_whole(store, link):
    for name in "abc":
        store.put(f"refs/{name}/latest", [])
    link.inject("cut", 2)
    assert len(list(store.list("refs/"))) == 3


def test_a_cut_range_resumes_where_it_stopped(store, link):
    store.put("packs/a", [DATA])
    link.reset()
    link.inject("cut", 5)
    before = trace.counters()
    assert read(store) == DATA[10:900_010]
    assert link.counters()[:2] == (6, 900_000)
    assert trace.counters() - before == {"requests": 6, "fetched_bytes": 900_000, "retries": 5}


@pytest.mark.minio
def test_a_put_is_one_request_and_reads_share_a_connection(store, link):
    store.put("packs/a", [DATA])
    assert link.counters()[:3] == (1, 0, len(DATA))
    link.reset()
    for _ in range(5):
        read(store)
    assert link.counters().connections == 1


def test_a_refusal_is_not_tried_again(store, link):
    link.inject("deny", None)
    with pytest.raises(StoreError, match="s3:ListBucket"):
        read(store)
    with pytest.raises(ReadOnlyError, match="AccessDenied"):
        store.put("packs/a", [DATA])
    assert link.counters().requests == 2


def test_a_long_outage_ends_at_the_deadline(link, bucket):
    link.inject("throttle", None)
    with closing(open_writable(bucket, retry_deadline=0.2)) as store:
        for call in (lambda: read(store), lambda: store.put("packs/a", [])):
            with pytest.raises(UnavailableError, match=r"SlowDown.*SNAPFS_RETRY_DEADLINE"):
                call()


@pytest.mark.parametrize("listening", [False, True])
def test_a_store_that_never_answered_fails_early(listening, monkeypatch):
    monkeypatch.setattr(retry, "DEADLINE", 10_000)
    monkeypatch.setattr(retry, "FIRST_CONTACT_DEADLINE", 0.1)
    monkeypatch.setattr(retry, "FIRST_TIMEOUT", 0.1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        store = open_store(f"http://user:hunter2@127.0.0.1:{silent.getsockname()[1]}/s?sig=hunter2")
        with pytest.raises(UnavailableError, match="Check its address") as caught:
            store.get("refs/a/b", limit=100)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("fault", ["stall", "throttle"])
def test_close_ends_a_waiting_read(fault, link, bucket, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_TIMEOUT", 3600)
    link.inject(fault, None)
    store = open_store(bucket, retry_deadline=3600)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(read, store)
        while not link.counters().faults:
            assert not waiting.done()
        store.close()
        assert isinstance(waiting.exception(), UnavailableError)
