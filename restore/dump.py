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
        self.pid = pid  # Of the workload's first process, on the host.
        self.entry = entry  # Set if the workload is a replica. All of its memory is in place.
        self.container = container  # Set if it is a container that snapfs didn't start.
        self.inside = inside  # The replica's namespaces, or else our own.
        self.leave_running = leave_running
        self.folder = folder  # Private, and removed afterwards.
        self.images = os.path.join(folder, "memory")
        self.logs = logs  # Where `criu.failure` keeps a log.
        self.description = Description()
        # The snapshot's top-level names, each with a folder or with a tree of the publisher's.
        self.trees: dict[bytes, Any] = {b"memory": self.images}
        # Set this if `trees` reads what a running workload can change.
        self.hold_for_upload = not leave_running
        self.cleanup = ExitStack()  # Unwound last, after the upload.
        self.snapshot: str | None = None  # Its id, once it is stored.

    def processes(self) -> list[Process]:
        """Return the workload's living processes, parents first."""
        return processes.tree(self.pid, self.inside.depth)
