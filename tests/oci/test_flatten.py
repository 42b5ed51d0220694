import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snapfs.format.entry import Entry, order
from snapfs.oci import flatten
from snapfs.oci.flatten import Flattener, LayerError, Member, clean

FILE, FOLDER, SYMLINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o700, stat.S_IFLNK | 0o777


def file(path, data=None, **fields):
    return Member(Entry(path, FILE, **fields), data)


def folder(path):
    return Member(Entry(path, FOLDER), None)


def symlink(path, target):
    return Member(Entry(path, SYMLINK, target=target), None)


def flattened(*layers):
    flat = Flattener()
    for layer in layers:
        flat.apply(layer)
    return {entry.path: (entry, data) for entry, data in flat}


def reference(layers):
    """Apply the layers to a dict of paths, following the OCI specification literally."""
    table = {b"": (stat.S_IFDIR | 0o755, None)}

    def drop(prefix):
        for path in [path for path in table if path and (path + b"/").startswith(prefix)]:
            del table[path]

    for layer in layers:
        for entry, _ in layer:
            start = entry.path.removesuffix(entry.name)
            if entry.name == flatten.OPAQUE:
                for path in [path for path in table if path and path.startswith(start)]:
                    del table[path]
            elif entry.name.startswith(b".wh."):
                drop(start + entry.name[4:] + b"/")
        for entry, data in layer:
            if entry.name.startswith(b".wh."):
                continue
            parts = entry.path.split(b"/")
            for parent in (b"/".join(parts[:depth]) for depth in range(1, len(parts))):
                if not stat.S_ISDIR(table.get(parent, (0,))[0]):
                    table[parent] = (stat.S_IFDIR | 0o755, None)
            if entry.mode == FILE:
                drop(entry.path + b"/")
            table[entry.path] = (entry.mode, data)
    return table


# "a.b" sorts between "a" and "a/b", which is where a wrong order would show.
names = st.sampled_from([b"a", b"a.b", b"b"])
markers = st.sampled_from([b".wh.a", b".wh.b", flatten.OPAQUE])


def paths(last):
    return st.builds(
        lambda above, name: b"/".join([*above, name]), st.lists(names, max_size=2), last
    )


members = st.one_of(
    st.builds(file, paths(names), st.integers()),
    st.builds(folder, paths(names)),
    st.builds(file, paths(markers)),
)


@settings(max_examples=300)
@given(st.lists(st.lists(members, max_size=8), max_size=4))
def test_layers_flatten_as_the_specification_says(layers):
    tree = flattened(*layers)
    assert {path: (entry.mode, data) for path, (entry, data) in tree.items()} == reference(layers)
    assert list(tree) == sorted(tree, key=order)


targets = st.lists(st.sampled_from([b"..", b"a", b"b", b"", b"."]), min_size=1, max_size=4)
symlinks = st.builds(symlink, paths(names), targets.map(b"/".join))


@settings(max_examples=300)
@given(st.lists(st.lists(members | symlinks, max_size=8), max_size=3))
def test_whatever_the_symlinks_every_entry_lies_in_a_directory_of_the_tree(layers):
    try:
        tree = flattened(*layers)
    except LayerError as error:
        assert "loop of symbolic links" in str(error)
        return
    for path in tree:
        assert clean(path) == path
        assert stat.S_ISDIR(tree[path.rpartition(b"/")[0]][0].mode)


def test_symlinks_lead_no_higher_than_the_root():
    links = [symlink(b"up", b"../../../etc"), symlink(b"d/top", b"/etc")]
    tree = flattened(links, [file(b"up/a"), file(b"d/top/b")])
    assert {b"etc/a", b"etc/b"} < set(tree)


def test_an_opaque_directory_over_a_symlink_leaves_the_target_alone():
    lower = [file(b"usr/lib/libc"), symlink(b"lib", b"usr/lib")]
    tree = flattened(lower, [file(b"lib/.wh..wh..opq"), folder(b"lib")])
    assert b"usr/lib/libc" in tree
    assert tree[b"lib"][0].mode == FOLDER


def test_a_hard_link_keeps_its_bytes_when_its_target_is_replaced():
    lower = [file(b"z", "old"), file(b"b", link=b"z"), file(b"a", link=b"b")]
    tree = flattened(lower, [file(b"z", "new")])
    facts = {path: (e.nlink, e.link, data) for path, (e, data) in tree.items() if path}
    assert facts == {b"a": (2, b"", "old"), b"b": (2, b"a", "old"), b"z": (1, b"", "new")}


def test_implied_directories_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(flatten, "MAX_ENTRIES", 10)
    with pytest.raises(LayerError, match="more than 10 entries"):
        flattened([file(b"d/" * 10 + b"f")])
