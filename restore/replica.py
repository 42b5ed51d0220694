"""What the supervisor gives a replica's runtime and steps to work with.

This holds no life cycle of its own. `snapfs.replicas.supervisor` decides what happens when.
"""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol

from snapfs.restore import registry
from snapfs.restore.description import Description
from snapfs.restore.linux import deadlines, oom, ports, processes
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.linux.processes import Process
from snapfs.restore.pager.pager import Pager, SpanTimer
from snapfs.restore.plan import Plan
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.source import Source

if TYPE_CHECKING:
    from snapfs.restore.gpuchoice import GpuChoice
    from snapfs.restore.linux.limits import Limits


class Streams(Protocol):
    """The descriptors that the workload gets as its standard streams."""

    stdin: int
    stdout: int
    stderr: int


class Replica:
    """The supervisor has a mount namespace of its own, so its mounts can't outlive it.

    Those mounts are visible inside the replica too, where /proc and /dev/shm are the replica's own.
    A container engine's container is the exception: it and its supervisor use the engine's mounts.
    """

    source: Source  # A cold start with no root filesystem has none.

    def __init__(
        self,
        plan: Plan,
        entry: RegistryEntry,
        inside: Namespaces,
        guard: int,
        output: Streams,
        *,
        logs: str,
        retry_deadline: float,
        span: SpanTimer,
        fail: Callable[[str], None],
    ) -> None:
        self.plan = plan
        self.entry = entry
        self.id = entry.replica
        self.folder = entry.folder  # Private, at the same path inside, and removed by `stop`.
        self.images = os.path.join(self.folder, "images")  # CRIU's images, until the start is over.
        self.work = os.path.join(self.folder, "work")  # For CRIU's log and the pager's socket.
        self.logs = logs  # Where `criu.failure` keeps a log.
        self.guard = guard  # Its pid.
        self.inside = inside
        self.output = output
        entry.notes.pipes = [
            os.fstat(fd).st_ino for fd in (output.stdin, output.stdout, output.stderr)
        ]
        self.span = span
        self.fail = fail  # Ends the replica at once with this reason. Any thread may call it.
        self.pager: Pager | None = None  # None if all memory is in place from the start.
        self.gpus: GpuChoice | None = None  # A container's GPUs, once the steps have checked.
        self.limits: Limits | None = None  # The cgroups for --memory and --cpus, if any.
        self.cleanup = ExitStack()  # Unwound once every process inside is gone.
        self.phases: dict[str, float] = {}
        self.child: subprocess.Popen[bytes] | None = None  # The workload, if it is our own child.
        self.signalled = False  # Whether the workload has been sent a signal, or asked to stop.
        self.killed_for = 0  # A signal that the runtime had to carry out with SIGKILL.
        assert entry.oom
        self.oom = oom.Monitor(entry.oom, guard, self.save)
        # How long a read of `source` may be silent before it fails by itself.
        self._retry_deadline = retry_deadline
        self._saving = threading.Lock()
        os.mkdir(self.work)

    @property
    def description(self) -> Description:
        return self.entry.description

    def processes(self) -> list[Process]:
        """Return the workload's living processes, parents first, and then its daemons."""
        roots = self.entry.pid, *self.entry.daemons()
        return [process for root in roots for process in processes.tree(root, self.inside.depth)]

    def listening_ports(self) -> set[int]:
        """Return the workload's TCP ports. Under gVisor there are none to see."""
        return ports.listening(self.entry.pid, (process.host for process in self.processes()))

    def is_running(self) -> bool:
        """Tell whether the workload's first process is still alive."""
        return processes.started(self.entry.pid) is not None

    def wait(self, child: "subprocess.Popen[bytes]", name: str) -> int:
        """Return the exit code of a child that may itself be waiting for the snapshot's bytes."""
        for inner_pid in processes.pids(child.pid)[1:2]:
            self.oom.add(inner_pid)
        status = deadlines.wait(
            child, name, progress=self.source.usage, extra_seconds=self._retry_deadline
        )
        # Without this look, a later kill of another program could be blamed for this child's end.
        self.oom.look()
        return status

    def save(self) -> None:
        """Store the registry entry, such as after a change to its notes."""
        with self._saving:
            registry.save(self.entry)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a part of the start, for the summary and the trace. Phases don't nest."""
        start = time.monotonic()
        with self.span("phase", name):
            yield
        self.phases[name] = self.phases.get(name, 0) + time.monotonic() - start
