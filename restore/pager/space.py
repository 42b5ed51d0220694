"""One address space: a userfaultfd, and the map of the pages that it still lacks.

A process goes on the moment its event is read. A copy made after that, from a look-up made before
it, could bring back bytes that the process has dropped. So a look-up and its copy share a lock that
is taken exclusively to read from the descriptor or to begin a round (see `changes`), and nothing is
placed until the round is over. Nothing is fetched under the lock.
"""

import errno
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product

from snapfs.restore.addresses import PAGE, AddressMap, Range
from snapfs.restore.errors import LostPagesError, UnknownOrderError
from snapfs.restore.linux import mappings, syscalls
from snapfs.restore.pager import changes, userfaultfd
from snapfs.restore.pager.changes import Effect, Evidence, Inheritance
from snapfs.restore.pager.forks import children_among_threads, require_agreement, withheld
from snapfs.restore.pager.threads import PAUSE, Hold, Owner
from snapfs.restore.pager.userfaultfd import FAULT, FORK, Event

# A copy keeps events and faults from being read. This much takes about half a millisecond.
MAX_COPY = 1 << 20
# Fresh memory is mostly used upwards, and each fault on it costs a trip through Python.
ZERO_AHEAD = 2 << 20
# Nothing signals the end of a call, so it is looked for very often for this long.
BRIEF_CALL = 0.002
# Between a call's effect and its event. Unmapping a terabyte takes less.
EVENT_TIMEOUT = 120.0
# Threads that call without a pause leave no moment for a copy. They are then held this much longer.
COPY_WINDOW = 0.01


class Space:
    def __init__(self, fd: int, missing: AddressMap, owner: Owner) -> None:
        self.fd = fd
        self.owner = owner
        self._missing = missing
        self._lent = AddressMap()  # Missing too, but for a borrower to place.
        self.disturbed = False  # Whether pages were moved to or from a range on loan.
        self._loans: set[tuple[int, int]] = set()
        self._map_lock = threading.Lock()  # Copies run side by side, and each changes the map.
        self._lock = _SharedLock()
        self._settled = threading.Event()  # Clear during a round, while the map is out of date.
        self._settled.set()
        self._events: list[Event] = []  # Those of this round.
        self._unheld: dict[Event, list[list[mappings.Mapping]]] = {}  # As it was before each.
        self._inheritance: Inheritance | None = None
        self._placing = 0  # The threads that have bytes to copy.
        self._has_copied = True  # Since the last round.

    @property
    def needs_round(self) -> bool:
        return not self._settled.is_set()

    @property
    def missing_bytes(self) -> int:
        return self._missing.size

    @property
    def lent_bytes(self) -> int:
        return self._lent.size

    @property
    def complete(self) -> bool:
        with self._map_lock:
            return not (self._missing.size or self._loans)

    def at(self, address: int, size: int) -> list[Range]:
        with self._map_lock:
            return list(self._missing.at(address, size))

    def stored_at(self, offset: int, size: int) -> list[Range]:
        with self._map_lock:
            return list(self._missing.stored_at(offset, size))

    def next_stored(self, offset: int, size: int) -> Range | None:
        with self._map_lock:
            return next(self._missing.stored_at(offset, size), None)

    def skip(self, offset: int, size: int) -> None:
        """Never place this part of the file: it is in place already, or it is to read as zeros."""
        with self._map_lock:
            self._missing.remove_stored(offset, size)

    def read_faults(self) -> list[int]:
        """Return the pages that the process waits for. Afterwards it may need a round."""
        faults = []
        with self._lock.exclusive():
            while syscalls.readable([self.fd], 0):
                if not userfaultfd.is_changing(self.fd):
                    faults += self._read()
                    if not self._events:
                        continue
                self._settled.clear()
                break
        return faults

    def run_round(self, hold: Hold) -> tuple[list[int], list["Space"]]:
        """Follow the calls that are under way. Return the faults meanwhile, and the new forks."""
        faults, progress = [], time.monotonic()
        while True:
            if self._events:
                hold.note_event()
            if not userfaultfd.is_changing(self.fd):
                try:
                    forks = self._follow(hold)
                    break
                except BlockingIOError:  # A thread that was asleep has made a call just now.
                    continue
            waited = time.monotonic() - progress
            if syscalls.readable([self.fd], 0 if waited < BRIEF_CALL else BRIEF_CALL):
                hold.extend()
                known = len(self._events)
                faults += self._read()
                self._unheld |= dict.fromkeys(self._events[known:], hold.unheld)
                progress = time.monotonic()
            elif waited < EVENT_TIMEOUT:
                time.sleep(PAUSE)
            else:
                raise LostPagesError(
                    f"a call that changes its mappings hasn't ended in {EVENT_TIMEOUT:g} s, and "
                    "no page can be placed meanwhile. Restore this workload with --eager."
                )
        self._events.clear()
        self._unheld.clear()
        self._settled.set()
        return faults, forks

    def let_copies_in(self) -> None:
        """Before the threads are let go, wait for copies that have found no moment since before."""
        deadline = time.monotonic() + (0 if self._has_copied else COPY_WINDOW)
        while self._placing and time.monotonic() < deadline:
            time.sleep(userfaultfd.RETRY_PAUSE)
        self._has_copied = False

    def answer_with_zeros(self, address: int) -> bool:
        """Answer a fault, unless its page has data to wait for."""
        with self._lock.shared():
            if self.needs_round:
                return False
            with self._map_lock:
                lent = next(self._lent.at(address, ZERO_AHEAD), None)
                following = next(self._missing.at(address, ZERO_AHEAD), None)
            if lent and lent.address == address:
                return True  # The borrower's copy wakes its thread.
            following = min(filter(None, (lent, following)), default=None)
            size = following.address - address if following else ZERO_AHEAD
            if not size:
                return False
            while (
                done := userfaultfd.zero(self.fd, address, size)
            ) == -errno.ENOENT and size > PAGE:
                size = max(size // 4 // PAGE, 1) * PAGE  # The mapping ends before that.
            if done <= 0:
                userfaultfd.wake(self.fd, address)
            return True

    def place(self, offset: int, data: bytes | memoryview) -> None:
        """Copy these bytes of the file to wherever they are still missing."""
        with self._map_lock:
            self._placing += 1
        try:
            self._place(offset, len(data), userfaultfd.address_of(data) - offset)
        except ProcessLookupError:
            self.abandon()
        finally:
            with self._map_lock:
                self._placing -= 1

    def wake(self, address: int, size: int = PAGE) -> None:
        with self._lock.shared():
            if self.fd >= 0:
                userfaultfd.wake(self.fd, address, size)

    def borrow_fd(self) -> int:
        """Return a duplicate of the descriptor, or -1 once the space is closed."""
        with self._lock.shared():
            return os.dup(self.fd) if self.fd >= 0 else -1

    def lend(self, address: int, size: int) -> list[Range]:
        """Leave what is missing of a range to somebody else, faults and all, and return it."""
        with self._map_lock:
            parts = list(self._missing.at(address, size))
            self._missing.remove(address, size)
            self._lent = AddressMap([*self._lent, *parts])
            self._loans.add((address, size))
            return parts

    def take_back(self, address: int, size: int, *, placed: bool) -> None:
        with self._map_lock:
            if not placed:
                self._missing = AddressMap([*self._missing, *self._lent.at(address, size)])
            self._lent.remove(address, size)
            self._loans.discard((address, size))
        self.wake(address, size)

    def abandon(self) -> None:
        """Forget every page, because the process is gone."""
        with self._map_lock:
            self._missing, self._lent = AddressMap(), AddressMap()

    def close(self) -> None:
        """Hand the memory back to the kernel. Whatever is still missing will read as zeros."""
        with self._lock.exclusive():
            self.abandon()
            os.close(self.fd)
            self.fd = -1

    def _place(self, offset: int, length: int, source: int) -> None:
        step = MAX_COPY
        while self._settled.wait():
            with self._lock.shared():
                if self.needs_round:
                    continue
                if (part := self.next_stored(offset, length)) is None:
                    return
                size = min(part.size, step)
                try:
                    done = userfaultfd.settle(self.fd, part.address, source + part.offset, size)
                except FileNotFoundError:
                    raise LostPagesError(
                        f"the mapping at {part.address:#x} is not there to take its pages, and the "
                        "kernel has reported no call. Restore this workload with --eager."
                    ) from None
                self.skip(part.offset, done)
            if not done:
                time.sleep(userfaultfd.RETRY_PAUSE)
                continue
            self._has_copied = True
            # After a short copy, more short mappings may follow, or more pages that are in place.
            step = done if done < size else min(step * 2, MAX_COPY)

    def _read(self) -> list[int]:
        """Read one event. Return its page if it is a fault, and keep any other for the round."""
        event = userfaultfd.read(self.fd)
        if event and event.kind == FAULT:
            return [event.second - event.second % PAGE]
        self._events += [event] if event else []
        return []

    def _follow(self, hold: Hold) -> list["Space"]:
        """Bring the map up to date. It stays as it is if the kernel refuses a question."""
        with self._map_lock:
            try:
                if self._inheritance:
                    own = changes.calls(self._events)
                    self._change(self._inheritance.effect(own, self._evidence(hold)))
                    self._inheritance = None
                if hold.is_complete:
                    return self._apply(self._events, hold)
                if hold.is_alone:  # The events of one thread are in order.
                    return [fork for event in self._events for fork in self._apply([event], hold)]
                changes.require_independent(self._events, self._absent())
                return self._apply(self._events, hold)
            except UnknownOrderError:
                if not userfaultfd.is_gone(self.fd) or any(e.kind == FORK for e in self._events):
                    raise
                return []

    def _apply(self, events: Sequence[Event], hold: Hold) -> list["Space"]:
        made, absent = changes.calls(events), self._absent()
        forkers = hold.forkers(sum(event.kind == FORK for event in events))
        evidence = self._evidence(hold)
        effect = changes.effect(made, absent, evidence)
        forks = [
            Space(event.first & 0xFFFFFFFF, AddressMap(absent), self.owner.child())
            for event in events
            if event.kind == FORK
        ]
        for fork in forks:
            fork._inheritance = Inheritance(made, fork._missing, evidence)
            fork._settled.clear()
        self._change(effect)
        try:
            if forks and forks[0].missing_bytes:
                self._withhold(events, forks, forkers, hold)
        except LostPagesError:
            if not all(userfaultfd.is_gone(fork.fd) for fork in forks):
                raise
        return forks

    def _withhold(
        self,
        events: Sequence[Event],
        forks: list["Space"],
        forkers: list[tuple[int, int]],
        hold: Hold,
    ) -> None:
        """Take from new children the pages that the parent's flags keep from them."""
        earlier = [view for e in events if e.kind == FORK for view in self._unheld.get(e, ())]
        views, children = self._views(hold, earlier), children_among_threads(forkers)
        maps = [kept := self._absent()]
        if len(events) > len(forks):  # What other threads have dropped may still be the children's.
            maps.append(dropped := AddressMap(forks[0]._missing))
            for part in kept:
                dropped.remove_stored(part.offset, part.size)
        for pages in maps:
            parts = withheld(views, pages)
            for child in children:
                require_agreement(child, pages, parts)
            for part, fork in product(parts, forks):
                fork.skip(part.offset, part.size)

    def _views(
        self, hold: Hold, earlier: list[list[mappings.Mapping]]
    ) -> list[list[mappings.Mapping]]:
        """Return lists of mappings, of which one has the flags as they were at the fork."""
        if hold.is_alone and earlier:  # It wasn't held, and may have changed them since.
            return earlier
        views = [*map(mappings.registered, hold.pids), *earlier]
        if userfaultfd.is_gone(self.fd):  # It was killed, but its children have the flags too.
            return list(filter(None, map(mappings.registered, self.owner.child().candidates())))
        return views

    def _absent(self) -> AddressMap:
        return AddressMap([*self._missing, *self._lent]) if self._lent.size else self._missing

    def _evidence(self, hold: Hold) -> Evidence:
        def registered(page: int) -> bool:
            with suppress(ProcessLookupError):
                return userfaultfd.is_registered(self.fd, page)
            return False

        return Evidence(registered, hold.mremaps, hold.has_pages)

    def _change(self, effect: Effect) -> None:
        # A dropped range stays registered. Splitting its mapping would break an mremap.
        self._missing.change(*effect)
        self._lent.change(*effect)
        self.disturbed |= any(
            start < at + size and at < start + length
            for start, length in self._loans
            for *ends, size in effect.moved
            for at in ends
        )


class _SharedLock:
    """Held by many or by one. Whoever wants it alone goes first, since a process waits on that."""

    def __init__(self) -> None:
        self._door = threading.Lock()
        self._sharers = 0
        self._changed = threading.Condition(threading.Lock())

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._door, self._changed:
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._door:
            with self._changed:
                self._changed.wait_for(lambda: not self._sharers)
            yield
