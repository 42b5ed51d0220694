"""Each process's memory in a dump, with the lazy marks that CRIU forgot.

CRIU 4.2 means to keep the page under each stack pointer out of lazy memory, but its `is_stack`
compares the wrong bits. Where any thread's stack pointer falls on a page boundary, no page of that
process is marked, and a restore would download all of it first. So the marks are worked out again.
"""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from snapfs.restore.addresses import PAGE
from snapfs.restore.criu import images
from snapfs.restore.criu.images import LAZY, PRESENT, Memory
from snapfs.restore.criu.protobuf import Message, encode

# CRIU's `vma_entry_can_be_lazy`, by a mapping's flags and by its status.
_PRIVATE_ANONYMOUS, _LOCKED_OR_HUGE = 0x2 | 0x20, 0x2000 | 0x40000
_GROWS_DOWN = 0x100
_KERNELS_OWN = 1 << 2 | 1 << 3 | 1 << 12 | 1 << 16  # vsyscall, vdso, vvar, guard pages.


class Layout(NamedTuple):
    program: int  # The id of the file that the process runs.
    mappings: set[tuple[int, int, int]]  # Those that can be lazy: start, end, and MAP_GROWSDOWN.

    def in_common_with(self, parent: "Layout") -> list[tuple[int, int]]:
        """Return the (address, size) of each mapping that CRIU lets a child inherit."""
        common = self.mappings & parent.mappings if self.program == parent.program else ()
        return sorted((start, end - start) for start, end, _ in common)


def memories(folder: str, *, rewrite: bool = False) -> dict[int, Memory]:
    """Return the memory of each process, by its own pid. A zombie has none.

    With `rewrite`, new marks go into the images too, where CRIU's restore must find them.
    """
    found = {}
    for pid in images.tree(folder).pids:
        if not os.path.exists(os.path.join(folder, f"mm-{pid}.img")):
            continue
        with images.reading(folder, name := f"pagemap-{pid}.img") as pagemap:
            found[pid] = images.parse_pagemap(pagemap)
        if not found[pid].lazy:
            with images.reading(folder, f"mm-{pid}.img") as mappings:
                runs = list(marked(pagemap, mappings))
                found[pid] = images.parse_pagemap(images.build("pagemap", runs))
            if rewrite:
                images.write(folder, name, "pagemap", runs)
    return found


def marked(pagemap: bytes, mappings: bytes) -> Iterator[bytes]:
    """Yield a valid pagemap's entries, cut where lazy memory begins and ends."""
    lazy = parse_layout(mappings).mappings
    return with_flags(pagemap, [(start, end - start, PRESENT | LAZY) for start, end, _ in lazy])


def with_flags(pagemap: bytes, marks: Iterable[tuple[int, int, int]]) -> Iterator[bytes]:
    """Yield a valid pagemap's entries, with the flags of each (address, size, flags) of `marks`.

    All other pages become plainly present.
    """
    ordered = sorted(marks)
    edges = [edge // PAGE for address, size, _ in ordered for edge in (address, address + size)]
    runs = images.entries("pagemap", pagemap)
    yield next(runs).raw
    for run in runs:
        page = run.number(1) // PAGE
        end = page + (run.number(5) or run.number(2))
        while page < end:
            passed = bisect_right(edges, page)  # An odd number within a mark.
            stop = min([end, *edges[passed : passed + 1]])
            flags = ordered[passed // 2][2] if passed % 2 else PRESENT
            yield encode({1: page * PAGE, 2: 0, 4: flags, 5: stop - page})
            page = stop


def layout(folder: str, pid: int) -> Layout:
    with images.reading(folder, f"mm-{pid}.img") as data:
        return parse_layout(data)


def parse_layout(data: bytes) -> Layout:
    entries = list(images.entries("mm", data))
    mappings = {
        (mapping.number(1), mapping.number(2), mapping.number(6) & _GROWS_DOWN)
        for entry in entries
        for mapping in entry.messages(14)
        if _can_wait(mapping)
    }
    return Layout(entries[0].number(12) if entries else 0, mappings)


def _can_wait(mapping: Message) -> bool:
    kind = mapping.number(6) & (_PRIVATE_ANONYMOUS | _LOCKED_OR_HUGE)
    return kind == _PRIVATE_ANONYMOUS and not mapping.number(7) & _KERNELS_OWN
