"""A snapshot's description: what a restore must know beside the snapshot's files.

The field names are the keys of the stored JSON object, so they never change. A field that has its
default value is left out, and a key that this release doesn't know is ignored.
"""

from typing import Any, Literal

from msgspec import Struct

from snapfs.gpu.devices import Need

# An object whose keys another specification defines, such as an OCI configuration.
Json = dict[str, Any]

# When a replica's writes are sent to a log's end: "always", once the file has changed or is
# "shared" with another process, or only if it has "grown" from the snapshot's content. With
# "as opened", they go there anyway.
Appending = Literal["as opened", "always", "shared", "grown"]


class _Part(Struct, omit_defaults=True, kw_only=True):
    pass


class Host(_Part):
    """The worker on which the snapshot was taken."""

    machine: str
    cpu: str
    features: list[str]
    memory: int  # The size of the images, which hold a shared page once for each process.
    resident: int | None = None  # The memory that the workload takes once all of it has arrived.
    page_size: int | None = None
    kernel: str | None = None  # Its release. A replica may run on another.


class MappedFile(_Part):
    """A data file of the host that the workload maps, and that the snapshot doesn't carry."""

    path: str
    size: int
    mtime_ns: int
    sample: int  # A checksum of parts of its content.


class ShmFile(_Part):
    """A regular file in /dev/shm. Its content is in the snapshot as shm/INDEX."""

    names: list[str]  # Below /dev/shm.
    mode: int
    owner: tuple[int, int]


class ShmNode(_Part):
    """A folder or a FIFO in /dev/shm."""

    name: str  # Below /dev/shm.
    mode: int  # With its type.
    owner: tuple[int, int]


class ProcessDump(_Part):
    """What goes with CRIU's images. A container has only `criu`."""

    criu: str | None = None  # The version that wrote them.
    last_pid: int = 0  # The highest pid that the restored processes need.
    shared: list[ShmFile] | None = None
    nodes: list[ShmNode] | None = None
    mapped: list[MappedFile] | None = None
    user: list[int] | None = None  # What --user meant: the user, its group, and its other groups.


class LazyFile(_Part):
    """A file that the workload has only read. Its content is in the snapshot as files/PATH."""

    path: str
    size: int
    mode: int
    stamp: str  # Its inode, size and times, which identify it on the worker of the checkpoint.
    sample: int  # A checksum of parts of its content.
    digest: str | None = None  # The hash of all of it, unless that would take too long.
    is_own: bool = False  # Whether the workload made it.
    is_writable: bool = False  # Whether the workload could write to it, though it hasn't yet.


class OwnFile(_Part):
    """A FIFO, or a small file that the workload made. Its content is own/DIGEST."""

    path: str
    size: int
    mode: int  # With its type.
    owner: tuple[int, int]
    mtime_ns: int
    digest: str
    is_temporary: bool = False
    database: str | None = None  # The database whose side file it is.


class LogFile(_Part):
    """A file to whose end the workload adds text."""

    path: str
    size: int
    mode: int
    owner: tuple[int, int]
    appends: Appending
    digest: str | None = None  # If it is set, own/DIGEST is the content for a worker that has none.


class Database(_Part):
    path: str
    stamp: str
    digest: str


class HostFolder(_Part):
    path: str
    mode: int
    owner: tuple[int, int]
    is_own: bool = False  # Whether the workload made it.


class Files(_Part):
    """The files of the host that a plain process's snapshot carries."""

    lazy: list[LazyFile] = []
    own: list[OwnFile] = []
    logs: list[LogFile] = []
    databases: list[Database] = []  # Those whose side files are in `own`.
    sockets: list[str] = []  # Where the workload has bound Unix sockets.
    own_folders: list[str] = []  # The folders that must exist before CRIU starts.
    folders: list[HostFolder] = []  # How to make those, and any folder that leads to a file above.
    # Whether a file on stdout or stderr is a log that the workload chose, and not its caller's.
    keeps_streams: bool = False

    @property
    def on_host(self) -> list[OwnFile | LogFile]:
        """The files that a restore puts on the host."""
        return [*self.own, *self.logs]


class Volume(_Part):
    source: str
    target: str
    read_only: bool


class ImageSettings(_Part):
    """How an image starts its program. All is None for a root filesystem that was no image."""

    id: str | None = None  # The digest of the image's configuration.
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    env: list[str] | None = None  # Each as NAME=value.
    user: str | None = None
    workdir: str | None = None


class ContainerSettings(_Part):
    spec: Json  # The OCI runtime configuration, without what belongs to one worker.
    volumes: list[Volume]
    host_names: bool = False  # Whether it gets the worker's /etc/hosts and /etc/resolv.conf.
    own_network: bool | None = None  # Whether it had a network namespace of its own.
    gpus: str | None = None  # As --gpus names them.
    driver_files: list[str] | None = None  # The GPU driver's files that were mounted into it.


class GpuArea(_Part):
    """The memory of a process's `weights` or `scratch` blocks of one kind on one GPU."""

    kind: Literal["weights", "shared", "scratch"]
    gpu: str  # Its UUID.
    slabs: list[tuple[int, int]]  # The address and size of each allocation.
    path: str | None = None  # The file that holds the slabs end to end. Scratch memory has none.

    @property
    def size(self) -> int:
        return sum(size for _, size in self.slabs)


class GpuProcess(_Part):
    pid: int  # As the process sees itself.
    mappings: list[tuple[int, int]]  # Where its video memory lies in its memory: start and end.
    path: str  # The file in the snapshot that holds its pages.
    ranges: list[tuple[int, int]]  # Where its video memory lies in that file: offset and size.
    areas: list[GpuArea] = []  # Its other video memory, which the driver doesn't handle.


class GpuState(_Part):
    driver: str
    devices: list[Need]  # The GPUs that the workload had open.
    processes: list[GpuProcess]
    # The other GPUs that it could have opened. None if the checkpoint didn't record them.
    unopened: list[Need] | None = None

    def areas(self) -> list[tuple[int, GpuArea]]:
        """Return the areas of all processes, each with its process's pid."""
        return [(process.pid, area) for process in self.processes for area in process.areas]

    @property
    def driver_bytes(self) -> int:
        """The driver's share: the video memory that lies in no area."""
        return sum(end - start for process in self.processes for start, end in process.mappings)


class HookUse(_Part):
    processes: int  # How many of the workload's processes speak the hook protocol.


class Cloned(_Part):
    """A random generator that snapfs can't reseed."""

    name: str  # A key of `reseed.cloned.KINDS`.
    file: str | None  # A program or library that holds it, as the workload sees the path.


class Generators(_Part):
    marked: int  # How many of OpenSSL's random generators are marked to reseed in a replica.
    cloned: list[Cloned]


class Fingerprint(_Part):
    """What `run` and `serve` compare to decide whether the snapshot fits."""

    key: str  # The hash of the recipe.
    code: str  # The hash of the list of code files.
    rootfs: str | None = None  # The id of the snapshot that the container started cold from.
    origin: str | None = None  # What identifies the --rootfs that this was published from.
    carried: list[str] = []  # The code files that a worker may lack, since the snapshot has them.
    variables: dict[str, str] | None = None  # A hash of each variable that the workload inherited.
    # Why earlier snapshots of this code failed to restore: a name for each cause, and its time.
    failures: dict[str, int] = {}


class Description(_Part):
    runtime: str | None = None  # None if the snapshot holds no process.
    host: Host | None = None
    process: ProcessDump | None = None
    files: Files | None = None
    # The inodes of the pipes that a replica got as stdin, stdout and stderr, wherever they are now.
    pipes: list[int] = []
    runsc: str | None = None  # The version of gVisor that wrote the images.
    image: ImageSettings | None = None
    container: ContainerSettings | None = None
    gpu: GpuState | None = None
    hooks: HookUse | None = None
    random: Generators | None = None  # None if the checkpoint didn't look for generators.
    fingerprint: Fingerprint | None = None
