"""A running replica gets its missing pages from a snapshot that was repaired after its start."""

import random
import subprocess
import sys

import pytest

import snapfs
from tests.e2e.process.workloads import HEAP, get, until
from tests.ports import free_port
from tests.snapshots import MIB, flip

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

    The heap is seeded random data, which packs hold uncompressed, so its bytes can be found.
    """
    sample = random.Random(HEAP_MIB).randbytes(HEAP_MIB // 2 * MIB)[-16:]
    ((pack, at),) = [
        (pack, at) for pack in store.glob("packs/*") if (at := pack.read_bytes().find(sample)) >= 0
    ]
    flip(pack, at)


def test_the_pager_picks_up_a_repair(checkpointed, home, tmp_path):
    port, digest = checkpointed
    client = snapfs.Client()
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
