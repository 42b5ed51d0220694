"""Filling memory that nobody has asked for yet: first the working set, then all the rest."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby

from snapfs.restore import parallel
from snapfs.restore.addresses import PAGE, blocks, joined, whole_pages
from snapfs.restore.pager.pages import Pages

# The working set is already on its way, so its threads only decode and copy. Batches are large
# enough to keep them out of the GIL, and small enough to follow the order of first touch.
HOT_BATCH = 2 << 20
HOT_THREADS = min(max(os.cpu_count() or 1, 3), 8)
# 32 MiB in flight move about 400 MB/s from a store 30 ms away, and bound the memory used.
FILL_BLOCK = 4 << 20
FILL_THREADS = 8
# The fill shares the link with faults. It waits this long after one, which is longer than the
# gaps within a request and shorter than a person notices.
QUIET = 0.2

Block = tuple[Pages, int, int]


class Activity:
    """Whether the workload is waiting for pages, or has just been."""

    def __init__(self) -> None:
        self.hurry = threading.Event()  # Set once somebody waits for the fill itself.
        self._lock = threading.Lock()
        self._faults = 0
        self._last = 0.0

    def touch(self) -> None:
        self._last = time.monotonic()

    @contextmanager
    def fault(self) -> Iterator[None]:
        with self._lock:
            self._faults += 1
        try:
            yield
        finally:
            self.touch()
            with self._lock:
                self._faults -= 1

    def wait_for_quiet(self) -> None:
        while (left := QUIET if self._faults else self._last + QUIET - time.monotonic()) > 0:
            if self.hurry.wait(left):
                return


def working_set(files: Iterable[Pages], ranges: Sequence[tuple[bytes, int, int]]) -> None:
    def place(batch: list[Block]) -> None:
        with ExitStack() as stack:
            ends = [stack.enter_context(pages.promising(*span)) for pages, *span in batch]
            for (pages, offset, size), kept in zip(batch, ends, strict=True):
                pages.load(offset, size, "hot")
                kept.set()

    parallel.each("hot", HOT_THREADS, _batches(files, ranges), place)


def likely(pages: Pages, spans: Iterable[tuple[int, int]]) -> None:
    """Place a guess as it arrives, which saves the workload a fault for each chunk."""
    with suppress(Exception):  # A fault that needs these pages will say why.
        working_set([pages], [(pages.memory.path, *span) for span in spans])


def rest(files: Sequence[Pages], activity: Activity, failed: Callable[[Exception], None]) -> None:
    """Make one pass over all that is missing. A block that fails doesn't keep the others out."""

    def missing() -> Iterator[Block]:
        for pages in files:
            offset = -FILL_BLOCK
            while (found := pages.next_missing(offset + FILL_BLOCK)) is not None:
                activity.wait_for_quiet()
                offset = found
                yield pages, offset, FILL_BLOCK

    def place(block: Block) -> None:
        try:
            Pages.load(*block, "fill")
        except Exception as error:
            failed(error)

    if any(pages.missing_bytes for pages in files):
        parallel.each("fill", FILL_THREADS, missing(), place)


def _batches(
    files: Iterable[Pages], ranges: Sequence[tuple[bytes, int, int]]
) -> Iterator[list[Block]]:
    by_path = {pages.memory.path: pages for pages in files}
    batch: list[Block] = []
    edges: set[tuple[bytes, int]] = set()
    total = 0
    ours = (item for item in ranges if item[0] in by_path)
    for path, group in groupby(ours, key=lambda item: item[0]):
        for start, size in joined((start, size) for _, start, size in group):
            # A page that two ranges share goes with the later one, when both halves are here.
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
