"""Checks what `prefetch` reports against what a reader can still read once the store is gone."""

import shutil

import pytest

from snapfs import Client
from tests.disks import small_disk
from tests.snapshots import MIB, noise, read, write


def test_a_snapshot_that_fits_stays_whole_past_an_eviction(home):
    data = noise(18 * MIB)
    write("old", {"f": noise(4 * MIB, 1)})
    id = write("new", {"f": data})["id"]
    client = Client(cache_size="20MiB")
    assert client.prefetch("old")["cached"]
    assert client.prefetch("new")["cached"]
    shutil.rmtree(home / "store")
    assert read(f"new@{id}", "f") == data


def test_tiny_files_count_for_more_than_their_bytes(cli):
    write("a", {f"{number}": b"%d" % number for number in range(2500)})
    done = cli("prefetch", "a", "--cache-size", "1M")
    assert "Raise --cache-size" in done.stderr
    assert "prefetched" not in done.stdout
    assert not cli.json("prefetch", "a", "--cache-size", "1M")["cached"]
    assert cli.json("prefetch", "a", "--cache-size", "3M")["cached"]


@pytest.mark.parametrize("option", ["size=1m", "ro"])
def test_a_full_or_unwritable_cache_is_a_failure(option, cli, tmp_path):
    write("a", {"f": noise(3 * MIB)})
    with small_disk(tmp_path, option):
        assert "did not stay in the cache" in cli.fails("prefetch", "a", "--cache", tmp_path)
