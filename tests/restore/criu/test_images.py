from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapfs.restore.addresses import PAGE, Range
from snapfs.restore.criu import images, pagemaps
from snapfs.restore.criu.protobuf import Message, encode
from snapfs.restore.errors import ImageError

PARENT, LAZY, PRESENT = 1, 2, 4
PARSERS = {
    "files": images.parse_files,
    "mm": pagemaps.parse_layout,
    "pagemap": images.parse_pagemap,
    "pstree": images.parse_tree,
}
fields = st.dictionaries(st.integers(1, 20), st.integers(0, 2**64 - 1) | st.binary(max_size=12))


def pagemap(*runs):
    return images.build("pagemap", [encode({1: 7}), *map(encode, runs)])


def test_a_pagemap_places_lazy_pages_after_those_before_them():
    memory = images.parse_pagemap(
        pagemap({1: PAGE, 2: 2, 4: PRESENT}, {1: 8 * PAGE, 2: 0, 4: PRESENT | LAZY, 5: 1 << 32})
    )
    assert memory.name == "pages-7.img"
    assert memory.lazy == [Range(8 * PAGE, PAGE << 32, 2 * PAGE)]
    assert memory.size == (PAGE << 32) + 2 * PAGE


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        ([{1: PAGE, 2: 1, 4: PARENT}], "earlier dump"),
        ([{1: PAGE, 2: 1, 4: LAZY}], "--lazy-pages"),
        ([{1: PAGE, 2: 1, 4: PRESENT, 6: 100}], "compressed"),
        ([{1: 1, 2: 1, 4: PRESENT}], "misaligned"),
        ([{1: PAGE, 2: 2, 4: PRESENT}, {1: 2 * PAGE, 2: 1, 4: PRESENT}], "out of order"),
    ],
)
def test_a_pagemap_that_cannot_be_served_is_refused_by_name(runs, cause):
    with pytest.raises(ImageError, match=cause):
        images.parse_pagemap(pagemap(*runs))


def test_lazy_marks_follow_the_mappings_across_a_run():
    anonymous, file, locked = 0x22, 0x2, 0x2022
    kinds = [anonymous, anonymous, file, locked, anonymous]
    mappings = [encode({1: n * PAGE, 2: (n + 1) * PAGE, 6: kind}) for n, kind in enumerate(kinds)]
    mm = images.build("mm", [b"".join(encode({14: mapping}) for mapping in mappings)])
    runs = pagemaps.marked(pagemap({1: PAGE, 2: 5, 4: PRESENT}), mm)
    memory = images.parse_pagemap(images.build("pagemap", runs))
    assert memory == ("pages-7.img", 5 * PAGE, [(PAGE, PAGE, 0), (4 * PAGE, PAGE, 3 * PAGE)])


def test_the_last_pid_covers_threads_but_not_a_zombies_stray_number():
    threaded = encode({1: 10, 3: 10, 4: 10, 5: 10}) + encode({5: 40})
    zombie = encode({1: 11, 3: 10, 4: 10, 5: 0xDEADBEEF})
    tree = images.parse_tree(images.build("pstree", [threaded, zombie]))
    assert (tree.pids, tree.last_pid) == ([10, 11], 40)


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
