"""An open snapshot switches to the new head once it has been repaired by publishing it again."""

import subprocess
import sys
import threading

import pytest

from snapfs import Client, CorruptError, NotFoundError
from snapfs.format import table
from snapfs.format.ref import Ref
from snapfs.reader import NotReady
from snapfs.reader.whole import read_all
from snapfs.repository import pins
from tests.snapshots import MIB, noise, reader, write
from tests.stores.kinds import on_both_kinds
from tests.waiting import until

encrypted = on_both_kinds()

DATA = noise(2 * MIB)
FILES = {"memory/data": DATA, **{f"small/{number}": b"%d" % number for number in range(8)}}

DAMAGE = {
    "overwritten": lambda pack: pack.write_bytes(bytes(pack.stat().st_size)),
    "cut short": lambda pack: pack.write_bytes(pack.read_bytes()[:20]),
    "missing": lambda pack: pack.unlink(),
}


@pytest.fixture
def snapshot(monkeypatch):
    """A snapshot whose entries and extents both lie in metadata blocks outside its head."""
    for name, value in {"MIN_MEMBERS": 3, "END_ONE_IN": 1, "INLINE_ITEMS": 2}.items():
        monkeypatch.setattr(table, name, value)
    write("a", FILES)
    with reader(cache_size=0) as opened:
        yield opened.open(Ref("a"))


def damage(home, how="overwritten"):
    for pack in home.glob("store/packs/*"):
        DAMAGE[how](pack)


def repair():
    assert not Client().verify()["ok"]
    write("a", FILES)


def without_waiting(snapshot, read):
    """Read as a mount does: try without blocking, and retry once the data has arrived."""
    while True:
        try:
            with snapshot.reader.nowait():
                return read()
        except NotReady as pending:
            ready = threading.Event()
            pending.when_ready(ready.set)
            ready.wait()
            if pending.failure:
                raise pending.failure from None


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("run", [lambda _, read: read(), without_waiting], ids=["wait", "nowait"])
def test_an_open_file_fails_while_it_is_damaged_and_reads_once_repaired(snapshot, home, how, run):
    file = snapshot.open(b"memory/data")
    file.extents(0, file.size)
    damage(home, how)
    assert not snapshot.is_damaged
    with pytest.raises(CorruptError, match="snapfs verify"):
        run(snapshot, lambda: file.read(0, file.size))
    assert snapshot.is_damaged
    repair()
    assert run(snapshot, lambda: file.read(0, file.size)) == DATA


READS = {
    "find": lambda snapshot, _: snapshot.find(b"small/7").entry.size == 1,
    "names": lambda snapshot, _: len(snapshot.names(b"small")) == 8,
    "walk": lambda snapshot, _: len(list(snapshot.walk())) == snapshot.head.entries,
    "extents": lambda _, file: sum(e.size for e in file.extents(0, file.size)) == len(DATA),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_damaged_metadata_is_noted_and_repaired_too(snapshot, home, read):
    file = snapshot.open(b"memory/data")
    snapshot.reader.blocks.clear()
    snapshot.reader.fetcher.trim()
    damage(home)
    with pytest.raises(CorruptError):
        read(snapshot, file)
    assert snapshot.is_damaged
    repair()
    assert read(snapshot, file)


def test_a_reader_that_meets_only_repaired_damage_is_not_damaged(snapshot, home):
    node = snapshot.find(b"memory/data")
    steps = read_all(snapshot)
    next(steps)
    damage(home)
    repair()
    snapshot.reader.fetcher.trim()
    assert b"".join(d for e, _, d in steps if d and e.path == b"memory/data") == DATA
    assert snapshot.file(node).read(0, len(DATA)) == DATA  # The node is from before the repair.
    with pytest.raises(NotFoundError):
        snapshot.open(b"absent")
    assert not snapshot.is_damaged


def test_pins_follow_the_repaired_head(snapshot, home, monkeypatch):
    monkeypatch.setattr(pins, "FIRST_RENEWAL", 0.01)
    monkeypatch.setattr(pins, "RENEWAL", 0.01)
    repository, old = snapshot.reader.repository, set(snapshot.head.packs)
    damage(home)
    repair()
    earlier = repository.list_own("pins/").keys()

    def pinned():
        new = repository.list_own("pins/").keys() - earlier
        return {key for pin in new for key in repository.records.read_key_list(pin, "pin")}

    with repository.pins.renewing(lambda: [snapshot.head]):
        assert snapshot.open(b"memory/data").read(0, 1) == DATA[:1]
        assert old.isdisjoint(snapshot.head.packs)
        until(lambda: pinned() >= pins.keys_of(snapshot.head))


# This runs in a separate process, so that a broken server can't hang pytest on its own mount.
EMBEDDED = """
import subprocess, sys
from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.mount.embedded import serving
from snapfs.reader import Reader

with Reader(settings.load()) as reader:
    snapshot = reader.open(Ref("a"))
    with serving(reader, snapshot, sys.argv[1]):
        before = snapshot.is_damaged
        status = subprocess.call(["cat", f"{sys.argv[1]}/file"])
    print(before, status, snapshot.is_damaged)
"""


def test_a_read_through_the_embedded_mount_notes_damage(home, tmp_path):
    write("a", {"file": DATA})
    damage(home)
    command = [sys.executable, "-c", EMBEDDED, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "False 1 True\n", done.stderr
