"""Checks how a round of userfaultfd events changes the address map.

The reference is a model of the kernel that delivers the events in any order.
"""

import random
from collections import Counter
from contextlib import nullcontext, suppress

import pytest
from hypothesis import settings

from snapfs.restore.addresses import PAGE, AddressMap, Range
from snapfs.restore.errors import UnknownOrderError
from snapfs.restore.pager import changes
from snapfs.restore.pager.changes import MREMAP_FIXED, Evidence, Inheritance, Mremap
from snapfs.restore.pager.userfaultfd import FORK, REMAP, REMOVE, UNMAP, Event, counts_calls

MAYMOVE, FRESH, IN_PLACE = 1, -1, -2


class Kernel:
    """A model of an address space, measured in pages.

    Each thread owns one buffer, and a new buffer goes into the first gap that fits.
    """

    def __init__(self, chance):
        self.chance, self.mremaps, self.child = chance, [], None
        self.pages = {}  # For each registered page: its offset if missing, FRESH or IN_PLACE.
        self.buffers, at = [], 1
        for _ in range(5):
            size = chance.randint(1, 4)
            self.buffers.append((at, size))
            for page in range(at, at + size):
                self.pages[page] = page if chance.random() < 0.8 else IN_PLACE
            at += size + chance.choice([0, 0, 0, 1])

    def missing(self, pages=None):
        found = self.pages if pages is None else pages
        return {page: offset for page, offset in found.items() if offset >= 0}

    def evidence(self, pages=None):
        found = self.pages if pages is None else pages

        def touched(address, size):
            return IN_PLACE in map(found.get, range(address // PAGE, (address + size) // PAGE))

        return Evidence(lambda address: address // PAGE in found, lambda: self.mremaps, touched)

    def is_free(self, start, size):
        return not any(page in self.pages for page in range(start, start + size))

    def grow(self, thread):
        """Grow a buffer in place, for which the kernel sends no event."""
        (start, size), more = self.buffers[thread], self.chance.randint(1, 4)
        if self.is_free(start + size, more):
            self.pages |= dict.fromkeys(range(start + size, start + size + more), FRESH)
            self.buffers[thread] = start, size + more

    def part(self, thread):
        start, size = self.buffers[thread]
        skipped = self.chance.choice([0, self.chance.randrange(size)])
        left = size - skipped
        return start + skipped, self.chance.choice([left, self.chance.randint(1, left)])

    def take(self, start, size):
        return [self.pages.pop(page) for page in range(start, start + size)]

    def move(self, thread):
        (start, size), more = self.part(thread), self.chance.choice([0, 0, 2])
        target = next(at for at in range(1, 999) if self.is_free(at, size + more))
        self.pages |= dict(enumerate(self.take(start, size) + [FRESH] * more, target))
        self.mremaps.append(Mremap(start * PAGE, size * PAGE, (size + more) * PAGE, MAYMOVE))
        return [event(REMAP, start, target, size), event(UNMAP, start, start + size)]

    def unmap(self, thread):
        self.take(*(span := self.part(thread)))
        return [event(UNMAP, span[0], sum(span))]

    def shrink(self, thread):
        start, size = self.buffers[thread]
        kept = self.chance.randint(1, size)
        self.take(start + kept, size - kept)
        self.mremaps.append(Mremap(start * PAGE, size * PAGE, kept * PAGE, 0))
        return [event(UNMAP, start + kept, start + size)] if kept < size else []

    def drop(self, thread):
        start, size = self.part(thread)
        self.pages |= dict.fromkeys(range(start, start + size), FRESH)
        return [event(REMOVE, start, start + size)]

    def round(self, calls, *, growth=False, fork=False):
        """Let each thread make one call, and return the events in a random order."""
        threads, queues = self.chance.sample(range(5), 5), []
        fork_at = self.chance.randrange(6) if fork else None
        for turn, thread in enumerate([*threads, None]):
            if turn == fork_at:
                self.child = dict(self.pages)
                queues.append([event(FORK, 0, 0)])
            if thread is not None:
                if growth:
                    self.grow(thread)
                queues.append(getattr(self, self.chance.choice(calls))(thread))
        turns = [queue for queue in queues for _ in queue]
        self.chance.shuffle(turns)
        return [queue.pop(0) for queue in turns]


def event(kind, *pages):
    return Event(kind, *(page * PAGE for page in (*pages, 0)[:3]))


def address_map(missing):
    return AddressMap(Range(page * PAGE, PAGE, offset * PAGE) for page, offset in missing.items())


def as_pages(pages):
    return {part.address // PAGE: part.offset // PAGE for part in pages}


def outcomes(rounds, **options):
    """Return the share of rounds that were followed, not given up. A wrong result fails."""
    counts = Counter()
    # The thorough Hypothesis profile runs more rounds.
    for seed in range(rounds * settings().max_examples // 50):
        kernel = Kernel(random.Random(seed))
        parent, child = (address_map(kernel.missing()) for _ in range(2))
        calls = ["move", "move", "unmap", "shrink", *([] if options.get("fork") else ["drop"])]
        made = changes.calls(kernel.round(calls, **options))
        counts["all"] += 1
        with suppress(UnknownOrderError):
            parent.change(*changes.effect(made, parent, kernel.evidence()))
            assert as_pages(parent) == kernel.missing(), seed
            if kernel.child is not None:
                inheritance = Inheritance(made, child, kernel.evidence())
                child.change(*inheritance.effect([], kernel.evidence(kernel.child)))
                assert as_pages(child) == kernel.missing(kernel.child), seed
            counts["followed"] += 1
    return counts["followed"] / counts["all"]


@pytest.mark.parametrize("fork", [False, True])
def test_calls_that_take_over_each_others_addresses_are_followed_in_any_order(fork):
    assert outcomes(3000, fork=fork) == 1


@pytest.mark.parametrize("fork", [False, True])
def test_with_unreported_growth_a_round_is_followed_or_given_up_but_never_wrong(fork):
    assert 0.3 < outcomes(6000, growth=True, fork=fork) < 1


def follow(events, missing, registered=(), mremaps=()):
    pages = address_map(missing)
    evidence = Evidence(lambda address: address // PAGE in registered, lambda: mremaps, None)
    pages.change(*changes.effect(changes.calls(events), pages, evidence))
    return as_pages(pages)


def test_a_neighbour_that_grew_into_a_moved_buffer_and_shrank_leaves_its_pages_alone():
    events = [event(UNMAP, 4, 6), event(REMAP, 4, 20, 2), event(UNMAP, 4, 6)]
    shrink = Mremap(2 * PAGE, 4 * PAGE, 2 * PAGE, 0)
    assert follow(events, {4: 0, 5: 1}, {2, 3}, [shrink]) == {20: 0, 21: 1}
    # Unless that shrinking mremap is known, the same events could also mean that the neighbour
    # moved the part by which it had grown.
    for mremaps in ([], [shrink._replace(flags=MAYMOVE | MREMAP_FIXED)]):
        with pytest.raises(UnknownOrderError, match=r"0x4000 .* --eager"):
            follow(events, {4: 0, 5: 1}, {2, 3}, mremaps)


def test_one_shrinking_call_does_not_explain_two_events():
    events = [event(UNMAP, 5, 7), event(REMAP, 3, 17, 4), event(UNMAP, 3, 7), event(UNMAP, 5, 7)]
    with pytest.raises(UnknownOrderError):
        follow(events, {6: 0}, {1, 2, 3, 4}, [Mremap(PAGE, 6 * PAGE, 4 * PAGE, 0)])


def test_a_child_keeps_pages_that_another_thread_was_dropping():
    pages = address_map({4: 0})
    mapped = Evidence(lambda _: True, list, None)
    made = changes.calls([event(REMOVE, 4, 5), event(FORK, 0, 0)])
    pages.change(*Inheritance(made, pages, mapped).effect([], mapped))
    assert as_pages(pages) == {4: 0}


@pytest.mark.parametrize(
    ("events", "is_clear"),
    [
        ([event(UNMAP, 9, 10), event(REMAP, 4, 9, 1), event(UNMAP, 4, 5)], True),
        ([event(FORK, 0, 0), event(REMOVE, 4, 5)], True),
        ([event(REMOVE, 4, 5), event(FORK, 0, 0)], False),
        ([event(REMOVE, 4, 5), event(REMAP, 4, 9, 1)], False),
        ([event(REMAP, 4, 9, 1), event(UNMAP, 4, 5), event(REMAP, 9, 12, 1)], False),
    ],
)
def test_threads_that_cannot_be_held_may_only_make_calls_whose_order_is_clear(events, is_clear):
    with nullcontext() if is_clear else pytest.raises(UnknownOrderError):
        assert changes.require_independent(events, address_map({4: 0})) is None


def test_kernels_that_do_not_count_calls_are_known():
    releases = ("4.19.0", "5.10.0-35-amd64", "5.15.0-1", "6.1.0", "7.0")
    assert list(filter(counts_calls, releases)) == list(releases[2:])
