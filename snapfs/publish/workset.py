"""Storing a working set, so that later starts stream it in a few large requests."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from snapfs.chunker import codec
from snapfs.format import keys
from snapfs.format.pack import Chunk
from snapfs.format.workset import WorkingSet
from snapfs.publish.offload import Offload
from snapfs.publish.packer import UPLOADS, Packer
from snapfs.publish.pipeline import in_order
from snapfs.reader.queue import AHEAD, HOT, REQUEST_BYTES, neighbours
from snapfs.reader.snapshot import Snapshot, Touch
from snapfs.repository import Repository
from snapfs.settings import Settings
from snapfs.telemetry import trace

# Scattered chunks are copied into packs of the working set's own. A range that fills most of a
# request streams just as fast from where it is, so it stays there. That keeps a model's weights
# from being stored twice.
IN_PLACE = REQUEST_BYTES[HOT] * 3 // 4

# Chunks that one thread copies at a time: about 4 MiB.
_BATCH = 16


def save(
    settings: Settings, snapshot: Snapshot, touched: dict[bytes, Touch] | None = None
) -> WorkingSet:
    """Store what a recording snapshot has touched so far. Its id and refs don't change."""
    touched = dict(snapshot.touched or {}) if touched is None else touched
    position = {id: index for index, id in enumerate(touched)}
    groups: list[list[Chunk]] = []
    for group in neighbours((touch.chunk for touch in touched.values()), REQUEST_BYTES[HOT]):
        groups += [group] if group[-1].end - group[0].offset >= IN_PLACE else [[c] for c in group]
    groups.sort(key=lambda group: min(position[chunk.id] for chunk in group))
    scattered = [group[0] for group in groups if len(group) == 1]

    def encode(batch: list[Chunk]) -> list[bytes]:
        return [codec.encode(data) for data in snapshot.reader.fetcher.get(batch, AHEAD)]

    with (
        trace.span("phase", "record"),
        # The pool shuts down last, after closing the repository has ended its threads' retries.
        ThreadPoolExecutor(UPLOADS + 2, "recording") as pool,
        Repository.open(settings, writable=True) as repository,
    ):
        packer = Packer(pool, Offload(repository, ()))
        batches = (scattered[at : at + _BATCH] for at in range(0, len(scattered), _BATCH))
        stored = chain.from_iterable(in_order(pool, encode, batches, 3))
        moved = {
            c.id: packer.add(c.id, c.size, s, "hot") for c, s in zip(scattered, stored, strict=True)
        }
        packer.finish()
        chunks = [moved.get(chunk.id, chunk) for group in groups for chunk in group]
        workset = WorkingSet(chunks, _ranges([touched[chunk.id] for chunk in chunks]))
        repository.pins.pin([keys.SNAPSHOTS + snapshot.id])
        repository.records.write_workset(snapshot.id, workset)
    return workset


def _ranges(touches: list[Touch]) -> list[tuple[bytes, int, int]]:
    ranges: list[tuple[bytes, int, int]] = []
    for chunk, places in touches:
        for path, offset in sorted(places.copy()):
            if ranges and ranges[-1][0] == path and sum(ranges[-1][1:]) == offset:
                ranges[-1] = path, ranges[-1][1], ranges[-1][2] + chunk.size
            else:
                ranges.append((path, offset, chunk.size))
    return ranges
