"""Keeping the pages that a process shares with its parent shared in a replica.

A dump holds each process's own copy of such a page. CRIU shares it again when it reads both itself:
it forks the child with the parent's memory in place, and overwrites only the pages that differ. The
pager can't do that, so the pages that both have at one address are taken out of lazy memory.

Where the snapshot holds the same chunk for both, the child's copy is not staged at all. Its pagemap
then refers to the parent's pages in the way that an incremental dump refers to an earlier one.
"""

import os
from collections.abc import Iterable, Iterator, Mapping

from snapfs.restore import parallel
from snapfs.restore.addresses import AddressMap, Range, joined, whole_pages
from snapfs.restore.criu import images, pagemaps
from snapfs.restore.criu.images import LAZY, PARENT, PRESENT, Memory
from snapfs.restore.source import SourceFile

# Finding the same chunks takes a round trip. Staging this much twice is quicker.
MIN_BORROWED = 1 << 20
# Each generation that refers to the one before takes a level of folders.
MAX_GENERATIONS = 8
THREADS = 8


def keep(
    folder: str, memories: Mapping[int, Memory], files: Mapping[str, SourceFile]
) -> tuple[dict[int, Memory], dict[int, list[Range]]]:
    """Edit the staged pagemaps. Return each process's memory, and what it takes from its parent."""
    parents = {
        child: parent
        for child, parent in images.tree(folder).parents.items()
        if child in memories and parent in memories
    }
    whole = {pid: AddressMap(memories[pid].lazy) for pid in {*parents, *parents.values()}}
    layouts = {pid: pagemaps.layout(folder, pid) for pid in whole}
    lazy = {pid: AddressMap(pages) for pid, pages in whole.items()}
    shared: dict[int, list[tuple[Range, Range]]] = {}
    for child, parent in parents.items():
        mappings = layouts[child].in_common_with(layouts[parent])
        shared[child] = list(_in_both(whole[child], whole[parent], mappings))
        for part, _ in shared[child]:
            lazy[child].remove(part.address, part.size)
            lazy[parent].remove(part.address, part.size)

    borrowed: dict[int, list[Range]] = {}

    def compare(child: int) -> None:
        ours, its = (files[memories[pid].name] for pid in (child, parents[child]))
        pairs = (pair for pair in shared[child] if pair[0].size >= MIN_BORROWED)
        borrowed[child] = [same for pair in pairs for same in _same(ours, its, *pair)]

    parallel.each("stage", min(THREADS, len(shared)), shared, compare)
    lenders: dict[int, list[int]] = {}
    for child, parent in parents.items():  # Parents come first.
        line = [parent, *lenders.get(parent, ())]
        if borrowed[child] and len(line) <= MAX_GENERATIONS:
            lenders[child] = line
        else:
            del borrowed[child]
    for pid in memories:
        # A huge page around an eager page would hide its lazy neighbours from the pager, and they
        # would stay zeros. CRIU turns huge pages off meanwhile only if there is an earlier dump,
        # so a process that borrows from nobody names its own images as one.
        _link(folder, pid, lenders.get(pid, [pid]), memories)

    changed = dict(memories)
    for pid in (pid for pid in lazy if lazy[pid].size != whole[pid].size):
        marks = [(part.address, part.size, PRESENT | LAZY) for part in lazy[pid]]
        marks += [(part.address, part.size, PARENT) for part in borrowed.get(pid, ())]
        with images.reading(folder, name := f"pagemap-{pid}.img") as pagemap:
            runs = list(pagemaps.with_flags(pagemap, marks))
        images.write(folder, name, "pagemap", runs)
        changed[pid] = memories[pid]._replace(lazy=list(lazy[pid]))
    return changed, borrowed


def _in_both(
    ours: AddressMap, its: AddressMap, mappings: Iterable[tuple[int, int]]
) -> Iterator[tuple[Range, Range]]:
    for mapping in mappings:
        for part in ours.at(*mapping):
            for other in its.at(part.address, part.size):
                yield other._replace(offset=part.offset + other.address - part.address), other


def _same(ours: SourceFile, its: SourceFile, part: Range, other: Range) -> Iterator[Range]:
    """Yield the pages of `part` that lie in the same chunks as those of `other` do."""

    def chunks(file: SourceFile, within: Range) -> set[tuple[int, int, bytes | None]]:
        extents = file.extents(within.offset, within.size)
        return {(extent.offset - within.offset, extent.size, extent.id) for extent in extents}

    common = chunks(ours, part) & chunks(its, other)
    for start, size in joined(sorted((start, size) for start, size, _ in common)):
        first, length = whole_pages(max(start, 0), min(start + size, part.size))
        if length:
            yield Range(part.address + first, length, part.offset + first)


def _link(folder: str, child: int, line: list[int], memories: Mapping[int, Memory]) -> None:
    """CRIU looks for a process's earlier dump under the same pid, in the folder `parent`."""
    for depth, lender in enumerate(line, 1):
        earlier, up = os.path.join(folder, *["parent"] * depth), "../" * depth
        os.makedirs(earlier, 0o700, exist_ok=True)
        os.symlink(f"{up}pagemap-{lender}.img", os.path.join(earlier, f"pagemap-{child}.img"))
        if not os.path.islink(pages := os.path.join(earlier, memories[lender].name)):
            os.symlink(up + memories[lender].name, pages)
