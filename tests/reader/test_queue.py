from hypothesis import given
from hypothesis import strategies as st

from snapfs.format.pack import Chunk
from snapfs.reader.queue import (
    AHEAD,
    DEMAND,
    FILL,
    GPU,
    HOT,
    MAX_GAP,
    REQUEST_BYTES,
    REQUEST_PLAIN_BYTES,
    Queue,
)

SIZE = 256 << 10


def chunks(pack, *numbers):
    return [Chunk(b"%s%d" % (pack.encode(), n), SIZE, pack, n * SIZE, SIZE) for n in numbers]


def started(queue):
    return list(iter(queue.take, None))


def shape(requests):
    return [[want.chunk.id.decode() for want in request.wants] for request in requests]


def test_neighbours_share_a_request_in_the_order_asked():
    queue = Queue(9, 9)
    near = Chunk(b"near", SIZE, "a", 3 * SIZE + MAX_GAP, 100)
    queue.add([*chunks("b", 0), *chunks("a", 2, 1, 7), near], HOT)
    assert shape(started(queue)) == [["b0"], ["a1", "a2", "near"], ["a7"]]


def test_requests_start_by_urgency():
    queue = Queue(9, 9)
    for rank in (GPU, HOT, DEMAND, AHEAD):
        queue.add(chunks("a", 2 * rank), rank)
    assert [request.rank for request in started(queue)] == [DEMAND, AHEAD, HOT, GPU]


def test_bulk_leaves_connections_for_demand():
    queue = Queue(4, 2)
    queue.add(chunks("a", *range(0, 20, 2)), HOT)
    assert len(started(queue)) == 2
    queue.add(chunks("b", 0, 2, 4), DEMAND)
    assert shape(started(queue)) == [["b0"], ["b2"]]


def test_the_fill_takes_only_the_connections_that_are_spare():
    queue = Queue(9, 9)
    queue.fill_connections = 3
    queue.add(chunks("a", 0, 2, 4, 6), FILL)
    queue.add(chunks("b", 0), DEMAND)
    assert shape(started(queue)) == [["b0"], ["a0"], ["a2"]]
    queue.add(chunks("c", 0), AHEAD)
    assert shape(started(queue)) == [["c0"]]
    queue.fill_connections = 9
    assert shape(started(queue)) == [["a4"], ["a6"]]


def test_a_demand_takes_its_chunk_out_of_the_fill():
    queue = Queue(9, 9)
    queue.add(chunks("a", 0, 1, 2, 3), FILL)
    queue.add(chunks("a", 1), DEMAND)
    assert shape(started(queue)) == [["a1"], ["a0"], ["a2", "a3"]]


def test_a_dropped_fill_keeps_what_a_read_needs():
    queue = Queue(9, 9)
    _, read, _, _ = queue.add(chunks("a", 0, 2, 4, 5), FILL)
    read.is_read = True
    queue.add(chunks("a", 4), AHEAD)
    queue.drop_fill()
    assert shape(started(queue)) == [["a4"], ["a2"]]
    assert queue.wants.keys() == {b"a4", b"a2"}


def test_chunks_that_compress_well_make_no_huge_request():
    queue = Queue(99, 99)
    queue.add([Chunk(b"%d" % n, 1 << 20, "a", n * 100, 100) for n in range(100)], HOT)
    assert max(len(request.wants) for request in started(queue)) << 20 == REQUEST_PLAIN_BYTES


def test_what_the_cache_lacks_after_all_is_fetched_at_the_rank_of_its_most_urgent_reader():
    queue = Queue(9, 9)
    cached = queue.start_cached(chunks("a", 0, 1), FILL)
    queue.add(chunks("a", 1), DEMAND)
    assert not started(queue)
    cached.wants[0].data = b"found"
    queue.requeue(cached)
    (request,) = started(queue)
    assert (shape([request]), request.rank) == ([["a1"]], DEMAND)


def test_a_demand_brings_its_part_of_the_working_set_forward():
    queue = Queue(9, 1)
    queue.add([*chunks("a", 0), *chunks("b", 0), *chunks("c", 0, 1)], HOT)
    queue.add(chunks("c", 1), DEMAND)
    assert shape(started(queue)) == [["c0", "c1"]]


steps = st.tuples(
    st.lists(st.integers(0, 60), max_size=40), st.integers(DEMAND, FILL), st.booleans()
)


@given(st.lists(steps, max_size=12))
def test_every_wanted_chunk_is_requested_exactly_once(steps):
    queue, requests = Queue(3, 2), []
    for numbers, rank, finish in steps:
        queue.add(chunks("a", *numbers), rank)
        requests += started(queue)
        assert len(queue.active) <= 3
        if finish:
            queue.active.clear()
    while len(queue):
        queue.active.clear()
        requests += started(queue)
    requested = [want.chunk.offset // SIZE for request in requests for want in request.wants]
    assert sorted(requested) == sorted({number for numbers, _, _ in steps for number in numbers})
    assert all(0 < len(request.wants) * SIZE <= max(REQUEST_BYTES) for request in requests)
