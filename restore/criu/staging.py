"""Copying a snapshot's images to a local folder for CRIU, leaving out the lazy pages.

The copy of a pages file has holes where the lazy pages would be. The pages that a child inherits
from its parent are cut out of it, so the pages after them move forward.

All reads of a stage are requested before the first is awaited. For most snapshots, staging
therefore takes two round trips: one for the pagemaps and other small images, and one for the pages.
"""

import os
from collections.abc import Sequence

from snapfs.restore import parallel
from snapfs.restore.addresses import Range, blocks, joined
from snapfs.restore.criu import images, pagemaps, sharing
from snapfs.restore.criu.images import Memory
from snapfs.restore.linux import syscalls
from snapfs.restore.source import Source, SourceFile, Urgency

# A request of this size reaches the network's full rate. Each thread holds one block in memory.
BLOCK = 8 << 20
THREADS = 8
# This much is requested up front. Beyond it, the threads' own reads keep the network busy.
PREFETCH_LIMIT = 64 << 20
# Runs this close together mostly share their chunks, so they are copied as one.
JOIN_GAP = 32 << 10
# The limit for one image, such as a pages file. Planning a copy takes memory in proportion to it.
MAX_FILE_SIZE = 8 << 40

# The parts of a file to copy, as (offset, size, shift). Each is written at `offset - shift`.
Spans = Sequence[tuple[int, int, int]]


def stage(source: Source, folder: str, *, lazy: bool) -> dict[int, Memory]:
    """Copy the images to a new `folder`, and return the memory of each process by its pid."""
    os.mkdir(folder, 0o700)
    files = {
        os.fsdecode(name): source.open(b"memory/" + name)
        for name in source.names(b"memory")
        if name.endswith((b".img", b".json"))  # This skips CRIU's logs. The JSON file is runc's.
    }
    for name, file in files.items():
        if file.size > MAX_FILE_SIZE:
            raise images.unusable(name, f"it is over the limit of {MAX_FILE_SIZE >> 40} TiB")
    pages_files = {name: files.pop(name) for name in list(files) if name.startswith("pages-")}
    _copy_all(folder, files, {}, THREADS)
    memories = pagemaps.memories(folder, rewrite=True)
    for memory in memories.values():
        if memory.name not in pages_files or pages_files[memory.name].size != memory.size:
            raise images.unusable(memory.name, "it is missing, or not as long as its pagemap says")
    wanted = {}
    if lazy:
        memories, inherited = sharing.keep(folder, memories, pages_files)
        wanted = {m.name: _read_by_criu(m, inherited.get(pid, [])) for pid, m in memories.items()}
    _copy_all(folder, pages_files, wanted, max(THREADS, source.connections // 2))
    return memories


def copy(file: SourceFile, fd: int) -> None:
    """Write a whole file to an empty one, leaving its holes as holes."""
    os.ftruncate(fd, file.size)
    parallel.each(
        "stage", THREADS, blocks(0, file.size, BLOCK), lambda block: _write(file, fd, *block)
    )


def _read_by_criu(memory: Memory, inherited: Sequence[Range]) -> Spans:
    """Return the parts of a pages file that are neither lazy nor inherited."""
    left_out = [(part.offset, part.size, 0) for part in memory.lazy]
    left_out += [(part.offset, part.size, part.size) for part in inherited]
    spans: dict[int, list[tuple[int, int]]] = {}
    at = shift = 0
    for offset, size, cut in (*sorted(left_out), (memory.size, 0, 0)):
        if at < offset:
            spans.setdefault(shift, []).append((at, offset - at))
        at, shift = offset + size, shift + cut
    return [(*span, shift) for shift, each in spans.items() for span in joined(each, JOIN_GAP)]


def _copy_all(
    folder: str, files: dict[str, SourceFile], wanted: dict[str, Spans], threads: int
) -> None:
    jobs = [
        (name, *block, shift)
        for name, file in files.items()
        for offset, size, shift in wanted.get(name, [(0, file.size, 0)])
        for block in blocks(offset, size, BLOCK)
    ]
    total = 0
    for name, offset, size, _ in jobs:
        total += size
        if total <= PREFETCH_LIMIT:
            files[name].prefetch(offset, size, "demand")
    urgency: Urgency = "ahead" if total > PREFETCH_LIMIT else "demand"
    for name, file in files.items():
        with open(os.path.join(folder, name), "xb", buffering=0) as target:
            target.truncate(file.size)

    def run(job: tuple[str, int, int, int]) -> None:
        name, offset, size, shift = job
        with open(os.path.join(folder, name), "r+b", buffering=0) as target:
            _write(files[name], target.fileno(), offset, size, shift, urgency)

    parallel.each("stage", min(threads, 1 + total // BLOCK), jobs, run)


def _write(
    file: SourceFile, fd: int, offset: int, size: int, shift: int = 0, urgency: Urgency = "demand"
) -> None:
    stored = [extent for extent in file.extents(offset, size) if not extent.hole]
    if not stored:
        return
    start = max(offset, stored[0].offset)
    end = min(offset + size, stored[-1].offset + stored[-1].size)
    for part in file.read_parts(start, end - start, urgency):
        syscalls.pwrite_all(fd, part, start - shift)
        start += len(part)
