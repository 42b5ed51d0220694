import itertools
import os
import time
from types import SimpleNamespace

import pytest

from snapfs import Client, CorruptError, UsageError, settings
from snapfs.format.ref import Ref
from snapfs.maintenance import collect
from snapfs.repository import Repository, pins
from tests.maintenance.schedule import Command, Inline, MemoryStore
from tests.maintenance.served import IMAGE, KEY, OTHER_KEY, container, process, refs, store
from tests.snapshots import flip, read, write
from tests.stores.kinds import on_both_kinds, plain_only

encrypted = on_both_kinds()

DAY = 86_400


@pytest.fixture
def repository(encrypted):
    with Repository.open(settings.load()) as repository:
        yield repository


def removed(client, **options):
    return client.gc(unused="30d", **options)["refs"]


def test_an_unused_ref_goes_and_its_data_follows_after_the_grace_period(
    client, objects, repository
):
    id = process("model", b"1")
    repository.pins.note_use(id)
    objects.age(30)  # The last start may have been an hour after its note.
    assert removed(client) == []
    objects.age(1)
    assert client.gc()["refs"] == []
    before = objects("")
    said = client.gc(unused="30d", dry_run=True)
    assert (said["refs"], objects("")) == (["model:latest"], before)
    assert client.gc(unused="30d") == said | {"dry_run": False}
    assert refs(client) == []

    client.gc()
    assert [row["id"] for row in client.history("model")] == [id]
    assert read(f"model@{id}", "f", cache_size=0) == b"1"
    objects.age()
    client.gc()
    assert not objects("packs") and not objects("pins") and not objects("doomed")


def test_a_use_counts_long_after_its_pin_has_expired(client, objects, repository, monkeypatch):
    started, renewed, _ = (process(name, name.encode()) for name in ("started", "renewed", "idle"))
    objects.age(20)
    repository.pins.note_use(started)
    repository.pins.renew(repository.records.read_head(renewed))
    objects.age(20)
    client.gc()
    assert objects("pins") == objects("pins/used")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 99 * DAY)  # Only the store's clock counts.
    assert removed(client) == ["idle:latest"]
    objects.age(11)
    assert removed(client) == ["renewed:latest", "started:latest"]


def test_the_pin_of_a_worker_that_notes_no_use_counts(client, objects, repository):
    id = process("model", b"1")
    objects.age(31)
    repository.pins.pin([f"snapshots/{id}"])
    objects.age(8)
    assert removed(client) == []


def test_a_ref_that_a_user_has_ever_moved_stays(client, objects):
    old = process("rolled-back", b"1")
    process("rolled-back", b"2")
    client.tag(f"rolled-back@{old}", "rolled-back")
    process("model", b"3")
    client.tag("model", "model:stable")
    write("published", {"f": b"4"})
    write("served-later", {"f": b"5"}, {"runtime": "criu"})
    process("served-later", b"6")
    container("web", b"7", write("web", {"f": b"image"}, IMAGE)["id"])
    objects.age(31)
    assert removed(client) == ["model:latest", f"web:latest-{KEY[:12]}"]


def test_signing_a_ref_leaves_it_automatic(client, objects, encrypted):
    process("model", b"1")
    if encrypted:
        client.sign("model")
    objects.age(31)
    assert removed(client) == ["model:latest"]


def test_the_refs_that_lead_to_a_used_snapshot_stay(client, objects, repository):
    _, used, _, _ = (process("a", b"%d" % n, is_from_another_system=True) for n in range(4))
    process("a", b"4", OTHER_KEY)
    rootfs = store("web", b"image", IMAGE)
    also_used = container("web", b"5", rootfs)
    container("web", b"6", rootfs, OTHER_KEY)
    objects.age(31)
    for id in (used, also_used):
        repository.pins.note_use(id)
    assert removed(client) == [f"a:latest-{KEY[:10]}-3", f"web:latest-{OTHER_KEY[:12]}"]
    objects.age(31)
    assert len(removed(client)) == 7
    assert refs(client) == []


def test_a_ref_stays_while_cold_starts_find_their_image_through_it(client, objects, repository):
    rootfs = store("web", b"image", IMAGE)
    container("web", b"1", rootfs)
    objects.age(31)
    repository.pins.note_use(rootfs)  # So does `snapfs run web -- COMMAND`, which stores nothing.
    assert removed(client) == [f"web:latest-{KEY[:12]}"]


def test_damage_stops_it_before_it_removes_a_ref(client, objects):
    process("model", b"1")
    write("other", {"f": b"2"})
    flip(objects.path / "refs/other/latest", 40)
    objects.age(31)
    with pytest.raises(CorruptError, match="nothing was deleted"):
        removed(client)
    assert (objects.path / "refs/model/latest").exists()


@plain_only
def test_a_time_that_a_running_replica_could_miss_is_refused(client):
    for unused in ("59m", 0):
        with pytest.raises(UsageError, match="1h or more"):
            client.gc(unused=unused)
    with pytest.raises(UsageError, match="not a duration"):
        client.gc(unused="a while")


@plain_only
def test_a_slow_collection_leaves_the_ref(client, objects, monkeypatch, caplog):
    process("model", b"1")
    objects.age(31)
    monkeypatch.setattr(pins, "REMOVAL_START", -1)
    assert (removed(client), refs(client)) == ([], ["model:latest"])
    assert "too slow" in caplog.text and not objects("doomed")


@plain_only
def test_a_publisher_does_not_wait_for_a_collection_that_was_killed(objects, repository, caplog):
    repository.pins.announce_removal(Ref("model"))
    objects.age(1 / 24)
    write("model", {"f": b"1"})
    assert (read("model", "f"), caplog.text) == (b"1", "")


def races(monkeypatch):
    """Interleave a `tag` and a `gc` that finds its ref unused. Yield whether the tag has held."""
    stores, url = {}, os.environ["SNAPFS_STORE"]
    monkeypatch.setattr("snapfs.store._directory", stores.get)
    monkeypatch.setattr("concurrent.futures.ThreadPoolExecutor", Inline)
    # While the publisher waits, the collection runs to its end.
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: gc.advance())
    monkeypatch.setattr(pins, "time", clock)
    memory = stores[url] = MemoryStore(url)
    process("model", b"old")
    new = write("new", {"f": b"new"})["id"]
    memory.clock = 31 * DAY
    before, repository = dict(memory.objects), Repository.open(settings.load())
    for gc_writes, gc_reads, tag_writes in itertools.product(range(12), (0, 99), range(3)):
        memory.objects = dict(before)
        gc = Command(lambda: collect.collect(repository, Inline(), 7 * DAY, False, 30 * DAY), 0)
        tag = Command(lambda: Client().tag("new", "model"), 0)
        for command, *pause in [(gc, gc_writes, gc_reads), (tag, tag_writes, 99), (gc,), (tag,)]:
            if not command.done:
                command.advance(*pause)
        assert gc.done and tag.done
        yield "refs/model/latest" in memory.objects and repository.refs.read(Ref("model")).id == new


@plain_only
def test_a_ref_that_moves_during_a_collection_is_never_lost(monkeypatch):
    assert all(races(monkeypatch))


@plain_only
def test_it_is_lost_if_the_publisher_does_not_wait(monkeypatch):
    monkeypatch.setattr(pins.Pins, "_await_removal", lambda self, ref: None)
    assert not all(races(monkeypatch))
