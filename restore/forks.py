"""The missing pages that a forked child must not get.

MADV_DONTFORK and MADV_WIPEONFORK keep a mapping's pages from a child, and random generators rely on
that to notice a fork. Neither call has an event, so the flags are read from the parent's mappings
while the thread that forked is held.
"""

import re
from typing import NamedTuple

from snapfs.restore import processes
from snapfs.restore.addresses import AddressMap, Range
from snapfs.restore.errors import LostPagesError, UnknownOrderError
from snapfs.restore.threads import read_proc

_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) .*\n(?:[A-Z].*\n)*?VmFlags:(.*)", re.MULTILINE)
_DONTFORK, _WIPEONFORK, _REGISTERED = b"dc", b"wf", b"um"


class _Mapping(NamedTuple):
    address: int
    size: int
    flags: list[bytes]


def withheld(pids: list[int], forkers: list[tuple[int, int]], missing: AddressMap) -> list[Range]:
    """Return the parent's `missing` pages that its new children don't inherit.

    The parent is one of `pids`, and `forkers` are the (pid, tid) of the threads that have forked.
    """
    answers = {
        tuple(
            part
            for address, size, flags in mappings
            if _DONTFORK in flags or _WIPEONFORK in flags
            for part in missing.at(address, size)
        )
        for mappings in filter(None, map(_mappings, pids))
    }
    if len(answers) != 1:
        raise LostPagesError(
            "a process forked, and its mappings can't be read to learn which of them the child "
            "has. If this happens again, restore this workload with --eager."
        )
    parts = AddressMap(*answers)
    for pid, tid in forkers:
        if len(processes.listing(f"/proc/{pid}/task")) > 1:
            for child in read_proc(f"/proc/{pid}/task/{tid}/children").split()[-1:]:
                _require_agreement(int(child), missing, parts)
    return list(parts)


def _require_agreement(child: int, missing: AddressMap, withheld: AddressMap) -> None:
    """Another thread may have changed a flag since the fork. The child's mappings then differ."""
    for address, size, flags in _mappings(child):
        expected = list(missing.at(address, size)) if _WIPEONFORK in flags else []
        if _REGISTERED in flags and list(withheld.at(address, size)) != expected:
            raise UnknownOrderError(address)


def _mappings(pid: int) -> list[_Mapping]:
    # A process's first thread shows no mappings once it has ended, so the others are asked too.
    threads = processes.listing(f"/proc/{pid}/task")
    text = next(filter(None, (read_proc(f"/proc/{pid}/task/{t}/smaps") for t in threads)), b"")
    return [
        _Mapping(int(start, 16), int(end, 16) - int(start, 16), flags.split())
        for start, end, flags in _MAPPING.findall(text)
    ]
