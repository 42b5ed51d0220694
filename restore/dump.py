"""One checkpoint in progress, as its runtime and its steps see it."""

import os
from contextlib import ExitStack
from typing import Any

from snapfs.restore.description import Description
from snapfs.restore.linux import processes
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.linux.processes import Process
from snapfs.restore.registry import RegistryEntry


class Dump:
    def __init__(
        self,
        ref: str,
        pid: int,
        *,
        folder: str,
        logs: str,
        inside: Namespaces,
        entry: RegistryEntry | None = None,
        container: str | None = None,
        leave_running: bool = False,
    ) -> None:
        self.ref = ref
        self.pid = pid  # The host pid of the workload's first process.
        # This is set if the workload is a replica. By now all of its memory has arrived.
        self.entry = entry
        # This is set if the workload is a container that snapfs didn't start.
        self.container = container
        self.inside = inside  # The replica's namespaces, or our own for any other workload.
        self.leave_running = leave_running
        self.folder = folder  # A private working folder, which is removed after the checkpoint.
        self.images = os.path.join(folder, "memory")
        self.logs = logs  # The folder in which `criu.failure` saves the log of a failed dump.
        self.description = Description()
        # This maps each top-level name in the snapshot to its content, which is either the path of
        # a folder or a `Tree` from `snapfs.publish`.
        self.trees: dict[bytes, Any] = {b"memory": self.images}
        # The files that the snapshot holds under `files/`, each by its path in the workload.
        # A value says where to read the file, and how it was at the dump.
        self.files: dict[str, tuple[str, os.stat_result]] = {}
        # Whether the workload stays frozen until `trees` is uploaded or copied aside. A runtime
        # must set this if `trees` refers to files that the running workload could change.
        self.hold_for_upload = not leave_running
        self.cleanup = ExitStack()  # Its callbacks run last, after the upload.
        self.snapshot: str | None = None  # The snapshot's id, once it is stored.

    def processes(self) -> list[Process]:
        """Return the workload's living processes, parents first."""
        return processes.tree(self.pid, self.inside.depth)
