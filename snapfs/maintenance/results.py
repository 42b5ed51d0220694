"""What `inspect`, `diff` and `history` return."""

from typing import Literal, TypedDict


class Share(TypedDict):
    refs: list[str]  # The names of one other snapshot.
    stored_bytes: int


class Sharing(TypedDict):
    stored_bytes: int  # This snapshot's stored bytes that some other ref uses too.
    snapshots: list[Share]  # Largest share first.
    complete: (
        bool  # If False, only the most similar snapshots were compared, so more may be shared.
    )


class HotFile(TypedDict):
    path: str
    bytes: int


class Hot(TypedDict):
    bytes: int
    stored_bytes: int
    files: int
    largest: list[HotFile]


class Gpu(TypedDict):
    model: str
    memory: int


class GpuMemory(TypedDict):
    """A workload's bytes of video memory."""

    weights: int  # From `app.weights()`.
    shared: int  # From `app.weights(shared=True)`.
    scratch: int  # From `app.scratch()`.
    driver: int  # The rest, which the driver copies.


class Needs(TypedDict):
    runtime: str
    machine: str | None
    cpu: str | None
    cpu_features: list[str]
    memory: int | None
    gpu_driver: str | None
    gpus: list[Gpu]
    files: list[str]  # Mapped data that is not carried, largest first. The worker must have it.
    volumes: list[str]


class CarriedFile(TypedDict):
    """A file of the host that a process's snapshot brings along."""

    path: str
    kind: Literal["mapped", "own", "temporary", "side file", "log", "folder"]
    bytes: int  # How much of its content the snapshot holds.


class ClonedGenerator(TypedDict):
    """A random generator that snapfs can't reseed."""

    name: str  # Such as "node", "jvm" or "gvisor".
    file: str | None  # The program or library that holds it.
    effect: str
    fix: str


class Inspection(TypedDict):
    ref: str
    id: str
    kind: str
    entries: int
    bytes: int  # Of all regular files.
    hole_bytes: int  # Of those, zeros that are neither stored nor fetched.
    distinct_bytes: int  # The rest, with each chunk counted once.
    stored_bytes: int  # Those chunks as the store holds them: what a full download moves.
    chunks: int
    packs: int
    parts: dict[str, int]  # Bytes in memory/, rootfs/ and the like. Empty for plain files.
    gpu_bytes: int  # The part of memory/ that is GPU state.
    gpu_memory: GpuMemory | None  # None without GPU state.
    shared: Sharing | None  # None where the store can't be listed.
    hot: Hot | None  # None without a working set.
    needs: Needs | None  # None if it can't be restored.
    carried: list[CarriedFile]  # Largest first.
    cloned_generators: list[ClonedGenerator] | None  # None if its checkpoint didn't look for any.


class Change(TypedDict):
    path: str
    change: Literal["added", "removed", "changed"]
    what: list[str]  # Of a changed entry: "type", "content", "mode", "owner", "mtime" and so on.
    new_bytes: int  # Its bytes in chunks that the old snapshot doesn't have.


class Difference(TypedDict):
    old: str  # The id of the old snapshot.
    new: str  # The id of the new one.
    changes: list[Change]
    description: list[str]  # Keys of the description that differ.
    new_bytes: int  # Each chunk counted once: what a worker that has the old one must fetch.


class Version(TypedDict):
    """A snapshot that a ref names, or has named."""

    id: str
    current: bool
    kind: str  # "files", "image", "process", "container" or "unreadable".
    bytes: int | None  # None if the snapshot can't be read.
    created: str  # When the ref was moved to it, in UTC, as RFC 3339.
    until: str | None  # When the ref was moved on or removed. None for the current one.
    signer: str | None  # The fingerprint of the key that signed the ref then.
