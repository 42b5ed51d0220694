"""The real publish, tag, rm, copy and gc, interleaved at each store call, with crashes.

After every write, each named snapshot must read back whole, and so must each one that a reader
opened within the grace period. To show that the search is strong enough, it must also find the data
loss when a safety step is removed from a command.
"""

import itertools
import os
import shutil
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from snapfs import Client, NotFoundError, SnapfsError
from snapfs.format import keys
from snapfs.format.ref import Target
from snapfs.maintenance import collect
from snapfs.repository import Repository, pins, slots
from snapfs.repository.pins import Pins
from snapfs.repository.refs import Refs
from snapfs.settings import load
from tests import snapshots
from tests.maintenance.schedule import Command, Inline, MemoryStore
from tests.stores.kinds import on_both_kinds

encrypted = on_both_kinds()

# The grace period is in ticks of the store's clock. No command lasts longer than one tick.
GRACE = 4
# The trees share a chunk, so one snapshot comes to rely on the packs of another.
TREES = [{"x": b"shared"}, {"x": b"shared", "y": b"own"}]

names = st.sampled_from("ab")
trees = st.sampled_from(range(len(TREES)))
# A command either runs to its end, or pauses just before one of its writes or any other call.
writes = st.sampled_from(range(7))
pauses = st.just(()) | st.tuples(writes) | st.tuples(writes, st.sampled_from(range(32)))
commands = st.integers(0, 2)


class Lost(AssertionError):
    pass


class Fleet(RuleBasedStateMachine):
    stores = None  # The in-memory stores, keyed by URL.
    ids = None  # The snapshot id of each tree in `TREES`.

    def __init__(self):
        super().__init__()
        self.url = os.environ["SNAPFS_STORE"]
        self.store = self.stores[self.url] = MemoryStore(self.url, self.check)
        self.repository = Repository.open(load())
        self.running, self.readers, self.failed = [], [], False
        self.numbers = itertools.count()
        keys.fresh_name = lambda: f"{next(self.numbers):032x}"
        shutil.rmtree(os.environ["SNAPFS_CACHE"], ignore_errors=True)
        Client().init()
        self.permanent = dict(self.store.objects)  # The marker and the key slot, if there is a key.

    @initialize(
        tree=trees, kept=st.sampled_from([None, None, 0, 1]), before=st.sampled_from(range(5))
    )
    def start_to_collect_old_garbage(self, tree, kept, before):
        snapshots.write("a", TREES[tree])
        if kept is not None:
            snapshots.write("b", TREES[kept])
        Client().rm("a")
        self.store.clock += GRACE
        self.start(lambda: Client().gc(grace=GRACE), (before,))

    @rule(name=names, tree=trees, pause=pauses)
    def publish(self, name, tree, pause):
        self.start(lambda: snapshots.write(name, TREES[tree]), pause)

    @rule(name=names, tree=trees, pause=pauses)
    def copy(self, name, tree, pause):
        self.start(lambda: Client("/source").copy(f"{name}@{self.ids[tree]}", self.url), pause)

    @rule(source=names, tree=st.none() | trees, name=names, pause=pauses)
    def tag(self, source, tree, name, pause):
        if tree is None:
            self.start(lambda: Client().tag(source, name), pause, NotFoundError)
        else:  # Tagging by id may fail in other ways, since `gc` may be deleting that snapshot.
            self.start(lambda: Client().tag(f"{source}@{self.ids[tree]}", name), pause, SnapfsError)

    @rule(name=names, pause=pauses)
    def rm(self, name, pause):
        self.start(lambda: Client().rm(name), pause, NotFoundError)

    @rule(pause=pauses)
    def gc(self, pause):
        self.start(lambda: Client().gc(grace=GRACE), pause)

    @precondition(lambda self: self.running)
    @rule(which=commands, pause=pauses)
    def advance(self, which, pause):
        self.step(self.running[which % len(self.running)], *pause)

    @precondition(lambda self: self.running)
    @rule(which=commands)
    def crash(self, which):
        self.running.pop(which % len(self.running)).crash()

    @rule(ticks=st.sampled_from([1, GRACE]), renew=st.booleans())
    def wait(self, ticks, renew):
        for _ in range(ticks):
            for command in [each for each in self.running if each.started < self.store.clock]:
                self.step(command)
            if renew:
                for head in {head.serialized: head for head, _ in self.open_readers()}.values():
                    self.repository.pins.renew(head)
                    self.readers.append((head, self.store.clock))
            self.store.clock += 1

    def teardown(self):
        try:
            while self.running and not self.failed:
                self.step(self.running[-1])
            if not self.failed:
                self.leaves_nothing_behind()
        finally:
            for command in self.running:
                command.crash()

    def leaves_nothing_behind(self):
        for ref in self.repository.refs.names():
            Client().rm(str(ref))
        Client().gc(grace=GRACE)
        self.store.clock += GRACE
        Client().gc(grace=GRACE)
        assert self.store.objects == self.permanent

    def start(self, work, pause, allowed=()):
        def run():
            with suppress(allowed):
                work()

        self.running.append(Command(run, self.store.clock))
        self.step(self.running[-1], *pause)

    def step(self, command, *pause):
        try:
            command.advance(*pause)
        except Exception:
            self.failed = True
            raise
        finally:
            if command.done:
                self.running.remove(command)

    def open_readers(self):
        # A reader is protected for one tick less than the grace period, because the command that
        # moves the ref may have written its pin one tick before the reader opened it.
        return [reader for reader in self.readers if self.store.clock < reader[1] + GRACE - 1]

    def check(self):
        """Open every ref by name and by id, and check that all open readers can read everything."""
        try:
            for ref in self.repository.refs.names():
                target = self.repository.refs.resolve(ref)
                for each in (target, Target(target.digest)):
                    self.readers.append((self.repository.refs.head(each), self.store.clock))
            self.readers = list({each[0].serialized: each for each in self.open_readers()}.values())
            for head, _ in self.readers:
                assert self.read(head) == TREES[self.ids.index(head.id)]
        except NotFoundError as error:
            self.failed = True
            raise Lost(error) from error

    def read(self, head):
        files = {}
        for row in range(1, head.entries):
            chunk = head.root.table(row).chunk(0)
            with self.store.stream(keys.PACKS + chunk.pack, chunk.offset, chunk.stored) as stream:
                cipher = self.repository.encryption.cipher(keys.PACKS + chunk.pack)
                encoded = chunk.decrypt(stream.read(chunk.stored), cipher)
            files[head.root.entry(row).path.decode()] = chunk.decode(encoded)
        return files


@pytest.fixture
def fleet(encrypted, monkeypatch):
    stores = {"/source": MemoryStore("/source")}
    monkeypatch.setattr("snapfs.store._directory", stores.get)
    monkeypatch.setattr(keys, "fresh_name", keys.fresh_name)
    monkeypatch.setattr(collect, "SAFE_GRACE", GRACE)
    for module in ("concurrent.futures", "snapfs.publish.chunks", "snapfs.maintenance.copy"):
        monkeypatch.setattr(f"{module}.ThreadPoolExecutor", Inline)
    # A key slot is read on the command's own thread, where the schedule can pause it. The master
    # key is fixed, because it decides the hidden names, and so the order of a listing.
    for module in ("unlock", "encryption"):
        monkeypatch.setattr(f"snapfs.repository.{module}.begun", lambda store, request: request)
    monkeypatch.setattr(slots, "os", SimpleNamespace(urandom=bytes))
    clock = SimpleNamespace(time=lambda: stores[os.environ["SNAPFS_STORE"]].clock * pins.RENEWAL)
    monkeypatch.setattr(pins, "time", clock)
    monkeypatch.setattr(collect, "time", SimpleNamespace(time=lambda: 0))
    with monkeypatch.context() as patch:
        patch.setenv("SNAPFS_STORE", "/source")
        assert Client().init()["encrypted"] == encrypted
        ids = [snapshots.write(f"t{n}", tree)["id"] for n, tree in enumerate(TREES)]
    monkeypatch.setattr(Fleet, "stores", stores)
    monkeypatch.setattr(Fleet, "ids", ids)
    return Fleet


def test_every_named_snapshot_reads_back_whole(fleet):
    examples = 2 * settings().max_examples
    run_state_machine_as_test(
        fleet, settings=settings(max_examples=examples, stateful_step_count=16)
    )


def no_second_marking(patch):
    def marks(repository, pool, cutoff, *young):
        return real(repository, pool, cutoff, *young) if young else SimpleNamespace(keys=set())

    real = collect.Marks
    patch.setattr(collect, "Marks", marks)


def no_look_at_what_is_doomed(patch):
    patch.setattr(Pins, "doomed", lambda self, wanted: set())


def no_pin_before_reuse(patch):
    patch.setattr(Pins, "protect", lambda self, wanted, ref=None: self.doomed(wanted))


def no_pin_of_what_is_displaced(patch):
    patch.setattr(Refs, "_held_by", lambda self, ref, target: set())


@pytest.mark.parametrize(
    "take_out",
    [
        no_second_marking,
        no_look_at_what_is_doomed,
        no_pin_before_reuse,
        no_pin_of_what_is_displaced,
    ],
)
def test_it_catches_a_protocol_with_a_step_taken_out(take_out, fleet, monkeypatch):
    take_out(monkeypatch)
    search = settings(
        max_examples=5000,
        stateful_step_count=10,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    # A publish fails if it finds at the last moment that its packs are gone. That also counts as
    # detecting the loss.
    with pytest.raises((Lost, SnapfsError)):
        run_state_machine_as_test(fleet, settings=search)
