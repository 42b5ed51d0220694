"""A running replica gets its missing pages from a snapshot that was repaired after its start."""

import random
import subprocess
import sys

import pytest

import snapfs
from snapfs.format.ref import Ref
from tests.e2e.process.workloads import HEAP, get, until
from tests.ports import free_port
from tests.snapshots import MIB, flip, reader
from tests.stores.kinds import on_both_kinds

encrypted = on_both_kinds()

HEAP_MIB = 16


@pytest.fixture
def checkpointed():
    """Checkpoint a server as `heap`, and return its port and its digest of every page."""
    port = free_port()
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    command = [sys.executable, "-S", HEAP, str(port), str(HEAP_MIB)]
    with subprocess.Popen(command, start_new_session=True, **quiet) as server:
        try:
            digest = until(lambda: get(port, "/check"), OSError)
            snapfs.Client().checkpoint("heap", pid=server.pid)
        finally:
            server.kill()
    return port, digest


def damage_the_middle_of_the_heap(store):
    """Damage a chunk in the middle of the heap, which a start doesn't touch.

    The heap is seeded random data, so its bytes can be found in the snapshot.
    """
    sample = random.Random(HEAP_MIB).randbytes(HEAP_MIB // 2 * MIB)[-16:]
    with reader(cache_size=0) as opened:
        snapshot = opened.open(Ref("heap"))
        files = (snapshot.file(node) for node in snapshot.walk() if b"/pages-" in node.entry.path)
        (chunk,) = [
            extent.chunk
            for file in files
            if (at := bytes(file.read(0, file.size)).find(sample)) >= 0
            for extent in file.extents(at, 1)
        ]
    flip(store / "packs" / chunk.pack, chunk.offset + chunk.stored // 2)


def test_the_pager_picks_up_a_repair(checkpointed, home, tmp_path):
    port, digest = checkpointed
    client = snapfs.Client()
    snapfs.Client(tmp_path / "backup").init()
    client.copy("heap", tmp_path / "backup")
    damage_the_middle_of_the_heap(home / "store")
    client.restore("heap", ready=f"http://127.0.0.1:{port}/ping")
    try:
        assert not client.verify()["ok"]
        (replica,) = client.ps()
        assert replica["filled_bytes"] < replica["lazy_bytes"]
        snapfs.Client(tmp_path / "backup").copy("heap", home / "store")
        assert get(port, "/check") == digest
    finally:
        client.stop("heap", grace=0)
