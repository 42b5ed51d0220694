"""One address space: a userfaultfd, and the map of the pages that it still lacks.

`Space.place` is where a fault's bytes arrive. It looks up the addresses at which they are still
missing, and copies them there with `userfaultfd.try_copy`.

A thread that changes its mappings runs on as soon as its event has been read. If the pager looked
up an address before that moment and copied to it afterwards, it could bring back bytes that the
process has dropped. So a look-up and its copy happen under a shared lock, and the same lock is
taken exclusively to read from the descriptor or to begin a round (see `changes`). No page is placed
until the round is over. The lock is never held during a fetch.
"""

import errno
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise, product

from snapfs.restore.addresses import PAGE, AddressMap, Range
from snapfs.restore.errors import LostPagesError, UnknownOrderError
from snapfs.restore.linux import mappings, syscalls
from snapfs.restore.pager import changes, userfaultfd
from snapfs.restore.pager.changes import Effect, Evidence, Inheritance
from snapfs.restore.pager.forks import children_of_multithreaded, require_agreement, withheld
from snapfs.restore.pager.threads import PAUSE, Hold, Owner
from snapfs.restore.pager.userfaultfd import FAULT, FORK, Event
from snapfs.restore.parallel import Turns

# No event or fault can be read during a copy. Copying this much takes about a millisecond.
MAX_COPY = 2 << 20
# A fault on fresh memory maps up to this many zeros. Such memory is mostly used in ascending order,
# and each fault on it costs a trip through Python.
ZERO_AHEAD = 2 << 20
# `settle_zeros` unregisters runs of at least this size. Each adds two mappings, so even 140 GiB of
# video memory can't use more than half of the kernel's default limit on their number.
MIN_UNREGISTERED = 8 << 20
# The kernel doesn't signal the end of a call. A round polls for it rapidly for this long after the
# last event, and more slowly after that.
BRIEF_CALL = 0.002
# The longest wait between a call's effect and its event. Unmapping a terabyte takes less.
EVENT_TIMEOUT = 120.0
# Threads that change their mappings without a pause would starve all copies. If no copy has been
# made since the last round, the threads are held for up to this much longer.
COPY_WINDOW = 0.01


class Space:
    def __init__(self, fd: int, missing: AddressMap, owner: Owner) -> None:
        self.fd = fd
        self.owner = owner
        self._missing = missing
        self._lent = AddressMap()  # Missing pages that the caller of `lend` will place.
        self.disturbed = False  # Whether pages were moved to or from a range on loan.
        self._loans: set[tuple[int, int]] = set()
        self._map_lock = Turns(1)  # Copies run in parallel, and each changes the map.
        self._lock = _SharedLock()
        self._up_to_date = threading.Event()  # Cleared during a round.
        self._up_to_date.set()
        self._events: list[Event] = []  # The events of the current round.
        # For each of those events, the value of `Hold.unheld` just before it was read.
        self._unheld: dict[Event, list[list[mappings.RegisteredMapping]]] = {}
        self._inheritance: Inheritance | None = None
        self._placing = 0  # The number of threads that have bytes to copy.
        self._has_copied = True  # Whether any copy has succeeded since the last round.

    @property
    def needs_round(self) -> bool:
        return not self._up_to_date.is_set()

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

    def missing_in(self, offset: int, size: int) -> list[Range]:
        """Return the parts of a range of the pages file that this process still lacks."""
        with self._map_lock:
            return list(self._missing.stored_at(offset, size))

    def next_missing(self, offset: int, size: int) -> Range | None:
        with self._map_lock:
            return next(self._missing.stored_at(offset, size), None)

    def skip(self, offset: int, size: int) -> None:
        """Never place this part of the file: it is in place already, or it is to read as zeros."""
        with self._map_lock:
            self._missing.remove_stored(offset, size)

    def read_faults(self) -> list[int]:
        """Return the addresses of the pages that the process is waiting for.

        Reading stops if the process is changing its mappings, and `needs_round` is then true.
        """
        faults = []
        with self._lock.exclusive():
            while syscalls.readable([self.fd], 0):
                if not userfaultfd.is_changing(self.fd):
                    faults += self._read_event()
                    if not self._events:
                        continue
                self._up_to_date.clear()
                break
        return faults

    def _read_event(self) -> list[int]:
        """Read one event. Return its page if it is a fault, and keep any other for the round."""
        event = userfaultfd.read(self.fd)
        if event and event.kind == FAULT:
            return [event.second - event.second % PAGE]
        self._events += [event] if event else []
        return []

    def answer_with_zeros(self, address: int) -> bool:
        """Answer a fault on a page that has no data in the snapshot.

        Return False if the caller has to answer it, because the page has data or a round is on.
        """
        with self._lock.shared():
            if self.needs_round:
                return False
            with self._map_lock:
                lent = next(self._lent.at(address, ZERO_AHEAD), None)
                following = next(self._missing.at(address, ZERO_AHEAD), None)
            if lent and lent.address == address:
                return True  # The caller of `lend` places the page, which wakes the thread.
            following = min(filter(None, (lent, following)), default=None)
            size = following.address - address if following else ZERO_AHEAD
            if not size:
                return False
            while (
                done := userfaultfd.zero(self.fd, address, size)
            ) == -errno.ENOENT and size > PAGE:
                size = max(size // 4 // PAGE, 1) * PAGE  # The range crosses the end of the mapping.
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

    def _place(self, offset: int, length: int, source: int) -> None:
        """Copy a range of the file. Its byte at offset N is at our address `source + N`."""
        step = MAX_COPY
        while not self.needs_round or self._up_to_date.wait():
            with self._lock.shared():
                if self.needs_round:
                    continue
                if (part := self.next_missing(offset, length)) is None:
                    return
                size = min(part.size, step)
                try:
                    done = userfaultfd.try_copy(self.fd, part.address, source + part.offset, size)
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
            if part.offset + done == offset + length:
                return
            # A copy stops short at the end of a mapping, or at a page that is already in place.
            # More of those may follow, so go on with small steps and let them grow again.
            step = done if done < size else min(step * 2, MAX_COPY)

    def wake(self, address: int, size: int = PAGE) -> None:
        with self._lock.shared():
            if self.fd >= 0:
                userfaultfd.wake(self.fd, address, size)

    def duplicate_fd(self) -> int:
        """Return a duplicate of the descriptor, or -1 once the space is closed."""
        with self._lock.shared():
            return os.dup(self.fd) if self.fd >= 0 else -1

    def lend(self, address: int, size: int) -> list[Range]:
        """Return the missing parts of a range, and stop serving them until `take_back`."""
        with self._map_lock:
            parts = list(self._missing.at(address, size))
            self._missing.remove(address, size)
            self._lent = AddressMap([*self._lent, *parts])
            self._loans.add((address, size))
            return parts

    def settle_zeros(self, address: int, size: int) -> None:
        """Keep the pages of a loan that have no data from faulting through the pager.

        Long runs are left to the kernel, which can map its huge zero page there. That splits the
        mapping, so it is only for memory that the process won't move. The kernel still reports one
        event when the whole range is unmapped. If a request fails, the pager answers those faults.
        """
        # A copy that began before the loan must not find its page unregistered.
        with self._lock.exclusive():
            with self._map_lock:
                lent = [(part.address, part.size) for part in self._lent.at(address, size)]
            for (start, length), (end, _) in pairwise([(address, 0), *lent, (address + size, 0)]):
                gap = start + length, end - start - length
                is_long = gap[1] >= MIN_UNREGISTERED
                if gap[1] and not (is_long and userfaultfd.unregister(self.fd, *gap)):
                    userfaultfd.zero(self.fd, *gap)

    def take_back(self, address: int, size: int, *, placed: bool) -> None:
        """End a loan. Unless its pages were `placed`, the pager serves them again."""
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

    def run_round(self, hold: Hold) -> tuple[list[int], list["Space"]]:
        """Read events until no call is under way, and then update the map.

        Return the faults that were read meanwhile, and the address spaces of new forks.
        """
        faults, progress = [], time.monotonic()
        while True:
            if self._events:
                hold.note_event()
            if not userfaultfd.is_changing(self.fd):
                try:
                    forks = self._update_map(hold)
                    break
                except BlockingIOError:  # A thread that was asleep has made a call just now.
                    continue
            waited = time.monotonic() - progress
            if syscalls.readable([self.fd], 0 if waited < BRIEF_CALL else BRIEF_CALL):
                hold.extend()
                known = len(self._events)
                faults += self._read_event()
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
        self._up_to_date.set()
        return faults, forks

    def wait_for_starved_copies(self) -> None:
        """Give waiting copies a moment before the held threads run on. See `COPY_WINDOW`."""
        deadline = time.monotonic() + (0 if self._has_copied else COPY_WINDOW)
        while self._placing and time.monotonic() < deadline:
            time.sleep(userfaultfd.RETRY_PAUSE)
        self._has_copied = False

    def _update_map(self, hold: Hold) -> list["Space"]:
        """Apply the round's events to the map, and return the address spaces of new forks.

        If another call has begun, the kernel refuses queries. This then raises `BlockingIOError`
        without applying the events, and the round goes on.
        """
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
                changes.require_independent(self._events, self._missing_or_lent())
                return self._apply(self._events, hold)
            except UnknownOrderError:
                if not userfaultfd.is_gone(self.fd) or any(e.kind == FORK for e in self._events):
                    raise
                return []

    def _apply(self, events: Sequence[Event], hold: Hold) -> list["Space"]:
        made, absent = changes.calls(events), self._missing_or_lent()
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
            fork._up_to_date.clear()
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
        """Remove the pages under MADV_DONTFORK or MADV_WIPEONFORK from the maps of new children."""
        earlier = [listing for e in events if e.kind == FORK for listing in self._unheld.get(e, ())]
        listings, children = self._listings(hold, earlier), children_of_multithreaded(forkers)
        maps = [kept := self._missing_or_lent()]
        # The children may still have pages that the parent's other threads dropped in this round.
        if len(events) > len(forks):
            maps.append(dropped := AddressMap(forks[0]._missing))
            for part in kept:
                dropped.remove_stored(part.offset, part.size)
        for pages in maps:
            parts = withheld(listings, pages)
            for child in children:
                require_agreement(child, pages, parts)
            for part, fork in product(parts, forks):
                fork.skip(part.offset, part.size)

    def _listings(
        self, hold: Hold, earlier: list[list[mappings.RegisteredMapping]]
    ) -> list[list[mappings.RegisteredMapping]]:
        """Return listings of mappings, one of which has the flags as they were at the fork."""
        # The only thread wasn't held, so it may have changed the flags since `earlier` was read.
        if hold.is_alone and earlier:
            return earlier
        listings = [*map(mappings.registered, hold.pids), *earlier]
        if userfaultfd.is_gone(self.fd):  # The parent was killed, but its children have its flags.
            return list(filter(None, map(mappings.registered, self.owner.child().candidates())))
        return listings

    def _missing_or_lent(self) -> AddressMap:
        return AddressMap([*self._missing, *self._lent]) if self._lent.size else self._missing

    def _evidence(self, hold: Hold) -> Evidence:
        def registered(page: int) -> bool:
            with suppress(ProcessLookupError):
                return userfaultfd.is_registered(self.fd, page)
            return False

        return Evidence(registered, hold.mremaps, hold.has_pages)

    def _change(self, effect: Effect) -> None:
        # A dropped range stays registered with the userfaultfd. Unregistering it would split its
        # mapping, and a later mremap across the split would fail.
        self._missing.change(*effect)
        self._lent.change(*effect)
        self.disturbed |= any(
            start < at + size and at < start + length
            for start, length in self._loans
            for *ends, size in effect.moved
            for at in ends
        )


class _SharedLock:
    """A readers-writer lock. The writer has priority, because the workload is waiting for it.

    While there is no writer, readers take no lock. Threads that contend for one also have to
    wait for the GIL as they hold it, so the copies of a fast fill would queue up there.
    """

    def __init__(self) -> None:
        self._writer = threading.Lock()
        self._sharers: set[object] = set()
        self._left = threading.Condition(threading.Lock())

    @contextmanager
    def shared(self) -> Iterator[None]:
        # Each side announces itself before it looks for the other, so at least one sees the other.
        self._sharers.add(token := object())
        if self._writer.locked():
            self._leave(token)
            with self._writer:
                self._sharers.add(token)
        try:
            yield
        finally:
            self._leave(token)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._writer:
            with self._left:
                self._left.wait_for(lambda: not self._sharers)
            yield

    def _leave(self, token: object) -> None:
        self._sharers.remove(token)
        if self._writer.locked():
            with self._left:
                self._left.notify()
