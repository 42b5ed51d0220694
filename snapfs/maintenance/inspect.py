"""How large a snapshot is, what it shares, what is hot, and what it needs from a host."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError, ReadOnlyError, UnsupportedError
from snapfs.format import description
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.ref import Ref
from snapfs.format.workset import WorkingSet
from snapfs.maintenance.results import (
    CarriedFile,
    ClonedGenerator,
    Gpu,
    GpuMemory,
    Hot,
    HotFile,
    Inspection,
    Needs,
    Share,
    Sharing,
)
from snapfs.reader import Node, Snapshot
from snapfs.reader.snapshot import Extent
from snapfs.repository.records import CONNECTIONS
from snapfs.restore.description import Description, Files
from snapfs.restore.steps.reseed import cloned

# How many other snapshots are compared for shared chunks. Each one's metadata has to be read, and
# those with the most packs in common account for nearly all sharing.
RELATIVES = 16
LARGEST_HOT_FILES = 10

_SPAN = 1 << 30  # A file's extents are listed this many bytes at a time.
_UNREADABLE = CorruptError, NotFoundError, UnsupportedError


def inspect(snapshot: Snapshot, ref: Ref, workset: WorkingSet | None) -> Inspection:
    head = snapshot.head
    parts: Counter[str] = Counter()
    stored: dict[int, int] = {}
    sizes: dict[bytes, int] = {}
    holes = 0
    for node in snapshot.walk():
        if not node.entry.link and node.entry.size:
            if head.kind != "files":
                parts[os.fsdecode(node.entry.path.partition(b"/")[0])] += node.entry.size
            for _, size, chunk in extents(snapshot, node):
                if chunk:
                    stored[_place(chunk)], sizes[chunk.id] = chunk.stored, size
                else:
                    holes += size
    described = description.of(head)
    return Inspection(
        ref=str(ref),
        id=head.id,
        kind=head.kind,
        entries=head.entries,
        bytes=head.bytes,
        hole_bytes=holes,
        distinct_bytes=sum(sizes.values()),
        stored_bytes=sum(stored.values()),
        chunks=len(sizes),
        packs=len(head.packs),
        parts=dict(parts),
        gpu_bytes=_gpu_bytes(described),
        gpu_memory=_gpu_memory(described),
        shared=_sharing(snapshot, ref, stored),
        hot=_hot(workset) if workset else None,
        needs=_needs(described),
        carried=sorted(_carried(described.files or Files()), key=lambda file: -file["bytes"]),
        cloned_generators=_cloned_generators(described),
    )


def extents(snapshot: Snapshot, node: Node) -> Iterator[Extent]:
    at = 0
    while at < node.entry.size:
        for extent in snapshot.file(node).extents(at, _SPAN):
            yield extent
            at = extent.offset + extent.size


def chunks(snapshot: Snapshot) -> Iterator[Chunk]:
    for node in snapshot.walk():
        yield from (extent.chunk for extent in extents(snapshot, node) if extent.chunk)


def _place(chunk: Chunk) -> int:
    """Return a number for where a chunk lies. Two stored copies of it don't count as shared."""
    return hash((chunk.pack, chunk.offset))


def _sharing(snapshot: Snapshot, own: Ref, stored: Mapping[int, int]) -> Sharing | None:
    repository, packs = snapshot.reader.repository, set(snapshot.head.packs)

    def related(ref: Ref) -> Head | None:
        with suppress(*_UNREADABLE):
            head = repository.refs.head(repository.refs.read(ref))
            return None if packs.isdisjoint(head.packs) else head
        return None

    def common(head: Head) -> set[int]:
        with suppress(*_UNREADABLE):
            return stored.keys() & map(_place, chunks(Snapshot(snapshot.reader, head)))
        return set()

    try:
        others = [ref for ref in repository.refs.names() if ref != own]
    except ReadOnlyError:
        return None
    heads: dict[str, Head] = {}
    names: defaultdict[str, list[str]] = defaultdict(list)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        for ref, head in zip(others, pool.map(related, others), strict=True):
            # A snapshot that was asked for by its id is not compared with its own refs.
            if head and not (own.id and head.id == snapshot.id):
                heads[head.id] = head
                names[head.id].append(str(ref))
    closest = sorted(heads.values(), key=lambda head: -len(packs.intersection(head.packs)))
    shared: set[int] = set()
    shares = []
    for head in closest[:RELATIVES]:
        if places := common(head):
            shared |= places
            shares.append(Share(refs=names[head.id], stored_bytes=sum(stored[p] for p in places)))
    return Sharing(
        stored_bytes=sum(stored[place] for place in shared),
        snapshots=sorted(shares, key=lambda share: -share["stored_bytes"]),
        complete=len(closest) <= RELATIVES or len(shared) == len(stored),
    )


def _hot(workset: WorkingSet) -> Hot:
    files: Counter[bytes] = Counter()
    for path, _, size in workset.ranges:
        files[path] += size
    largest = files.most_common(LARGEST_HOT_FILES)
    return Hot(
        bytes=sum(chunk.size for chunk in workset.chunks),
        stored_bytes=sum(chunk.stored for chunk in workset.chunks),
        files=len(files),
        largest=[HotFile(path=os.fsdecode(path), bytes=size) for path, size in largest],
    )


def _gpu_bytes(described: Description) -> int:
    processes = described.gpu.processes if described.gpu else ()
    return sum(size for process in processes for _, size in process.ranges)


def _gpu_memory(described: Description) -> GpuMemory | None:
    if not described.gpu:
        return None
    sizes = GpuMemory(weights=0, shared=0, scratch=0, driver=described.gpu.driver_bytes)
    for _, area in described.gpu.areas():
        sizes[area.kind] += area.size
    return sizes


def _carried(files: Files) -> Iterator[CarriedFile]:
    for mapped in files.lazy:
        yield CarriedFile(path=mapped.path, kind="mapped", bytes=mapped.size)
    for own in files.own:
        yield CarriedFile(
            path=own.path,
            kind="side file" if own.database else "temporary" if own.is_temporary else "own",
            bytes=own.size,
        )
    for log in files.logs:
        yield CarriedFile(path=log.path, kind="log", bytes=log.size if log.digest else 0)
    for path in files.own_folders:
        yield CarriedFile(path=path, kind="folder", bytes=0)


def _cloned_generators(described: Description) -> list[ClonedGenerator] | None:
    if described.random is None:
        return None if described.runtime else []
    return [
        ClonedGenerator(name=item.name, file=item.file, effect=kind.effect, fix=kind.fix)
        for item in described.random.cloned
        for kind in [cloned.KINDS.get(item.name, cloned.UNKNOWN)]
    ]


def _needs(described: Description) -> Needs | None:
    """Pick only these fields: a description also has the workload's variables, and so secrets."""
    if not described.runtime:
        return None
    host, gpu = described.host, described.gpu
    devices = gpu.devices if gpu else ()
    volumes = described.container.volumes if described.container else ()
    mapped = (described.process.mapped or ()) if described.process else ()
    return Needs(
        runtime=described.runtime,
        machine=host.machine if host else None,
        cpu=host.cpu if host else None,
        cpu_features=host.features if host else [],
        memory=host.memory if host else None,
        gpu_driver=gpu.driver if gpu else None,
        gpus=[Gpu(model=need["model"], memory=need["memory"]) for need in devices],
        files=[file.path for file in sorted(mapped, key=lambda file: -file.size)],
        volumes=[volume.target for volume in volumes],
    )
