"""What a supervisor is asked to run. A plan is plain data, since it crosses into that process."""

from typing import Literal

from msgspec import Struct

from snapfs.restore.defaults import READY_TIMEOUT
from snapfs.restore.description import Json, Volume


class FirstSnapshot(Struct, frozen=True, kw_only=True):
    """The snapshot that a cold start takes once its workload is ready."""

    ref: str  # Where it is stored.
    # Whether it is an error if the workload isn't ready in time. If not, it runs on without one.
    is_required: bool
    # Whether the caller hears of the start only after the snapshot. If not, it hears at once.
    is_awaited: bool


class Plan(Struct, frozen=True, kw_only=True):
    ref: str  # What `ps` shows.
    cwd: str  # Where a cold start on the host runs, and where relative paths start.
    inherited_env: dict[str, str]  # The part of the caller's environment that the workload may see.
    source: str | None = None  # The ref to open: what to restore, or a cold start's rootfs.
    command: list[str] | None = None  # None restores. Empty is the image's own command.
    runtime: str = "criu"  # For a cold start. A restore uses the one that the snapshot names.
    detach: bool = False
    eager: bool = False
    netns: str | None = None
    volumes: list[Volume] = []
    gpus: str | None = None
    user: str | None = None  # USER[:GROUP] for a cold start. A replica has its snapshot's.
    workdir: str | None = None  # The workload's working directory at a cold start.
    memory: int | None = None  # The limit on the workload's memory, in bytes.
    cpus: float | None = None  # The limit on its CPU time, in cores.
    needs_uplink: bool = False  # Whether `netns` is new and has only a loopback interface so far.
    # This replica's own values, which its hooks get. They are stored nowhere.
    env: dict[str, str] = {}
    start_env: dict[str, str] = {}  # What a cold start adds to its environment. A snapshot has it.
    ready: str | None = None  # The workload is ready once this check passes.
    ready_timeout: float = READY_TIMEOUT
    is_served: bool = False  # Whether the workload is the server of `snapfs serve`.
    # When the snapshot's working set is recorded. "by default" is like "if missing", except that
    # the start doesn't wait for it to be stored.
    recording: Literal["off", "on", "if missing", "by default"] = "off"
    # Whether the cache's copies of the snapshot's head and working set will do, if it has both.
    prefers_cache: bool = False
    first_snapshot: FirstSnapshot | None = None
    is_filtered: bool = False  # Whether a cold start is refused what CRIU can't dump.
    seccomp: Json | None = None  # The profile of a container's cold start, in OCI's format.
    # What a cold start copies into a container: from a path inside to the worker's file or folder.
    added_files: dict[str, str] = {}
    trace: str | None = None
    service: str | None = None  # The id of the service that the replica is part of.

    @property
    def is_restore(self) -> bool:
        return self.command is None
