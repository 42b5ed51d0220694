"""Forks in a replica: the right bytes in every process, and no copy of what they can share."""

import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from snapfs.replicas import control
from snapfs.restore.criu import program as criu
from tests.e2e.process.workloads import filled, restore_unfilled, until

HEAP = 32 << 20


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("forker") / "forker"
    subprocess.run(["gcc", "-O2", Path(__file__).with_name("forker.c"), "-o", path], check=True)
    return path


class Forker:
    def __init__(self, folder):
        self._order, self._said = folder / "order", folder / "said"
        self._said.touch()

    def order(self, letter):
        self._order.write_text(letter)

    def hear(self, count):
        """Wait for `count` reports, and return them."""
        until(lambda: self._said.read_text().count("\n") >= count)
        lines = self._said.read_text().split()
        self._said.write_text("")
        return sorted(lines)

    def check(self, pid):
        for process in (members := family(pid)):
            process.send_signal(signal.SIGUSR1)
        assert self.hear(len(members)) == ["heap:right"] * len(members)


@pytest.fixture
def stored(client, program, spawn, tmp_path):
    def store(children):
        forker = Forker(tmp_path)
        child = spawn(program, tmp_path, children)
        until((tmp_path / "ready").exists)
        forker.hear(children and children + 1)
        client.checkpoint("forker", pid=child.pid)
        return forker

    return store


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def memory(pid):
    return sum(process.memory_full_info().pss for process in family(pid))


def test_processes_that_shared_memory_at_the_snapshot_share_it_in_a_replica(client, stored):
    forker = stored(8)
    eager = memory(client.restore("forker", eager=True)["pid"])
    client.stop("forker", grace=0)
    pid = client.restore("forker")["pid"]
    until(lambda: filled(client))
    forker.check(pid)
    assert len(family(pid)) == 10
    assert HEAP < memory(pid) < 1.3 * eager < 2 * HEAP


def test_shared_memory_is_staged_once(client, stored, home, tmp_path, monkeypatch):
    stored(8)
    script = tmp_path / "criu"
    sizes = f"du -s -B1 {home}/state/replicas/*/images >>{tmp_path}/staged"
    script.write_text(f'#!/bin/sh\n{sizes}\nexec {criu.find()} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("SNAPFS_CRIU", str(script))
    client.restore("forker")
    # The ten processes share the heap, so it must not be staged once for each of them.
    assert HEAP < int((tmp_path / "staged").read_text().split()[0]) < 4 * HEAP


def test_children_that_are_forked_during_the_fill_get_only_what_they_touch(client, stored):
    forker = stored(0)
    pid = client.restore("forker", eager=True)["pid"]
    forker.order("c")
    assert forker.hear(9) == ["child:right"] * 9
    eager = memory(pid)
    client.stop("forker", grace=0)

    started, entry = restore_unfilled("forker")
    forker.order("c")
    assert forker.hear(9) == ["child:right"] * 9
    assert not filled(client)
    control.ask(entry, "record")
    until(lambda: filled(client))
    assert HEAP < memory(started["pid"]) < 1.3 * eager < 2 * HEAP
    forker.check(started["pid"])


def test_a_checkpoint_of_a_replica_has_the_pages_that_its_forks_never_touched(client, stored):
    forker = stored(0)
    started, _ = restore_unfilled("forker")
    forker.order("c")
    forker.hear(9)
    client.checkpoint("again", container=started["replica"])
    forker.check(client.restore("again")["pid"])


def test_flags_that_are_set_after_the_restore_decide_what_a_child_gets(stored):
    forker = stored(0)
    restore_unfilled("forker")
    forker.order("f")
    calls = ("dontfork", "keeponfork", "parent", "wipeonfork")
    assert forker.hear(4) == [f"{call}:right" for call in calls]
