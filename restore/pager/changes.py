"""Working out what a round of memory calls did to the missing pages. This module does no I/O.

The kernel changes a mapping first, and queues the event only after it has dropped its lock. So the
events of different threads can arrive in any order. `Space` therefore collects a round: all events
between two moments at which no call is under way, with at most one call from each thread.

The calls of a round overlap in time. A correct program never makes two such calls on the same
memory, so each one acts on the memory as it was before the round. There is one exception: the
kernel can give a range that one call has vacated to another thread without an event, through a new
mapping or one that grows in place. Two calls then name the same addresses, and only the first acted
on the missing pages. The mappings that exist after the round usually show which call came first. If
they don't, the functions here raise `UnknownOrderError` and never guess.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, permutations
from typing import NamedTuple

from snapfs.restore.addresses import PAGE, AddressMap, Move
from snapfs.restore.errors import UnknownOrderError
from snapfs.restore.pager.userfaultfd import FORK, REMAP, REMOVE, UNMAP, Event

MREMAP_FIXED = 2


class Mremap(NamedTuple):
    """The arguments of an `mremap`, with both sizes rounded up to whole pages."""

    address: int
    old_size: int
    new_size: int
    flags: int


class Evidence(NamedTuple):
    """Queries to the kernel at the end of a round. They are slow, so each is made only on need."""

    registered: Callable[[int], bool]  # Whether a page is in one of the userfaultfd's mappings.
    mremaps: Callable[[], Sequence[Mremap]]  # The calls that the held threads have just made.
    # Whether any page of an (address, size) is in place. Memory added during the round has none.
    touched: Callable[[int, int], bool]


class Call(NamedTuple):
    """A system call that has moved, unmapped or dropped the range from `start` to `end`."""

    kind: int  # REMAP, UNMAP, or REMOVE for a `madvise` that drops pages.
    start: int
    end: int
    target: int = 0  # Where a REMAP has put `start`.

    @property
    def size(self) -> int:
        return self.end - self.start

    def covers(self, page: int) -> bool:
        return self.start <= page < self.end

    def new_size(self, evidence: Evidence) -> int | None:
        """Return how long a moved mapping has become. Its event has only the old length."""
        sizes = (made.new_size for made in evidence.mremaps() if made.address == self.start)
        return min(sizes, default=None)

    def lands_on(self, page: int, evidence: Evidence) -> bool:
        """Tell whether this call has moved a mapping to where it covers `page`."""
        if self.kind != REMAP or page < self.target:
            return False
        return page < self.target + (self.new_size(evidence) or self.size)

    def is_shrinking(self, evidence: Evidence) -> bool:
        """Tell whether this unmaps the tail of a mapping that an `mremap` has shrunk in place."""
        return self.kind == UNMAP and any(
            (address + new_size, address + old_size) == (self.start, self.end)
            for address, old_size, new_size, flags in evidence.mremaps()
            if not flags & MREMAP_FIXED
        )

    def missing(self, pages: AddressMap) -> int | None:
        """Return the first page in this call's range that is missing."""
        return next((part.address for part in pages.at(self.start, self.size)), None)


class Effect(NamedTuple):
    """The arguments of `AddressMap.change`."""

    moved: list[Move]
    dropped: list[tuple[int, int]]


def calls(events: Sequence[Event]) -> list[Call]:
    """Return the calls in the order of their events, without the UNMAP that ends each move."""
    found = []
    moved: Counter[tuple[int, int]] = Counter()
    for kind, first, second, size in events:
        if kind == REMAP:
            found.append(Call(REMAP, first, first + size, second))
            moved[first, first + size] += 1
        elif kind == UNMAP and moved[first, second]:
            moved[first, second] -= 1
        elif kind != FORK:
            found.append(Call(kind, first, second))
    return found


def effect(made: Sequence[Call], pages: AddressMap, evidence: Evidence) -> Effect:
    """Return how the calls `made` in one round have moved and dropped the missing `pages`."""

    def may_follow(later: Call, earlier: Call) -> bool:
        """Tell whether `later` can have acted on addresses reused after `earlier` vacated them."""
        if made.count(earlier) == 1 and earlier.is_shrinking(evidence):
            return False  # No other thread's mapping can grow through the part that was kept.
        if later.start < earlier.start or (later.kind == UNMAP and later.end > earlier.end):
            return True
        # Otherwise a mapping must have grown into the vacated range from below. Its lower part is
        # then still there, unless another call has removed it.
        below = later.start - PAGE
        if any(call.covers(below) for call in made if call is not earlier):
            return True
        return evidence.registered(below) and not any(c.lands_on(below, evidence) for c in made)

    vacating = [call for call in made if call.kind != REMOVE]
    carried = [AddressMap(pages.at(call.start, call.size)) for call in vacating]
    for (one, ones), (other, others) in combinations(zip(vacating, carried, strict=True), 2):
        if REMAP in (one.kind, other.kind) and (both := _overlap(one, other, pages)):
            is_later = may_follow(one, other)
            if is_later == may_follow(other, one):
                raise UnknownOrderError(both.start)
            (ones if is_later else others).remove(both.start, both.size)
    moved = [
        Move(part.address, part.address - call.start + call.target, part.size)
        for call, parts in zip(vacating, carried, strict=True)
        if call.kind == REMAP
        for part in parts
    ]
    return Effect(moved, [(call.start, call.size) for call in made])


def require_independent(events: Sequence[Event], pages: AddressMap) -> None:
    """Raise unless the order of these events makes no difference to the missing pages.

    This is for a round in which a thread couldn't be held, and so may have made several calls.
    """
    made = calls(events)
    for index, move in enumerate(made):
        if move.kind == REMAP and (page := move.missing(pages)) is not None:
            landed = Call(UNMAP, move.target, move.target + move.size)
            others = made[:index] + made[index + 1 :]
            if any(_overlap(move, other, pages) for other in others) or any(
                _overlap(landed, later) for later in made[index + 1 :]
            ):
                raise UnknownOrderError(page)
    last_fork = max((at for at, event in enumerate(events) if event.kind == FORK), default=0)
    for call in calls(events[:last_fork]):
        if call.kind == REMOVE and (page := call.missing(pages)) is not None:
            raise UnknownOrderError(page)
    if any(event.kind == FORK for event in events):
        for call, other in permutations(made, 2):
            if other.kind == REMAP and (page := call.missing(pages)) is not None:
                raise UnknownOrderError(page)


class Inheritance:
    """Decides which calls of the round in which a child was forked also apply to that child.

    Each other call of that round took effect either before the fork or after it, and the child's
    own mappings show which. A REMOVE is never applied to the child. If it began after the fork, the
    child must keep those pages. If it began before, it hadn't returned yet, so the child may too.
    """

    def __init__(self, made: Sequence[Call], pages: AddressMap, evidence: Evidence) -> None:
        """`pages` are those that the child lacks if the fork came first."""
        self._made = [call for call in made if call.kind != REMOVE]
        self._undecided = [
            (call, page) for call in self._made if (page := call.missing(pages)) is not None
        ]
        for one, other in combinations(self._made, 2):
            if both := _overlap(one, other, pages):
                raise UnknownOrderError(both.start)
        # Query the parent's state now, because it runs on before the child's first round.
        asked = [*(page for _, page in self._undecided), *(call.start for call in self._made)]
        reused = set(filter(evidence.registered, asked)) if self._undecided else set()
        mremaps = evidence.mremaps() if self._undecided else ()
        self._parent = evidence._replace(registered=reused.__contains__, mremaps=lambda: mremaps)
        # These calls acted on memory that existed before the round. Any other move may have acted
        # on memory that was added after the fork, so its absence in the child proves nothing.
        self._on_old_memory = {
            call
            for call in (self._made if self._undecided else ())
            if call.missing(pages) is not None
            or (call.kind == REMAP and evidence.touched(call.target, call.size))
        }

    def effect(self, own: Sequence[Call], child: Evidence) -> Effect:
        """Return the effect of the calls before the fork. `own` are the child's calls since."""

        def mapped(page: int) -> bool:
            """Tell whether the child had a mapping here when it was forked."""
            if any(call.covers(page) for call in own):
                return True
            if any(call.kind == REMAP and call.new_size(child) is None for call in own):
                raise UnknownOrderError(page)
            return child.registered(page) and not any(call.lands_on(page, child) for call in own)

        earlier = [
            call for call, page in self._undecided if self._came_first(call, page, mapped, ())
        ]
        moved = [Move(call.start, call.target, call.size) for call in earlier if call.kind == REMAP]
        return Effect(moved, [(call.start, call.size) for call in earlier])

    def _came_first(
        self, call: Call, page: int, mapped: Callable[[int], bool], asked: Iterable[Call]
    ) -> bool:
        """Tell whether `call` took effect before the fork. `page` is one that it has vacated.

        Usually it did if the child has no mapping there. But if one thread unmaps A while another
        moves B to A, a child may have either at that address. It has B if the move came first, and
        so the answer is that of the move. `asked` holds the calls whose answers already depend on
        this one, which keeps the recursion from looping.
        """
        others = [other for other in self._made if other is not call]
        if not mapped(page):
            if call in self._on_old_memory:
                return True
        elif not self._parent.registered(page) and not any(other.covers(page) for other in others):
            return False  # Nothing else has been at this address.
        if call.kind == REMAP:
            target = page - call.start + call.target
            if not mapped(target):
                return False
            if not any(other.covers(target) for other in others):
                return True
        # The child has either this call's memory there, or that of the move that replaced it.
        for other in others:
            if other.lands_on(page, self._parent) and other not in asked and mapped(page):
                return self._came_first(other, other.start, mapped, (*asked, call))
        raise UnknownOrderError(page)


def _overlap(one: Call, other: Call, pages: AddressMap | None = None) -> Call | None:
    """Return the range that two calls share. With `pages`, only if some of those lie in it."""
    both = Call(UNMAP, max(one.start, other.start), min(one.end, other.end))
    if both.size <= 0 or (pages is not None and both.missing(pages) is None):
        return None
    return both
