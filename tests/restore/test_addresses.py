"""Checks the address map against a dict from each missing page to its offset in the file."""

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from snapfs.restore.addresses import PAGE, AddressMap, Move, Range, blocks, joined, whole_pages

PAGES = 40
starts, lengths = st.integers(0, PAGES), st.integers(0, 12)


def pages_of(ranges):
    """Return (address, offset) in pages, in the order given."""
    return [
        ((part.address + at) // PAGE, (part.offset + at) // PAGE)
        for part in ranges
        for at in range(0, part.size, PAGE)
    ]


class Model(RuleBasedStateMachine):
    @initialize(runs=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 8), st.integers(0, 2))))
    def dump(self, runs):
        ranges, address, offset = [], 0, 0
        for gap, length, eager in runs:
            ranges.append(Range((address + gap) * PAGE, length * PAGE, (offset + eager) * PAGE))
            address, offset = address + gap + length, offset + eager + length
        self.map, self.pages = AddressMap(ranges), dict(pages_of(ranges))

    @rule(start=starts, length=lengths)
    def unmap(self, start, length):
        self.map.remove(start * PAGE, length * PAGE)
        self.pages = {a: o for a, o in self.pages.items() if not start <= a < start + length}

    @rule(start=starts, length=lengths)
    def place(self, start, length):
        self.map.remove_stored(start * PAGE, length * PAGE)
        self.pages = {a: o for a, o in self.pages.items() if not start <= o < start + length}

    @rule(source=starts, to=starts, length=lengths)
    def remap(self, source, to, length):
        self.map.change([Move(source * PAGE, to * PAGE, length * PAGE)], [])
        moved = {at: self.pages.pop(source + at, None) for at in range(length)}
        for at, offset in moved.items():
            self.pages.pop(to + at, None)
            if offset is not None:
                self.pages[to + at] = offset

    @rule()
    def fork(self):
        parent, self.map = self.map, AddressMap(self.map)
        parent.remove(0, 1 << 40)

    @rule(start=starts, length=lengths)
    def look_up(self, start, length):
        span, within = (start * PAGE, length * PAGE), range(start, start + length)
        by_address = sorted(self.pages.items())
        by_offset = sorted(by_address, key=lambda page: page[1])
        assert pages_of(self.map.at(*span)) == [p for p in by_address if p[0] in within]
        assert pages_of(self.map.stored_at(*span)) == [p for p in by_offset if p[1] in within]

    @invariant()
    def agrees(self):
        assert pages_of(self.map) == sorted(self.pages.items())
        assert self.map.size == len(self.pages) * PAGE
        assert all(part.size for part in self.map)


TestModel = Model.TestCase
TestModel.settings = settings(stateful_step_count=25)


@given(st.integers(0, 5 * PAGE), st.integers(0, 5 * PAGE))
def test_whole_pages_are_those_inside(start, size):
    inside = [at for at in range(0, 11 * PAGE, PAGE) if start <= at and at + PAGE <= start + size]
    assert [at for at, _ in blocks(*whole_pages(start, start + size), PAGE)] == inside


def test_only_near_and_later_spans_are_joined():
    spans = [(10, 5), (12, 1), (17, 3), (23, 1), (0, 30)]
    assert joined(spans, gap=2) == [(10, 10), (23, 1), (0, 30)]
