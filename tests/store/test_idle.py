"""Pooled connections that a NAT has dropped cost at most one try, and old ones are never used."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from snapfs.store import connection, open_writable, retry

POOLED = 8
CALLS = {
    "read": lambda store: store.get("packs/a", limit=4),
    "write": lambda store: store.put("packs/b", [b"data"]) or b"data",
}


@pytest.fixture
def store(link, monkeypatch):
    monkeypatch.setattr(connection, "MAX_IDLE_SECONDS", 3600)
    monkeypatch.setattr("snapfs.store.boto.TIMEOUT_FACTOR", 1)
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    with closing(open_writable(os.environ["SNAPFS_STORE"], retry_deadline=15)) as opened:
        opened.put("packs/a", [b"data"])
        link.reset()
        yield opened


def fill_pool(store, link, call):
    link.shape(delay=0.2)
    with ThreadPoolExecutor(POOLED) as pool:
        # The pool already holds one connection from the first write.
        while link.counters().connections < POOLED - 1:
            list(pool.map(call, [store] * POOLED))
    link.shape()
    link.reset()


@pytest.mark.parametrize(("kind", "reset"), [("read", False), ("write", False), ("write", True)])
def test_one_dead_connection_empties_the_pool(kind, reset, store, link):
    fill_pool(store, link, CALLS[kind])
    link.forget_connections(reset)
    assert CALLS[kind](store) == b"data"
    # The delay makes the requests overlap, so that they use every connection in the pool.
    link.shape(delay=0.2)
    with ThreadPoolExecutor(POOLED) as pool:
        assert list(pool.map(CALLS[kind], [store] * POOLED)) == [b"data"] * POOLED
    assert link.counters().faults == 1


def test_a_stall_within_a_body_empties_the_pool(store, link):
    fill_pool(store, link, CALLS["read"])
    link.inject("stall_body")
    assert CALLS["read"](store) == b"data"
    assert link.counters().connections == 1


@pytest.mark.parametrize("kind", CALLS)
def test_old_connections_are_never_tried(kind, store, link, monkeypatch):
    fill_pool(store, link, CALLS[kind])
    assert CALLS[kind](store) == b"data"
    assert link.counters().connections == 0
    link.forget_connections()
    monkeypatch.setattr(connection, "MAX_IDLE_SECONDS", 0)
    assert CALLS[kind](store) == b"data"
    assert link.counters().faults == 0
