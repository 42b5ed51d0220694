from snapfs.reader.link import Link, Sample

SIZE = 4 << 20


def settle(link, each, total):
    """Return the connections that a link with these rates is given in the end."""
    link.note(Sample(0.03, SIZE, SIZE / each))
    for _ in range(200):
        link.note(Sample(0.03, SIZE, SIZE / min(each, total / link.connections)))
    return link.connections


def test_a_slow_link_gives_the_fill_few_connections_and_a_fast_one_all():
    assert settle(Link(12), 85e6, 125e6) <= 3
    assert settle(Link(48), 85e6, 12e9) == 48
    assert 15 <= settle(Link(48), 85e6, 1.25e9) <= 30


def test_a_round_trip_is_worth_its_delay_times_a_connections_rate():
    link = Link(12)
    assert link.bytes_per_round_trip == 0
    link.note(Sample(0.03, SIZE, SIZE / 50e6))
    link.note(Sample(2.0, SIZE, SIZE / 5e6))
    assert 1.4e6 < link.bytes_per_round_trip < 1.6e6
