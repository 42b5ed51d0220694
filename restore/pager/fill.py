"""Placing pages before they fault: the working set, predicted ranges, and then all the rest."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby

from snapfs.restore import parallel
from snapfs.restore.addresses import PAGE, blocks, joined, whole_pages
from snapfs.restore.pager.pagesfile import PagesFile

# The working set is already being fetched, so its threads only decode and copy. A batch is large
# enough that they seldom hold the GIL, and small enough to keep to the order of first touch.
HOT_BATCH = 2 << 20
HOT_THREADS = min(max(os.cpu_count() or 1, 3), 8)
# Together these keep 32 MiB in flight. That moves about 400 MB/s from a store that is 30 ms away,
# and it bounds the memory that the fill uses.
FILL_BLOCK = 4 << 20
FILL_THREADS = 8
# The fill shares the network with faults, so it pauses for this long after each one. That is longer
# than the gaps between faults while the workload serves a request, and too short to be noticed.
QUIET = 0.2

Block = tuple[PagesFile, int, int]  # A file, an offset and a size.


class Activity:
    """Tracks the workload's faults, so that the fill can pause during them and shortly after."""

    def __init__(self) -> None:
        # This is set while a caller waits for the fill, which then doesn't pause.
        self.urgent = threading.Event()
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
            if self.urgent.wait(left):
                return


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


def rest(
    files: Sequence[PagesFile], activity: Activity, failed: Callable[[Exception], None]
) -> None:
    """Make one pass over all missing pages. If a block fails, tell `failed` and go on."""

    def missing() -> Iterator[Block]:
        for file in files:
            offset = -FILL_BLOCK
            while (found := file.next_missing(offset + FILL_BLOCK)) is not None:
                activity.wait_for_quiet()
                offset = found
                yield file, offset, FILL_BLOCK

    def place(block: Block) -> None:
        try:
            PagesFile.load(*block, "fill")
        except Exception as error:
            failed(error)

    if any(file.missing_bytes for file in files):
        parallel.each("fill", FILL_THREADS, missing(), place)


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
