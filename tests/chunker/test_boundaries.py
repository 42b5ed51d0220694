from itertools import pairwise

from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from snapfs.chunker.boundaries import MAX_CHUNK, MIN_CHUNK, MIN_HOLE, cut

# The noise comes from a hash and not from `random`, so that no Python release can change it.
NOISE = blake3(b"snapfs").digest(48 << 20)


def pieces(blocks):
    return [piece if isinstance(piece, int) else bytes(piece) for piece in cut(blocks)]


def joined(parts):
    return b"".join(bytes(part) for part in parts)


def test_cut_points_are_frozen():
    """If the cut points move, new data stops deduplicating against stored data, and ids change."""
    data = NOISE[: 2 << 20] + bytes(100_000) + NOISE[2 << 20 : 3 << 20] + b"ab" * 600_000
    sizes = [-piece if isinstance(piece, int) else len(piece) for piece in cut([data])]
    assert sizes == [
        304345, 252936, 337149, 169147, 333996, 208565, 256792, 68390, 165832, -100000, 302430,
        212954, 108016, 300649, 1048576, 275951,
    ]  # fmt: skip


def test_chunks_average_about_256_kib():
    *sizes, _ = map(len, cut([NOISE]))
    assert 224 << 10 < sum(sizes) / len(sizes) < 288 << 10
    assert MIN_CHUNK <= min(sizes) <= max(sizes) <= MAX_CHUNK


def test_an_insertion_changes_only_the_chunks_around_it():
    before = pieces([NOISE[: 8 << 20]])
    after = pieces([NOISE[: 3 << 20] + b"seven b" + NOISE[3 << 20 : 8 << 20]])
    assert 1 <= len(set(after) - set(before)) <= 2


runs = st.one_of(
    st.builds(lambda at, size: NOISE[at : at + size], st.integers(0, 999), st.integers(1, 900_000)),
    st.builds(bytes, st.sampled_from([1, 4096, MIN_HOLE - 1, MIN_HOLE, MIN_HOLE + 1, 300_000])),
    st.just(b"x"),
)


@given(st.lists(runs, max_size=8), st.lists(st.floats(0, 1), max_size=8), st.booleans())
def test_the_cuts_depend_on_the_content_alone(parts, splits, sparse):
    data = b"".join(parts)
    edges = [0, *sorted(int(len(data) * split) for split in splits), len(data)]
    blocks = [data[start:end] for start, end in pairwise(edges)]
    if sparse:
        blocks = [len(block) if block == bytes(len(block)) else block for block in blocks]
    found = pieces(blocks)
    assert found == pieces([data])
    assert joined(found) == data
    assert all(piece and (type(piece) is int or bytes(MIN_HOLE) not in piece) for piece in found)


def test_a_huge_hole_takes_no_memory():
    assert pieces([b"a\0\0", 1 << 60, b"\0b"]) == [b"a", (1 << 60) + 3, b"b"]


def test_input_is_read_only_a_little_ahead_of_the_output():
    taken = []

    def blocks():
        for at in range(0, len(NOISE), 1 << 18):
            taken.append(at)
            yield NOISE[at : at + (1 << 18)]

    done = 0
    for chunk in cut(blocks()):
        done += len(chunk)
        assert taken[-1] - done <= 2 * MAX_CHUNK
    assert done == len(NOISE)
