"""Keeping the pages that a process shares with its parent shared in a replica.

A dump holds a separate copy of such a page for each process. CRIU shares the page again if it reads
both copies itself: it forks the child with the parent's memory in place, and overwrites only the
pages that differ. The pager can't do that. So wherever parent and child both have a page at the
same address, this module removes the lazy mark from both.

Where the snapshot holds the same chunk for both, the child's copy is not staged at all. The child
inherits those pages: its pagemap refers to its parent's pages file, in the way that an incremental
dump refers to an earlier dump.
"""

import os
from collections.abc import Iterable, Iterator, Mapping

from snapfs.restore import parallel
from snapfs.restore.addresses import AddressMap, Range, joined, whole_pages
from snapfs.restore.criu import images, pagemaps
from snapfs.restore.criu.fields import PE_LAZY, PE_PARENT, PE_PRESENT
from snapfs.restore.criu.images import Memory
from snapfs.restore.source import SourceFile

# Comparing the chunks of two ranges takes a round trip, so a shorter range is simply staged twice.
MIN_INHERITED = 1 << 20
# Each generation that inherits pages from the one before needs one more level of nested folders.
MAX_GENERATIONS = 8
THREADS = 8


def keep(
    folder: str, memories: Mapping[int, Memory], files: Mapping[str, SourceFile]
) -> tuple[dict[int, Memory], dict[int, list[Range]]]:
    """Edit the staged pagemaps. Return each process's memory, and the pages that it inherits."""
    parents = {
        child: parent
        for child, parent in images.tree(folder).parents.items()
        if child in memories and parent in memories
    }
    whole = {pid: AddressMap(memories[pid].lazy) for pid in {*parents, *parents.values()}}
    mappings = {pid: pagemaps.lazy_mappings(folder, pid) for pid in whole}
    lazy = {pid: AddressMap(pages) for pid, pages in whole.items()}
    shared: dict[int, list[tuple[Range, Range]]] = {}
    for child, parent in parents.items():
        common = mappings[child].in_common_with(mappings[parent])
        shared[child] = list(_in_both(whole[child], whole[parent], common))
        for part, _ in shared[child]:
            lazy[child].remove(part.address, part.size)
            lazy[parent].remove(part.address, part.size)

    inherited: dict[int, list[Range]] = {}

    def compare(child: int) -> None:
        own, parental = (files[memories[pid].name] for pid in (child, parents[child]))
        pairs = (pair for pair in shared[child] if pair[0].size >= MIN_INHERITED)
        inherited[child] = [same for pair in pairs for same in _identical(own, parental, *pair)]

    parallel.each("stage", min(THREADS, len(shared)), shared, compare)
    ancestors: dict[int, list[int]] = {}  # Those that each child inherits from, nearest first.
    for child, parent in parents.items():  # Parents come first.
        chain = [parent, *ancestors.get(parent, ())]
        if inherited[child] and len(chain) <= MAX_GENERATIONS:
            ancestors[child] = chain
        else:
            del inherited[child]
    for pid in memories:
        # When CRIU writes a page, the kernel may allocate a transparent huge page around it. The
        # lazy pages within that would never fault, and would stay zeros. CRIU disables huge pages
        # during a restore only if there is an earlier dump. So a process that inherits nothing
        # gets its own images as its earlier dump.
        _link(folder, pid, ancestors.get(pid, [pid]), memories)

    changed = dict(memories)
    for pid in (pid for pid in lazy if lazy[pid].size != whole[pid].size):
        marks = [(part.address, part.size, PE_PRESENT | PE_LAZY) for part in lazy[pid]]
        marks += [(part.address, part.size, PE_PARENT) for part in inherited.get(pid, ())]
        with images.reading(folder, name := f"pagemap-{pid}.img") as pagemap:
            runs = list(pagemaps.with_flags(pagemap, marks))
        images.write(folder, name, "pagemap", runs)
        changed[pid] = memories[pid]._replace(lazy=list(lazy[pid]))
    return changed, inherited


def _in_both(
    child: AddressMap, parent: AddressMap, mappings: Iterable[tuple[int, int]]
) -> Iterator[tuple[Range, Range]]:
    """Yield the child's and the parent's range wherever both have pages at the same addresses."""
    for mapping in mappings:
        for part in child.at(*mapping):
            for other in parent.at(part.address, part.size):
                yield other._replace(offset=part.offset + other.address - part.address), other


def _identical(child: SourceFile, parent: SourceFile, part: Range, other: Range) -> Iterator[Range]:
    """Yield the pages of the child's `part` that have the same chunks as the parent's `other`."""

    def chunks(file: SourceFile, within: Range) -> set[tuple[int, int, bytes | None]]:
        extents = file.extents(within.offset, within.size)
        return {(extent.offset - within.offset, extent.size, extent.id) for extent in extents}

    common = chunks(child, part) & chunks(parent, other)
    for start, size in joined(sorted((start, size) for start, size, _ in common)):
        first, length = whole_pages(max(start, 0), min(start + size, part.size))
        if length:
            yield Range(part.address + first, length, part.offset + first)


def _link(folder: str, child: int, chain: list[int], memories: Mapping[int, Memory]) -> None:
    """Make the images of the processes in `chain` appear as the earlier dumps of `child`.

    CRIU looks for a process's earlier dump under the same pid, in a subfolder named `parent`.
    """
    for depth, ancestor in enumerate(chain, 1):
        earlier, up = os.path.join(folder, *["parent"] * depth), "../" * depth
        os.makedirs(earlier, 0o700, exist_ok=True)
        os.symlink(f"{up}pagemap-{ancestor}.img", os.path.join(earlier, f"pagemap-{child}.img"))
        if not os.path.islink(link := os.path.join(earlier, memories[ancestor].name)):
            os.symlink(up + memories[ancestor].name, link)
