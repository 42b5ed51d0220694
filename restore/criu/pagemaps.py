"""Finding the lazy pages of each process in a dump, and editing the flags in its pagemap.

CRIU 4.2 intends to mark all private anonymous pages as lazy, except the page under each stack
pointer. But its `is_stack` compares the wrong bits. If any thread's stack pointer falls on a page
boundary, CRIU marks no page of that process, and a restore would download all of its memory before
it runs. For such a process, this module computes the marks again from its mappings.
"""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from snapfs.restore.addresses import PAGE
from snapfs.restore.criu import fields, images
from snapfs.restore.criu.fields import PE_LAZY, PE_PRESENT, MmEntry, PagemapEntry, VmaEntry
from snapfs.restore.criu.images import Memory
from snapfs.restore.criu.protobuf import Message, encode

_PRIVATE_ANONYMOUS = fields.MAP_PRIVATE | fields.MAP_ANONYMOUS
_LOCKED_OR_HUGE = fields.MAP_LOCKED | fields.MAP_HUGETLB
_SPECIAL_AREAS = (
    fields.VMA_AREA_VSYSCALL | fields.VMA_AREA_VDSO | fields.VMA_AREA_VVAR | fields.VMA_AREA_GUARD
)


class LazyMappings(NamedTuple):
    """The mappings of one process whose pages can be restored lazily."""

    program: int  # The id, in files.img, of the executable that the process runs.
    mappings: set[tuple[int, int, int]]  # The start, end and MAP_GROWSDOWN bit of each.

    def in_common_with(self, parent: "LazyMappings") -> list[tuple[int, int]]:
        """Return the (address, size) of each mapping that CRIU lets a child inherit."""
        common = self.mappings & parent.mappings if self.program == parent.program else ()
        return sorted((start, end - start) for start, end, _ in common)


def memories(folder: str, *, rewrite: bool = False) -> dict[int, Memory]:
    """Return the memory of each process, keyed by its pid in the images. Zombies are left out.

    With `rewrite`, recomputed marks are also written to the images, because CRIU's restore has to
    agree with the pager on which pages are lazy.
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
    """Yield a valid pagemap's entries, with lazy marks computed from the process's mm image."""
    lazy = parse_lazy_mappings(mappings).mappings
    marks = [(start, end - start, PE_PRESENT | PE_LAZY) for start, end, _ in lazy]
    return with_flags(pagemap, marks)


def with_flags(pagemap: bytes, marks: Iterable[tuple[int, int, int]]) -> Iterator[bytes]:
    """Yield a valid pagemap's entries, with the flags of each (address, size, flags) of `marks`.

    Entries are split where a mark begins or ends. Pages outside the marks get only `PE_PRESENT`.
    """
    ordered = sorted(marks)
    edges = [edge // PAGE for address, size, _ in ordered for edge in (address, address + size)]
    runs = images.entries("pagemap", pagemap)
    yield next(runs).raw
    for run in runs:
        page = run.number(PagemapEntry.VADDR) // PAGE
        end = page + images.page_count(run)
        while page < end:
            passed = bisect_right(edges, page)  # This is odd if the page lies within a mark.
            stop = min([end, *edges[passed : passed + 1]])
            flags = ordered[passed // 2][2] if passed % 2 else PE_PRESENT
            yield encode(
                {
                    PagemapEntry.VADDR: page * PAGE,
                    PagemapEntry.COMPAT_NR_PAGES: 0,
                    PagemapEntry.FLAGS: flags,
                    PagemapEntry.NR_PAGES: stop - page,
                }
            )
            page = stop


def lazy_mappings(folder: str, pid: int) -> LazyMappings:
    with images.reading(folder, f"mm-{pid}.img") as data:
        return parse_lazy_mappings(data)


def parse_lazy_mappings(data: bytes) -> LazyMappings:
    entries = list(images.entries("mm", data))
    mappings = {
        (
            mapping.number(VmaEntry.START),
            mapping.number(VmaEntry.END),
            mapping.number(VmaEntry.FLAGS) & fields.MAP_GROWSDOWN,
        )
        for entry in entries
        for mapping in entry.messages(MmEntry.VMAS)
        if _can_be_lazy(mapping)
    }
    return LazyMappings(entries[0].number(MmEntry.EXE_FILE_ID) if entries else 0, mappings)


def _can_be_lazy(mapping: Message) -> bool:
    """Apply the rule of CRIU's `vma_entry_can_be_lazy`, and leave out guard regions too."""
    kind = mapping.number(VmaEntry.FLAGS) & (_PRIVATE_ANONYMOUS | _LOCKED_OR_HUGE)
    return kind == _PRIVATE_ANONYMOUS and not mapping.number(VmaEntry.STATUS) & _SPECIAL_AREAS
