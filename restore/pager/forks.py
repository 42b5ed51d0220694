"""The missing pages that a forked child must not get.

A child doesn't inherit the pages of a mapping that has MADV_DONTFORK or MADV_WIPEONFORK, and random
generators rely on that to notice a fork. Setting these flags causes no userfaultfd event, so they
are read from the parent's mappings in /proc while the thread that forked is held.
"""

from collections.abc import Iterable

from snapfs.restore.addresses import AddressMap
from snapfs.restore.errors import LostPagesError, UnknownOrderError
from snapfs.restore.linux import mappings, processes
from snapfs.restore.linux.mappings import DONTFORK, WIPEONFORK, RegisteredMapping


def withheld(listings: Iterable[list[RegisteredMapping]], missing: AddressMap) -> AddressMap:
    """Return the parent's `missing` pages that its new children don't inherit.

    One of `listings` shows the flags as they were at the fork. It isn't known which one, so all of
    them have to give the same answer.
    """
    answers = {
        tuple(
            part
            for address, size, flags in listing
            if DONTFORK in flags or WIPEONFORK in flags
            for part in missing.at(address, size)
        )
        for listing in listings
    }
    if len(answers) != 1:
        raise LostPagesError(
            "a process forked, and the pager can't tell which of its mappings the child has. If "
            "this happens again, restore this workload with --eager."
        )
    return AddressMap(*answers)


def children_of_multithreaded(forkers: list[tuple[int, int]]) -> list[list[RegisteredMapping]]:
    """Return the mappings of the newest child of each (pid, tid) in a multithreaded process."""
    return [
        mappings.registered(int(child))
        for pid, tid in forkers
        if len(processes.listing(f"/proc/{pid}/task")) > 1
        for child in processes.read(f"/proc/{pid}/task/{tid}/children").split()[-1:]
    ]


def require_agreement(
    child: list[RegisteredMapping], missing: AddressMap, withheld: AddressMap
) -> None:
    """Raise if the child's own flags contradict `withheld`, which was worked out from the parent's.

    That happens if another thread of the parent has changed a flag since the fork.
    """
    for address, size, flags in child:
        expected = list(missing.at(address, size)) if WIPEONFORK in flags else []
        if list(withheld.at(address, size)) != expected:
            raise UnknownOrderError(address)
