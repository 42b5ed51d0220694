"""Kills a command at each of its writes to a directory store, and then runs it again."""

import itertools
import multiprocessing.forkserver
import shutil
import signal

import pytest

from snapfs import Client, settings
from tests.e2e import dying
from tests.snapshots import MIB, noise, read, write
from tests.stores.kinds import on_both_kinds

encrypted = on_both_kinds()

OLD, NEW = noise(MIB, 1), noise(6 * MIB, 2)


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    """Start it before any test sets keys, because every fork gets the server's environment."""
    crypto = ["snapfs.crypto.cipher", "cryptography.hazmat.primitives.serialization"]
    multiprocessing.set_forkserver_preload([dying.__name__, *crypto])
    multiprocessing.forkserver.ensure_running()


def kills(home, verb, *arguments, **options):
    """Kill a command just before and just after each write, from the same initial state."""
    forks = multiprocessing.get_context("forkserver")
    shutil.copytree(home, start := home.with_name(f"{home.name}-start"))
    chosen = {"store": home / "store", "cache": home / "cache", "config": "/dev/null"}
    for name in ("key_file", "signing_key", "allowed_signers"):
        chosen[name] = getattr(settings.load(), name)
    for moment in itertools.count():
        process = forks.Process(target=dying.call, args=(moment, chosen, verb, arguments, options))
        process.start()
        process.join()
        if process.exitcode == 0:
            assert moment > 10
            return
        assert process.exitcode == -signal.SIGKILL
        process.close()
        yield
        shutil.rmtree(home)
        shutil.copytree(start, home)


def stored(store):
    return sum(path.stat().st_size for path in (store / "packs").iterdir())


def check_repeat(store, repeat):
    assert Client(store).verify("a")["ok"]
    assert read("a", "data", store=store, cache_size=0) in (OLD, NEW)
    repeat()
    assert read("a", "data", store=store, cache_size=0) == NEW
    assert stored(store) < 1.01 * (len(OLD) + len(NEW))


def test_a_killed_publish_leaves_a_whole_snapshot_and_its_repeat_reuses_the_rest(home, tmp_path):
    write("a", {"data": OLD})
    (tmp_path / "data").write_bytes(NEW)
    for _ in kills(home, "publish", "a", tmp_path):
        check_repeat(home / "store", lambda: Client().publish("a", tmp_path))


def test_a_killed_copy_leaves_a_whole_snapshot_and_its_repeat_reuses_the_rest(home):
    write("a", {"data": OLD})
    Client(mirror := home / "mirror").init()
    Client().copy("a", mirror)
    write("a", {"data": NEW})
    for _ in kills(home, "copy", "a", mirror):
        check_repeat(mirror, lambda: Client().copy("a", mirror))


def test_a_killed_gc_loses_nothing_and_the_next_one_finishes(home, encrypted):
    write("gone", {"data": NEW[:MIB]})
    write("a", {"data": OLD})
    Client().rm("gone")
    for _ in kills(home, "gc", grace=0):
        write("again", {"data": NEW[:MIB]})
        assert Client().verify()["ok"]
        Client().rm("again")
        Client().gc(grace=0)
        assert read("a", "data", cache_size=0) == OLD
        left = sorted(p.parent.name for p in (home / "store").rglob("*") if p.is_file())
        assert left == sorted(
            ["a", "index", "packs", "snapshots", *["_snapfs", "keys"] * encrypted]
        )
