"""Taking the snapshot of a container that has started cold, once it is ready.

The container doesn't depend on this supervisor. It runs on whatever fails here, unless that is one
of its own hooks, which would also fail without snapfs.
"""

import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from snapfs.errors import CorruptError, NotFoundError, SnapfsError, UnsupportedError
from snapfs.node import starts
from snapfs.node.wrapper import history, log, running
from snapfs.node.wrapper.annotations import PREFIX
from snapfs.node.wrapper.changes import ChangesStep
from snapfs.node.wrapper.container import ColdStartError
from snapfs.node.wrapper.messages import Assignment
from snapfs.node.wrapper.runtime import EngineRuntime, replica_of
from snapfs.replicas import readiness, stages
from snapfs.replicas.cleanup import clean, logging_failure
from snapfs.replicas.failures import explained
from snapfs.repository import Repository
from snapfs.restore import ready
from snapfs.restore.description import Fingerprint
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import syscalls
from snapfs.restore.plan import FirstSnapshot, Plan
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step
from snapfs.restore.steps.cuda.step import GpuStep
from snapfs.restore.steps.hooks import HookError
from snapfs.restore.steps.hooks.first_snapshot import FirstSnapshotHookStep
from snapfs.restore.steps.host import HostStep
from snapfs.restore.steps.reseed.step import ReseedStep
from snapfs.warm import failures, names
from snapfs.warm.fingerprint.code import identify

logger = logging.getLogger(__name__)


class WarmingUp:
    def __init__(
        self,
        job: Assignment,
        plan: Plan,
        entry: RegistryEntry,
        pidfd: int,
        streams: Sequence[int],
        pipes: list[int],
    ) -> None:
        self._job, self._settings, self._entry, self._pidfd = job, job.settings, entry, pidfd
        self._replica = replica_of(job, plan, entry, os.getpid(), streams, self._fail)
        entry.notes.pipes = pipes
        self._runtime = EngineRuntime(job)
        self._steps: list[Step] = [
            _KeyStep(job),
            HostStep(job.settings.memory_check),
            ReseedStep(),
            ChangesStep(job.fit),
            _TolerantHookStep(job.settings.hooks, job.settings.hook_deadline),
            GpuStep(job.settings.gpu_deadline),
        ]

    def run(self) -> None:
        replica = self._replica
        self._entry.pid = self._runtime.start(replica)
        try:
            with explained():
                if self._await_ready():
                    self._snapshot()
        except SnapfsError as error:
            if not self._entry.reason and replica.is_running():
                reason = error.reason if isinstance(error, ColdStartError) else "snapfs"
                log.not_stored(self._settings, f"no snapshot was stored: {error}", reason)
        for step in self._steps:
            logging_failure(partial(step.after_warm_up, replica))
        if replica.description.gpu or self._settings.hooks.get("post-stop"):
            syscalls.readable([self._pidfd])
        logging_failure(replica.cleanup.close)
        clean(self._entry, self._runtime, self._steps)

    def _await_ready(self) -> bool:
        replica, text = self._replica, self._job.options.ready
        address = ready.parse(text).address if text else None
        first = FirstSnapshot(ref=replica.plan.ref, is_required=False, is_awaited=False)

        def may_probe() -> bool:
            # A pod's check reaches all of its containers, and is meant for the one that listens.
            return address is None or address[1] in replica.listening_ports()

        if readiness.await_warm_up(replica, self._runtime, first, may_probe):
            return True
        if not replica.is_running():
            if self._job.is_filtered:
                with history.edited(self._job.history) as past:
                    past.is_unfiltered = True
            return False
        problem = f"it has no annotation {PREFIX}ready, and hasn't called app.ready()"
        if check := readiness.check_of(replica, self._runtime):
            wrong = ready.probe(check, replica.inside, 1) if may_probe() else "it doesn't listen"
            problem = f"{text}: {wrong or 'it has passed only now'}"
        raise ColdStartError(
            "annotation",
            f"the container was not ready after {replica.plan.ready_timeout:g} s: {problem}. "
            f"If it needs longer, raise {PREFIX}ready-timeout.",
        )

    def _snapshot(self) -> None:
        replica, ref = self._replica, self._job.fit.ref
        try:
            id = stages.take_first_snapshot(
                self._settings, replica, self._runtime, self._steps, ref
            )
        except _AlreadyStoredError:
            log.events.info("the snapshot %s is already stored, so no new one is taken", ref)
            return
        starts.count(self._settings, "stored")
        running.add(self._settings, self._entry.pid, id)
        log.events.info("stored snapshot %s in %.1f s", ref, replica.phases["snapshot"])

    def _fail(self, reason: str) -> None:
        if not self._entry.reason:
            self._entry.reason = reason
            log.events.error("the container was ended: %s", reason)
        with suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(self._pidfd, signal.SIGKILL)


class _AlreadyStoredError(SnapfsError):
    pass


class _KeyStep(Step):
    """Decides whether this container's snapshot is wanted, and writes its key into it."""

    def __init__(self, job: Assignment) -> None:
        self._job = job
        self._failures: dict[str, int] = {}

    def before_first_snapshot(self, replica: Replica) -> None:
        job = self._job
        with history.edited(job.history) as past:
            failed = past.failed
        if always := past.always_differs():
            raise ColdStartError(
                "no-snapshot",
                f"{always[0]} differs in each pod, so no other pod could use it. Make it the same. "
                f"A variable or a volume that memory doesn't depend on can go into {PREFIX}ignore.",
            )
        with Repository.open(job.settings) as repository:
            try:
                head = repository.refs.head(repository.refs.resolve(job.fit.ref))
                made = names.fingerprint(head)
            except (NotFoundError, CorruptError, UnsupportedError):
                return
        if not failed or failed.id != head.id or failed.reason == "store":
            raise _AlreadyStoredError
        if failed.reason == "damaged":
            from snapfs.warm import damage

            damage.mark(job.settings, job.fit.ref._replace(id=head.id))
            return
        cause, earlier = (
            failures.cause_of(failed.text),
            failures.recent(made.failures if made else {}),
        )
        if cause in earlier:
            raise ColdStartError("restore", failures.UNSTORABLE)
        self._failures = earlier | {cause: int(time.time())}

    def describe(self, dump: Dump) -> None:
        fit = self._job.fit
        dump.description.fingerprint = Fingerprint(
            key=fit.ref.tag,
            code=fit.overlay.image,
            variables={name: identify(value) for name, value in fit.services.items()},
            failures=self._failures,
        )


class _TolerantHookStep(FirstSnapshotHookStep):
    def on_host(self, event: str, state: Mapping[str, object]) -> None:
        """A hook of the node's operator that fails costs the snapshot, but not the container."""
        try:
            super().on_host(event, state)
        except HookError as error:
            raise RestoreError(str(error)) from error
