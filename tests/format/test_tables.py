"""Writes and reads tables whose metadata blocks are so small that the trees grow deep."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snapfs.chunker.boundaries import MIN_HOLE
from snapfs.errors import CorruptError
from snapfs.format import block, table
from snapfs.format.block import MetadataBlock, Placed, Row
from snapfs.format.entry import Entry, order
from snapfs.format.ref import Ref
from tests import snapshots


@pytest.fixture
def tiny_blocks(monkeypatch):
    for name, value in {"MIN_MEMBERS": 2, "END_ONE_IN": 2, "INLINE_ITEMS": 2}.items():
        monkeypatch.setattr(table, name, value)


# "-" and "." sort before "/", and "0" and "a" after it, which tests the order of paths.
names = st.text("a.0-", min_size=1, max_size=2).map("x{}".format)
paths = st.builds(
    lambda above, name: "/".join([*above, name + "f"]), st.lists(names, max_size=3), names
)
contents = st.lists(st.sampled_from([b"one", b"two", MIN_HOLE, 2 * MIN_HOLE]), max_size=40)


@settings(max_examples=25)
@given(st.dictionaries(paths, contents, max_size=30), st.integers(0, 9 * MIN_HOLE))
def test_any_tree_reads_back(tiny_blocks, files, offset):
    snapshots.write("tree", files)
    with snapshots.reader() as reader:
        snapshot = reader.open(Ref("tree"))
        nodes = list(snapshot.walk())
        every = [node.entry.path for node in nodes]
        assert every == sorted(set(every), key=order)
        for ino, node in enumerate(nodes, 1):
            path = node.entry.path
            assert node.ino == snapshot.find(path).ino == snapshot.node(ino).ino == ino
            assert snapshot.find(path + b"/missing") is None
            children = [p for p in every[1:] if p.rpartition(b"/")[0] == path]
            assert [child.entry.path for child in snapshot.children(node, 1)] == children[1:]
            below = [p for p in every if not path or (p + b"/").startswith(path + b"/")]
            assert [found.entry.path for found in snapshot.walk(path)] == below
        for path, parts in files.items():
            data, file = b"".join(map(bytes, parts)), snapshot.open(path.encode())
            assert file.read(0, 1 << 40) == data
            assert file.read(offset, 70_000) == data[offset : offset + 70_000]


def test_the_id_depends_on_content_and_not_on_places(home, monkeypatch):
    files = {"a/big": snapshots.noise(3 << 20), "b": b"small"}
    first = snapshots.write("one", files)["id"]
    monkeypatch.setenv("SNAPFS_STORE", str(home / "other"))
    snapshots.write("unrelated", {"z": b"before", "zz": files["a/big"]})
    assert snapshots.write("two:tag", files)["id"] == first
    assert snapshots.write("one", files | {"b": b"smalL"})["id"] != first
    assert snapshots.write("one", files, {"runtime": "criu"})["id"] != first


def decoded(*entries):
    rows = [(Row.of(entry, 0, []), Placed(0, [], [])) for entry in entries]
    digest, data = block.encode(None, rows)
    return MetadataBlock.decode(data, digest)


@pytest.mark.parametrize(
    "path", [b"..", b"a/../b", b"a//b", b"a/.", b"n" * 256, b"a/" * 2048 + b"a"]
)
def test_a_reader_refuses_names_that_no_writer_makes(path):
    with pytest.raises(CorruptError, match="an entry has"):
        decoded(Entry(path, snapshots.FILE)).entry(0)


def test_a_reader_refuses_repeated_or_unsorted_names():
    for pair in ((b"a", b"a"), (b"b", b"a")):
        with pytest.raises(CorruptError, match="out of order"):
            decoded(*(Entry(path, snapshots.FILE) for path in pair))


def test_a_block_is_checked_against_its_hash():
    _, data = block.encode(None, [(Row.of(Entry(b"", snapshots.FOLDER), 0, []), Placed(0, [], []))])
    with pytest.raises(CorruptError, match="doesn't match its hash"):
        MetadataBlock.decode(data, bytes(32))
