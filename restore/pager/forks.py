"""The missing pages that a forked child must not get.

MADV_DONTFORK and MADV_WIPEONFORK keep a mapping's pages from a child, and random generators rely on
that to notice a fork. Neither call has an event, so the flags are read from the parent's mappings
while the thread that forked is held.
"""

from collections.abc import Iterable

from snapfs.restore.addresses import AddressMap
from snapfs.restore.errors import LostPagesError, UnknownOrderError
from snapfs.restore.linux import mappings, processes
from snapfs.restore.linux.mappings import DONTFORK, WIPEONFORK, Mapping


def withheld(views: Iterable[list[Mapping]], missing: AddressMap) -> AddressMap:
    """Return the parent's `missing` pages that its new children don't inherit.

    One of `views` shows the flags as they were at the fork, so all of them have to agree.
    """
    answers = {
        tuple(
            part
            for address, size, flags in view
            if DONTFORK in flags or WIPEONFORK in flags
            for part in missing.at(address, size)
        )
        for view in views
    }
    if len(answers) != 1:
        raise LostPagesError(
            "a process forked, and there is no telling which of its mappings the child has. If "
            "this happens again, restore this workload with --eager."
        )
    return AddressMap(*answers)


def children_among_threads(forkers: list[tuple[int, int]]) -> list[list[Mapping]]:
    """Return the mappings of the newest child of each (pid, tid) that has other threads."""
    return [
        mappings.registered(int(child))
        for pid, tid in forkers
        if len(processes.listing(f"/proc/{pid}/task")) > 1
        for child in processes.read(f"/proc/{pid}/task/{tid}/children").split()[-1:]
    ]


def require_agreement(child: list[Mapping], missing: AddressMap, withheld: AddressMap) -> None:
    """Another thread may have changed a flag since the fork. The child's mappings then differ."""
    for address, size, flags in child:
        expected = list(missing.at(address, size)) if WIPEONFORK in flags else []
        if list(withheld.at(address, size)) != expected:
            raise UnknownOrderError(address)
