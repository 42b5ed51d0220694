"""Read-ahead for mapped files follows dense reads in any order, and leaves sparse ones alone."""

from types import SimpleNamespace

from snapfs.mount import dense

MIB = 1 << 20


def loaded_after(offsets, size=64 * MIB):
    """Return the ranges, in MiB, that reads at these offsets cause to be loaded."""
    loaded = []
    file = SimpleNamespace(size=size, load=lambda at, n: loaded.append((at // MIB, n // MIB)))
    reads = dense.DenseReads(file, SimpleNamespace(submit=lambda work, *given: work(*given)))
    for offset in offsets:
        reads.note(offset * MIB, 4096)
    return loaded


def test_sparse_reads_load_nothing():
    assert loaded_after(range(0, 64, 2)) == []


def test_the_window_grows_with_each_dense_block_and_ends_with_the_file():
    assert loaded_after([3, 1, 2]) == [(0, 4), (4, 4)]
    assert loaded_after([3, 1, 2, 7, 4, 5]) == [(at, 4) for at in range(0, 20, 4)]
    assert loaded_after([61, 62, 63]) == [(60, 4)]


def test_a_large_file_has_large_blocks():
    assert loaded_after([0, 5, 10], size=4096 * MIB) == [(0, 16), (16, 16)]
