"""Placing pages before they fault: the working set, predicted ranges, and then all the rest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby

from snapfs.restore import parallel
from snapfs.restore.addresses import PAGE, blocks, joined, whole_pages
from snapfs.restore.linux import cores
from snapfs.restore.pager.pagesfile import PagesFile

# The working set is already being fetched, so its threads only decode and copy. A batch is large
# enough that they seldom hold the GIL, and small enough to keep to the order of first touch.
HOT_THREADS = min(max(cores.usable(), 3), 16)
HOT_BATCH = (4 if HOT_THREADS > 4 else 2) << 20
# Each thread of the fill holds one block. A fault may have to wait for the block that is bringing
# its page, so blocks are small. With many cores, the cost of each block counts for more.
FILL_BLOCK = 2 * HOT_BATCH

Block = tuple[PagesFile, int, int]  # A file, an offset and a size.


def working_set(files: Iterable[PagesFile], ranges: Sequence[tuple[bytes, int, int]]) -> None:
    """Place each (path, offset, size) of `ranges`, in roughly that order."""

    def place(batch: list[Block]) -> None:
        with ExitStack() as stack:
            claims = [stack.enter_context(file.claim(*span)) for file, *span in batch]
            for (file, offset, size), released in zip(batch, claims, strict=True):
                file.load(offset, size, "hot")
                released.set()

    parallel.each("hot", HOT_THREADS, _batches(files, ranges), place)


def predicted(file: PagesFile, spans: Iterable[tuple[int, int]]) -> None:
    """Place predicted ranges as they arrive, which saves the workload a fault for each chunk."""
    with suppress(Exception):  # If these pages are ever needed, their fault reports the error.
        working_set([file], [(file.memory.path, *span) for span in spans])


def rest(files: Sequence[PagesFile], threads: int, failed: Callable[[Exception], None]) -> None:
    """Make one pass over all missing pages. If a block fails, tell `failed` and go on."""

    def place(block: Block) -> None:
        try:
            PagesFile.load(*block, "fill")
        except Exception as error:
            failed(error)

    if missing := sum(file.missing_bytes for file in files):
        parallel.each(
            "fill", min(threads, 2 + missing // FILL_BLOCK), _missing_blocks(files), place
        )


def _missing_blocks(files: Sequence[PagesFile]) -> Iterator[Block]:
    """Yield each block that lacks a page once. Those ahead of a sequential reader come first."""
    taken: set[tuple[PagesFile, int]] = set()

    def take(file: PagesFile, offset: int) -> int | None:
        while (found := file.next_missing(offset)) is not None:
            start = found - found % FILL_BLOCK
            if (file, start) not in taken:
                taken.add((file, start))
                return start
            offset = start + FILL_BLOCK
        return None

    for file in files:
        cursor: int | None = 0
        while cursor is not None:
            focused = next((other for other in files if other.focus is not None), None)
            if focused:
                focused.focus = start = take(focused, focused.focus or 0)
            else:
                cursor = start = take(file, cursor)
            if start is not None:
                yield focused or file, start, FILL_BLOCK


def _batches(
    files: Iterable[PagesFile], ranges: Sequence[tuple[bytes, int, int]]
) -> Iterator[list[Block]]:
    by_path = {file.memory.path: file for file in files}
    batch: list[Block] = []
    edges: set[tuple[bytes, int]] = set()
    total = 0
    relevant = (item for item in ranges if item[0] in by_path)
    for path, group in groupby(relevant, key=lambda item: item[0]):
        for start, size in joined((start, size) for _, start, size in group):
            # A page that straddles two ranges is placed with the one that comes second, because
            # only then have both of its parts arrived.
            first = start - (start % PAGE if (path, start) in edges else 0)
            end = start + size + (PAGE - 1 if (path, start + size) in edges else 0)
            edges.update(((path, start), (path, start + size)))
            for block in blocks(*whole_pages(first, end), HOT_BATCH):
                batch.append((by_path[path], *block))
                total += block[1]
                if total >= HOT_BATCH:
                    yield batch
                    batch, total = [], 0
    yield batch
