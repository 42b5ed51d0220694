"""The parsers of CRIU's images.

Field numbers and flags are spelled out here, so that these tests also check those in `fields`.
"""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapfs.restore.addresses import PAGE, Range
from snapfs.restore.criu import images, pagemaps
from snapfs.restore.criu.protobuf import Message, encode
from snapfs.restore.errors import ImageError

PARENT, LAZY, PRESENT = 1, 2, 4
VADDR, COMPAT_NR_PAGES, FLAGS, NR_PAGES = 1, 2, 4, 5  # The fields of a pagemap's entry.
PARSERS = {
    "files": images.parse_files,
    "mm": pagemaps.parse_lazy_mappings,
    "pagemap": images.parse_pagemap,
    "pstree": images.parse_tree,
}
fields = st.dictionaries(st.integers(1, 20), st.integers(0, 2**64 - 1) | st.binary(max_size=12))


def pagemap(*runs):
    pages_id = 1
    return images.build("pagemap", [encode({pages_id: 7}), *map(encode, runs)])


def run(address, count, flags):
    return {VADDR: address, COMPAT_NR_PAGES: count, FLAGS: flags}


def test_a_pagemap_places_lazy_pages_after_those_before_them():
    memory = images.parse_pagemap(
        pagemap(run(PAGE, 2, PRESENT), run(8 * PAGE, 0, PRESENT | LAZY) | {NR_PAGES: 1 << 32})
    )
    assert memory.name == "pages-7.img"
    assert memory.lazy == [Range(8 * PAGE, PAGE << 32, 2 * PAGE)]
    assert memory.size == (PAGE << 32) + 2 * PAGE


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        ([run(PAGE, 1, PARENT)], "earlier dump"),
        ([run(PAGE, 1, LAZY)], "--lazy-pages"),
        ([run(PAGE, 1, PRESENT) | {NR_PAGES + 1: 100}], "compressed"),
        ([run(1, 1, PRESENT)], "misaligned"),
        ([run(PAGE, 2, PRESENT), run(2 * PAGE, 1, PRESENT)], "out of order"),
    ],
)
def test_a_pagemap_that_cannot_be_served_is_refused_by_name(runs, cause):
    with pytest.raises(ImageError, match=cause):
        images.parse_pagemap(pagemap(*runs))


def test_lazy_marks_follow_the_mappings_across_a_run():
    anonymous, file, locked = 0x22, 0x2, 0x2022
    kinds = [anonymous, anonymous, file, locked, anonymous]
    start, end, flags, vmas = 1, 2, 6, 14
    mappings = [{start: n * PAGE, end: (n + 1) * PAGE, flags: kind} for n, kind in enumerate(kinds)]
    mm = images.build("mm", [b"".join(encode({vmas: encode(mapping)}) for mapping in mappings)])
    runs = pagemaps.marked(pagemap(run(PAGE, 5, PRESENT)), mm)
    memory = images.parse_pagemap(images.build("pagemap", runs))
    assert memory == ("pages-7.img", 5 * PAGE, [(PAGE, PAGE, 0), (4 * PAGE, PAGE, 3 * PAGE)])


def test_the_last_pid_covers_threads_but_not_a_zombies_stray_number():
    pid, pgid, sid, threads = 1, 3, 4, 5
    threaded = encode({pid: 10, pgid: 10, sid: 10, threads: 10}) + encode({threads: 40})
    zombie = encode({pid: 11, pgid: 10, sid: 10, threads: 0xDEADBEEF})
    tree = images.parse_tree(images.build("pstree", [threaded, zombie]))
    assert (tree.pids, tree.last_pid) == ([10, 11], 40)


def test_only_regular_files_and_unix_sockets_have_a_path():
    kind, regular, pipe, unix = 1, 1, 2, 5
    reg, reg_name, usk, usk_name = 3, 6, 16, 11
    entries = [
        {kind: regular, reg: encode({reg_name: b"/log"})},
        {kind: unix, usk: encode({usk_name: b"/door\0"})},
        {kind: unix, usk: encode({usk_name: b"\0abstract"})},
        {kind: pipe},
    ]
    files = images.parse_files(images.build("files", map(encode, entries)))
    assert [file.path for file in files] == [b"/log", b"/door", b"", None]


def test_a_huge_image_is_refused_unread(tmp_path):
    with open(tmp_path / "pstree.img", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ImageError, match=r"memory/pstree\.img: it is over the limit"):
        images.tree(str(tmp_path))


@given(fields)
def test_messages_come_back(values):
    assert Message(encode(values)).fields == values


@pytest.mark.parametrize("kind", PARSERS)
@given(messages=st.lists(fields.map(encode) | st.binary(max_size=20), max_size=4), tail=st.binary())
def test_damage_raises_nothing_but_an_image_error(kind, messages, tail):
    with suppress(ImageError):
        PARSERS[kind](images.build(kind, messages) + tail[:6])
    with pytest.raises(ImageError):
        PARSERS[kind](images.build(kind, [*messages, b"cut"])[:-1])
