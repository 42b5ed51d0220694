"""One replica, as its runtime and its steps see it from within the supervisor."""

import os
import resource
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from snapfs.restore import records
from snapfs.restore.criu import images, staging
from snapfs.restore.linux import deadlines, oom, processes
from snapfs.restore.linux.guard import Guard, Keeper
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.linux.processes import Process
from snapfs.restore.output import Output
from snapfs.restore.pager.pager import Pager, Span
from snapfs.restore.plan import Plan
from snapfs.restore.records import Record
from snapfs.restore.runtimes import strays
from snapfs.restore.source import Source


class Replica:
    """The supervisor has a mount namespace of its own, so its mounts can't outlive it.

    They show inside too, where /proc and /dev/shm are the replica's own.
    """

    source: Source  # Absent in a cold start with no rootfs.

    def __init__(
        self, plan: Plan, record: Record, guard: Guard, output: Output, logs: str, span: Span
    ) -> None:
        self.plan = plan
        self.record = record
        self.id = record["replica"]
        self.restoring = plan.command is None
        self.folder = record["folder"]  # Private, at the same path inside, and removed by `stop`.
        self.images = os.path.join(self.folder, "images")
        self.work = os.path.join(self.folder, "work")  # For CRIU's log and the pager's socket.
        self.logs = logs  # Where `criu.failure` keeps a log.
        self.guard = guard
        self.inside = Namespaces(guard.pid)
        self.output = output  # Its `stdin`, `stdout` and `stderr` are for the workload.
        # More for a cold start's environment than `plan.env`: steps add to it in `begin`.
        self.environment = dict(plan.env)
        self.pager: Pager | None = None  # None if all memory is in place from the start.
        self.on_staged: list[Callable[[], None]] = []  # Called once `images` and `pager` are there.
        self.on_admitted: list[Callable[[], None]] = []  # Each lets clients in, after the hooks.
        self.cleanup = ExitStack()  # Unwound once every process inside is gone.
        # What `control.ask` can have done, by name.
        self.requests: dict[str, Callable[..., None]] = {}
        self.on_failure: list[Callable[[], None]] = []  # Each cuts short what may be waiting.
        self.span = span
        self.phases: dict[str, float] = {}
        self.child: subprocess.Popen[bytes] | None = None
        self.signalled = False  # Whether the workload has been sent a signal, or asked to stop.
        self.left_behind: str | None = None  # Names what still ran when the workload exited.
        self.killed_for = 0  # A signal that the runtime had to carry out with SIGKILL.
        # How long a read of `source` may be silent before it fails by itself.
        self.retry_deadline = 0.0
        self.oom = oom.Monitor(record["oom"], guard.pid, self.save)
        self._saving = threading.Lock()
        os.mkdir(self.work)

    @property
    def description(self) -> Mapping[str, Any]:
        return self.record["description"]

    def processes(self) -> list[Process]:
        """Return the workload's living processes, parents first, and then its daemons."""
        roots = self.record["pid"], *strays.daemons(self.record)
        return [process for root in roots for process in processes.tree(root, self.inside.depth)]

    def wait(self, child: "subprocess.Popen[bytes]", name: str) -> int:
        """Return the exit code of a child that may itself be waiting for the snapshot's bytes."""
        for inner_pid in processes.pids(child.pid)[1:2]:
            self.oom.add(inner_pid)
        status = deadlines.wait(
            child, name, progress=self.source.usage, extra_seconds=self.retry_deadline
        )
        self.oom.look()  # Or a later kill of another program could pass for this child's end.
        return status

    def stage(self) -> None:
        """Put CRIU's images in `images`, until the start is over.

        Unless the plan is eager, the lazy pages are left out, and `pager` listens in `work`.
        """
        self._stage()
        for call in self.on_staged:
            call()

    def _stage(self) -> None:
        with self.phase("images"):
            memories = staging.stage(self.source, self.images, lazy=not self.plan.eager)
            self.guard.skip_pids(images.tree(self.images).last_pid)
            if self.plan.eager:
                return
            # Each fork takes a descriptor until it is filled. CRIU sets the workload's own limit.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            self.pager = Pager(
                self.source,
                memories,
                span=self.span,
                fail=self.fail,
                hold=Keeper(self.inside).hold,
                guard=self.guard.pid,
                guess=not self.plan.record,
            )
            self.cleanup.callback(self.pager.close)
            self.pager.listen(self.work)

    def adopt(self, child: "subprocess.Popen[bytes]") -> int:
        """Make a child's exit the workload's, and return its pid."""
        self.child = child
        return child.pid

    def save(self) -> None:
        """Store the record, such as after a change to its notes."""
        with self._saving:
            records.save(self.record)

    def fail(self, reason: str) -> None:
        """End the replica now, from any thread. The first reason is the one that is told."""
        self.record["reason"] = self.record["reason"] or reason
        self.guard.kill()
        if self.pager:
            self.pager.close()
        for end_waits in self.on_failure:
            end_waits()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a part of the start, for the summary and the trace. Phases don't nest."""
        start = time.monotonic()
        with self.span("phase", name):
            yield
        self.phases[name] = self.phases.get(name, 0) + time.monotonic() - start
