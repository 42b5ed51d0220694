"""Restoring a container for its engine, and staying until all of its memory has arrived.

All that can fail is done during `create`, since a cold start is still possible then. The container
then waits for `start`: stopped, or if it has hooks, at the end of those.
"""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import msgspec

from snapfs import protocol
from snapfs.errors import CorruptError, NotFoundError, SnapfsError, StoreError, UntrustedError
from snapfs.node import starts
from snapfs.node.wrapper import history, log, running
from snapfs.node.wrapper.changes import ChangesStep
from snapfs.node.wrapper.container import ColdStartError, Reason
from snapfs.node.wrapper.messages import GIVE_UP, Assignment, Verdict
from snapfs.node.wrapper.runtime import EngineRuntime, replica_of
from snapfs.reader import Snapshot
from snapfs.replicas import readiness, stages
from snapfs.replicas.cleanup import clean, logging_failure
from snapfs.replicas.failures import explained
from snapfs.replicas.opening import Opening
from snapfs.replicas.recording import RECORDING_SECONDS, Recorder
from snapfs.restore import registry
from snapfs.restore.criu import filters, staging
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes, syscalls
from snapfs.restore.linux.containerguard import ContainerGuard
from snapfs.restore.linux.guard import DescriptorHolder
from snapfs.restore.plan import Plan
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step
from snapfs.restore.steps.cuda.step import GpuStep
from snapfs.restore.steps.hooks.step import HookStep
from snapfs.restore.steps.hooks.workload import Hooks
from snapfs.restore.steps.host import HostStep
from snapfs.warm.fingerprint.code import identify

logger = logging.getLogger(__name__)

TICK = 0.1  # How often the end of the fill is looked for, in seconds.


class Restoring:
    def __init__(
        self,
        job: Assignment,
        plan: Plan,
        entry: RegistryEntry,
        guard: ContainerGuard,
        streams: Sequence[int],
        journal: int,
    ) -> None:
        self._job, self._settings, self._entry, self._guard = job, job.settings, entry, guard
        self._replica = replica_of(job, plan, entry, guard.pid, streams, self.fail)
        self._runtime = EngineRuntime(job)
        self._recorder = Recorder(job.settings, self._replica)
        self._changes = ChangesStep(job.fit, journal)
        self._steps: list[Step] = [
            HostStep(job.settings.memory_check),
            self._changes,
            _HeldHookStep(job),
            GpuStep(job.settings.gpu_deadline),
        ]
        self._opening: Opening | None = None
        self._snapshot: Snapshot | None = None
        self._holder: DescriptorHolder | None = None
        self._pidfd: int | None = None  # Of the container's first process.
        self._pager_failure: Exception | None = None  # If that is why the container was ended.
        self._is_running = False  # Whether the container's processes have been continued.
        self._is_guarded = True  # Whether the container may still lack pages.

    def run(self, opening: Opening, channel: socket.socket) -> Verdict | None:
        """Return why the restore has failed, or tell `channel` that it has succeeded."""
        self._opening = opening
        signal.signal(GIVE_UP, lambda *_: self.fail("it was given up"))
        try:
            with explained():
                self._restore(opening)
                channel.sendall(protocol.encode(Verdict()))  # This fails if `create` was killed.
        except Exception as error:
            logger.debug("where it happened:", exc_info=True)
            verdict = self._verdict(error)
            self._end()
            return verdict
        signal.signal(GIVE_UP, signal.SIG_IGN)
        try:
            with explained():
                self._announce()
                if self._await_start():
                    self._keep_running()
        except Exception as error:
            logger.debug("where it happened:", exc_info=True)
            if self._is_guarded:
                self.fail(f"the supervisor failed: {error}")
        if text := self._entry.reason:
            self._note_failure(text, self._reason(), is_late=True)
        self._end()
        return None

    def fail(self, reason: str) -> None:
        """End the container at once. Any thread may call this."""
        if not self._entry.reason and not self._has_exited():
            # Once the container is killed, the pager's reads are cancelled and fail too.
            self._pager_failure = self._replica.pager.failure if self._replica.pager else None
            self._entry.reason = reason
            if self._entry.state == "running":
                log.events.error("the container was ended, and its next start is cold: %s", reason)
                starts.count(self._settings, "ended", self._reason())
        self._kill()

    # During `create`.

    def _restore(self, opening: Opening) -> None:
        replica, runtime = self._replica, self._runtime
        try:
            self._snapshot = stages.use_snapshot(replica, opening, self._recorder)
        except UntrustedError as error:
            raise ColdStartError("untrusted", str(error)) from None
        except NotFoundError:
            raise ColdStartError("no-snapshot", "no snapshot fits this container yet.") from None
        self._check()
        for step in self._steps:
            step.check(replica)
        for step in self._steps:
            step.begin(replica)
        with runtime.preparing_restore(replica), replica.phase("images"):
            memories = staging.stage(replica.source, replica.images, lazy=True)
            filters.allow_speculation(replica.images)
            self._holder = DescriptorHolder(replica.inside)
            self._entry.notes.holder = processes.identify(self._holder.sleeper.pid)
            replica.save()
            stages.start_pager(replica, memories, self._recorder, self._holder)
        for step in self._steps:
            step.staged(replica)

        self._entry.pid = pid = runtime.restore(replica)
        self._pidfd = syscalls.pidfd_open(pid)
        self._guard.watch(pid, self._pidfd)
        replica.save()
        threading.Thread(target=self._follow, name="exit", daemon=True).start()
        runtime.adjust(replica)
        described = replica.description
        if described.gpu or described.hooks or self._settings.hooks.get("post-restore"):
            self._resume()
        for step in reversed(self._steps):
            step.started(replica)
        if self._entry.reason or self._has_exited():
            raise SnapfsError("the restored container has exited at once.")
        os.mkfifo(self._job.container.start_fifo, 0o600)

    def _check(self) -> None:
        job, described = self._job, self._replica.description
        made = described.fingerprint
        if described.runtime != self._runtime.name or not made or made.key != job.fit.ref.tag:
            raise SnapfsError(f"{job.fit.ref} was moved to the snapshot of another container.")
        with history.edited(job.history) as past:
            failed = past.failed
            if failed and failed.is_late and failed.id == self._entry.snapshot:
                failed.is_late = False
                cause = ColdStartError(failed.reason, f"its last restore was ended: {failed.text}")
            else:
                cause = None
        if cause:
            raise cause
        for name, digest in (made.variables or {}).items():
            if name in job.fit.services and identify(job.fit.services[name]) != digest:
                self._note_failure(f"{name} has changed", "no-snapshot")
                raise ColdStartError("no-snapshot", f"{name} has changed since the snapshot.")
        resources = job.container.config["linux"].get("resources") or {}
        limit = (resources.get("memory") or {}).get("limit") or 0
        needed = described.host.resident or 0 if described.host else 0
        if 0 < limit < needed:
            raise ColdStartError(
                "memory-limit",
                f"the snapshot needs {needed >> 20} MiB of memory, and the container's limit is "
                f"{limit >> 20} MiB. Raise resources.limits.memory.",
            )

    def _verdict(self, error: Exception) -> Verdict:
        if isinstance(error, ColdStartError):
            return Verdict(error.reason, str(error))
        is_expected = isinstance(error, SnapfsError)
        text = self._entry.reason or (str(error) if is_expected else repr(error))
        reason = self._reason(error)
        if reason != "store":
            self._note_failure(text, reason)
        return Verdict(reason, text if reason == "store" else f"the restore failed: {text}")

    def _reason(self, error: Exception | None = None) -> Reason:
        error = self._pager_failure or error
        if isinstance(error, CorruptError) or (self._snapshot and self._snapshot.is_damaged):
            return "damaged"
        return "store" if isinstance(error, StoreError) else "restore"

    def _note_failure(self, text: str, reason: Reason, *, is_late: bool = False) -> None:
        """Tell the next container on this node, whose cold start may replace the snapshot."""
        failed = history.FailedSnapshot(
            id=self._entry.snapshot or "", text=text, reason=reason, is_late=is_late
        )
        with suppress(OSError), history.edited(self._job.history) as past:
            past.failed = failed

    def _announce(self) -> None:
        self._entry.state = "running"
        seconds = time.monotonic() - self._job.began
        log.events.info("restored %s in %.2f s", self._job.fit.ref, seconds)
        phases = (f"{name} {spent:.3f} s" for name, spent in self._replica.phases.items())
        logger.info("the restore's phases took: %s", ", ".join(phases))

    # After `create`.

    def _await_start(self) -> bool:
        """Take the place of runc's own init process, which `runc start` wakes through a FIFO."""
        while not self._has_exited(0.002):
            with suppress(OSError), ExitStack() as stack:  # Opening fails while nobody reads.
                fifo = os.open(self._job.container.start_fifo, os.O_WRONLY | os.O_NONBLOCK)
                stack.callback(os.close, fifo)
                os.write(fifo, b"0")
                return True
        return False

    def _keep_running(self) -> None:
        replica, pager = self._replica, self._replica.pager
        assert pager and self._snapshot
        self._resume()
        for step in self._steps:
            step.admit(replica)
        if not (is_recording := self._recorder.is_recording):
            pager.start_filling()
        starts.count(self._settings, "restored")
        running.add(self._settings, self._entry.pid, self._snapshot.id)
        self._job.fit.overlay.keep()
        registry.remove_folder(replica.images)
        self._record(is_recording)
        while not (pager.ended.is_set() or self._has_exited(TICK)):
            pass
        if not self._entry.reason:
            self._release()
        # Another replica may yet map this one's shared weights, and a hook may await its end.
        if replica.description.gpu or self._settings.hooks.get("post-stop"):
            self._snapshot.reader.fetcher.trim()
            syscalls.trim_heap()
            self._has_exited(None)

    def _record(self, is_recording: bool) -> None:
        """Store what the container touches as it answers its check, and in its first seconds."""
        assert self._snapshot
        replica, began = self._replica, time.monotonic()
        if is_recording and self._job.options.ready:
            replica.plan = msgspec.structs.replace(
                replica.plan, ready=self._job.options.ready, ready_timeout=RECORDING_SECONDS
            )
            with suppress(SnapfsError, RestoreError):
                readiness.await_check(replica, self._runtime, self._has_exited)
        if not self._has_exited(began + RECORDING_SECONDS - time.monotonic()):
            from snapfs.node.wrapper import imageset

            try:
                with explained():
                    imageset.store(self._snapshot.reader, replica, self._job, is_recording)
            except SnapfsError as error:
                logger.info("the image's working set was not stored: %s", error)
        if self._recorder.is_recording and not self._entry.reason:
            self._recorder.store_or_warn()
            if self._snapshot.reader.workset(self._snapshot.id):
                log.events.info("stored the working set")

    # In any state.

    def _resume(self) -> None:
        if not self._is_running:
            self._is_running = True
            self._runtime.resume(self._replica)

    def _has_exited(self, timeout: float | None = 0) -> bool:
        return self._pidfd is not None and bool(syscalls.readable([self._pidfd], timeout))

    def _follow(self) -> None:
        """End the container if its guard dies, and let go of its log once it has exited."""
        assert self._pidfd is not None
        syscalls.readable([self._pidfd, self._guard.pidfd])
        if self._is_guarded and not self._has_exited(TICK):
            self.fail("its guard was killed")
        self._has_exited(None)
        log.release(self._replica.output.stderr)

    def _kill(self) -> None:
        if self._pidfd is not None and self._is_guarded:
            with suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(self._pidfd, signal.SIGKILL)
        elif self._pidfd is None and self._replica.pager:  # CRIU may be waiting for a page.
            for pid in self._replica.pager.restored_pids():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        if self._opening:
            self._opening.cancel()

    def _release(self) -> None:
        self._is_guarded = False
        self._guard.dismiss()
        if self._holder:
            self._holder.hold([])

    def _end(self) -> None:
        """Leave. A container that still lacks pages is killed first."""
        if self._is_guarded:
            self._kill()
            self._has_exited(None)
            if self._replica.pager:
                self._replica.pager.close()
            self._release()
        self._changes.settle()
        logging_failure(self._replica.cleanup.close)
        if self._snapshot:
            clean(self._entry, self._runtime, self._steps)


class _HeldHookStep(HookStep):
    """Runs the hooks during `create`, and lets the workload go on only at `start`."""

    _hooks: Hooks

    def __init__(self, job: Assignment) -> None:
        super().__init__(job.settings.hooks, job.settings.hook_deadline)
        self._own = job.fit.noticed

    def started(self, replica: Replica) -> None:
        with replica.phase("hooks"):
            self._hooks = replica.cleanup.enter_context(self.connect(replica.processes()))
            self.run_after_restore(replica, self._hooks, hold=True)

    def admit(self, replica: Replica) -> None:
        with self._hooks:
            self._hooks.admit()
        super().admit(replica)

    def warn_if_unheard(self, replica: Replica, was_heard: bool) -> None:
        if self._own and not was_heard:
            log.events.warning(
                "the program keeps the first pod's values of %s. It gets this pod's only through "
                "snapfs.app.",
                ", ".join(self._own),
            )
