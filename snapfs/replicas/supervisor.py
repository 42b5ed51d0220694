"""The supervisor owns one replica from its start to its end.

    STARTING --> WARMING_UP --> CHECKPOINTING --> RUNNING --> ENDING
        |                                            ^
        +--------------------------------------------+

Only a cold start that takes a first snapshot warms up, and any state can lead to ENDING. One thread
walks through the states, in `run`. Other threads never change the state. They call `signal`,
`stop`, `fail` and `handle`, and `ExitWatcher` kills what is left once the workload has exited.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto

from snapfs.errors import CorruptError, FilteredExitError, SnapfsError, StoppedError, UsageError
from snapfs.format.ref import Ref
from snapfs.reader import Snapshot
from snapfs.replicas import control, readiness, stages
from snapfs.replicas.caller import Caller
from snapfs.replicas.cleanup import clean, logging_failure
from snapfs.replicas.failures import explained
from snapfs.replicas.messages import Announcement, ControlRequest, Launch
from snapfs.replicas.opening import Opening
from snapfs.replicas.recording import Recorder
from snapfs.replicas.watcher import ExitWatcher
from snapfs.restore import registry
from snapfs.restore.criu import filters, images, staging
from snapfs.restore.defaults import STOP_GRACE
from snapfs.restore.linux import oom, syscalls
from snapfs.restore.linux.guard import DescriptorHolder, Guard
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.output import Output
from snapfs.restore.plan import FirstSnapshot
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.step import Step
from snapfs.results import Started
from snapfs.store import retry
from snapfs.telemetry import metrics, trace

log = logging.getLogger(__name__)

# How long a signal waits for the workload's pid to be known. After that, it ends the start itself.
PID_TIMEOUT = 5.0
# A workload that one of these signals has ended was stopped from outside. It has not failed.
_OUTSIDE_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGPIPE),
)


class State(Enum):
    STARTING = auto()  # The runtime and the steps bring the workload up.
    WARMING_UP = auto()  # A cold start runs, and is not ready yet.
    CHECKPOINTING = auto()  # Its first snapshot is being taken.
    RUNNING = auto()  # The workload runs on its own, while the rest of its memory arrives.
    ENDING = auto()  # Its processes are killed, and all that they used is removed.


class Supervisor:
    def __init__(
        self,
        request: Launch,
        *,
        entry: RegistryEntry,
        guard: Guard,
        output: Output,
        caller: Caller,
        opening: Opening | None,
        timeline: trace.Timeline,
        steps: Sequence[Step],
        runtime_named: Callable[[str], Runtime],
    ) -> None:
        self._settings, self._plan, self._began = request.settings, request.plan, request.began
        self._entry, self._caller, self._opening = entry, caller, opening
        self._guard, self._output = guard, output
        self._timeline, self._steps, self._runtime_named = timeline, steps, runtime_named
        # The likely runtime is loaded while the snapshot is opened. The snapshot may name another.
        self._runtime = runtime_named(self._plan.runtime)
        self._replica = Replica(
            self._plan,
            entry,
            Namespaces(guard.pid),
            guard.pid,
            output,
            logs=os.path.join(self._settings.state, "logs"),
            retry_deadline=self._settings.retry_deadline or retry.DEADLINE,
            span=trace.span,
            fail=self.fail,
        )
        self._watcher = ExitWatcher(self._replica, guard)
        self._recorder = Recorder(self._settings, self._replica)  # It records the working set.
        self._snapshot: Snapshot | None = None
        self._state = State.STARTING
        self._has_pid = threading.Event()
        self._failure_kind: type[SnapfsError] | None = None
        self._last_output = ""
        self._was_ready_at_exit = False
        self.is_announced = False  # Whether the caller has been told that the replica started.

    def run(self) -> int | None:
        """Start the replica, and return its exit status once nothing of it is left."""
        try:
            with explained():
                self._start()
                if self._plan.first_snapshot:
                    self._warm_up(self._plan.first_snapshot)
                else:
                    self._finish_start()
                self._keep_running()
        except Exception as error:
            if self.is_announced:
                self.fail(f"the supervisor failed: {error}")
                self._end()
                raise
            reason = self._entry.reason
            self._end()
            raise self._start_failure(error, reason) from error
        self._end()
        if self._entry.reason:
            raise SnapfsError(f"the replica was ended: {oom.with_way_out(self._entry.reason)}")
        return self._entry.status

    # STARTING

    def _start(self) -> None:
        """Return once the workload runs, every step is done, and clients can reach it."""
        replica, entry, plan = self._replica, self._entry, self._plan
        control.serve(replica.folder, self.handle)
        self._caller.listen(on_signal=self.signal, on_gone=self.stop)
        replica.oom.start()
        self._output.start()
        replica.cleanup.enter_context(metrics.exported(self._settings, "replica", replica.id))
        replica.phases["launch"] = time.monotonic() - self._began

        if self._opening:
            self._open_snapshot(self._opening)
        entry.runtime = self._runtime.name
        if plan.is_served and not plan.service:
            host, port = plan.env["SNAPFS_HOST"], plan.env["SNAPFS_PORT"]
            entry.ports = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}"]
        replica.save()

        with replica.phase("checks"):
            for step in self._steps:
                step.check(replica)
            if plan.is_restore and (process := replica.description.process):
                # The steps may start helpers, which must not take the workload's old pids.
                self._guard.skip_pids(process.last_pid)
            if plan.first_snapshot:
                readiness.refuse_early_answer(replica)
            for step in self._steps:
                step.begin(replica)

        if plan.is_restore:
            with self._runtime.preparing_restore(replica):
                if self._runtime.uses_criu:
                    self._stage_images()
            entry.pid = self._runtime.restore(replica)
        else:
            self._output.pass_input(close_if_detached=True)
            entry.pid = self._runtime.start(replica)
        self._has_pid.set()
        self._watcher.follow_workload()

        for step in reversed(self._steps):
            step.started(replica)
        for step in self._steps:
            step.admit(replica)
        self._runtime.admit(replica)
        if not plan.first_snapshot:
            readiness.await_check(replica, self._runtime, self._watcher.has_exited)
        if entry.reason:
            raise SnapfsError(entry.reason)

        self._state = State.WARMING_UP if plan.first_snapshot else State.RUNNING
        entry.state = "running"
        self._watcher.note_progress()
        replica.save()
        if plan.is_restore:
            # Input is passed on only now, so that a cold start after a failure gets all of it.
            self._output.pass_input(close_if_detached=False)

    def _open_snapshot(self, opening: Opening) -> None:
        self._snapshot = stages.use_snapshot(self._replica, opening, self._recorder)
        name = self._replica.description.runtime
        if self._plan.is_restore and name and name != self._runtime.name:
            self._runtime = self._runtime_named(name)

    def _stage_images(self) -> None:
        replica = self._replica
        with replica.phase("images"):
            memories = staging.stage(replica.source, replica.images, lazy=not self._plan.eager)
            self._guard.skip_pids(images.tree(replica.images).last_pid)
            filters.allow_speculation(replica.images)
            if not self._plan.eager:
                holder = DescriptorHolder(replica.inside)
                stages.start_pager(replica, memories, self._recorder, holder)
        for step in self._steps:
            step.staged(replica)

    def _finish_start(self) -> None:
        """Tell the caller of a start that takes no first snapshot."""
        summary = self._summary()
        self._recorder.store_after_check()
        if self._plan.detach and self._plan.ready:
            self._timeline.close()
        elif self._plan.detach:  # The first answer's faults are yet to come.
            self._timeline.save()
        self._announce(summary)
        if self._replica.pager and not self._recorder.is_recording:
            self._replica.pager.start_filling()
        self._watcher.start(on_filled=self._release_memory)

    # WARMING_UP and CHECKPOINTING

    def _warm_up(self, first: FirstSnapshot) -> None:
        """Wait until a cold start is ready, take its first snapshot, and tell the caller."""
        replica, is_ready = self._replica, False
        if self._plan.detach:
            self._timeline.save()
        if not first.is_awaited:
            self._announce(self._summary())
        self._watcher.start(on_filled=self._release_memory, on_exit=self._check_once_more)
        with self._failing_on_error():
            is_ready = readiness.await_warm_up(replica, self._runtime, first)
            if is_ready:
                self._checkpoint(first)
        for step in self._steps:
            with self._failing_on_error():
                step.after_warm_up(replica)
        if not self.is_announced:
            if self._entry.reason or not replica.is_running():
                self._judge_early_exit(is_ready)
            self._announce(self._summary())

    def _checkpoint(self, first: FirstSnapshot) -> None:
        """Take the first snapshot. If that fails, the workload runs on without one."""
        self._state = State.CHECKPOINTING
        replica, entry, ref = self._replica, self._entry, Ref.parse(first.ref)
        try:
            entry.notes.stored = stages.take_first_snapshot(
                self._settings, replica, self._runtime, self._steps, ref
            )
        except SnapfsError as error:
            if not entry.reason:  # A hook that fails ends the replica, with its own message.
                log.warning("no snapshot was stored: %s", error)
            return
        replica.save()

    def _judge_early_exit(self, was_ready: bool) -> None:
        """Raise unless a workload that exited before the caller was told counts as started.

        A job may be done before its snapshot is stored, and the caller of a foreground `run` gets
        the workload's own exit status. But a server that couldn't load has not started.
        """
        entry, plan, watcher = self._entry, self._plan, self._watcher
        watcher.wait()
        if not (was_ready or self._was_ready_at_exit) and self._may_blame_filter():
            raise FilteredExitError(
                f"the workload exited with status {entry.status} before snapfs saw it ready."
            )
        must_run = plan.detach or (plan.is_served and not self._replica.signalled)
        was_ready = was_ready and not watcher.left_behind  # A daemon may have passed the check.
        if not entry.reason and must_run and not was_ready:
            if killed := self._replica.oom.summary():
                self.fail(f"{killed} before it was ready (status {entry.status}). {oom.WAY_OUT}")
            elif watcher.left_behind:
                self.fail(watcher.left_behind)
            else:
                self.fail(f"it exited with status {entry.status} before it was ready.")
        if entry.reason:
            raise SnapfsError(entry.reason)

    def _check_once_more(self) -> None:
        """Find out whether a workload that has just failed became ready after the last try."""
        if self._state is State.WARMING_UP and self._may_blame_filter():
            self._was_ready_at_exit = readiness.passes_after_exit(self._replica, self._runtime)

    def _may_blame_filter(self) -> bool:
        """Tell whether a workload that has exited failed by itself, under snapfs's filter."""
        replica, entry = self._replica, self._entry
        if not self._plan.is_filtered or entry.reason or replica.signalled or replica.oom.summary():
            return False
        if self._plan.is_served and entry.status == os.EX_CONFIG:  # The server knows the cause.
            return False
        return entry.status not in (None, 0, *(128 + number for number in _OUTSIDE_SIGNALS))

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        """End the replica on an error, before a later step can let clients in."""
        try:
            with explained():
                yield
        except Exception as error:
            log.debug("where it happened:", exc_info=True)
            is_expected = isinstance(error, SnapfsError)
            self.fail(str(error) if is_expected else f"the snapshot failed: {error!r}")

    # RUNNING

    def _keep_running(self) -> None:
        """Return once the workload has exited."""
        self._state = State.RUNNING
        self._recorder.store_after_first_work(self._watcher.ends_within)
        self._watcher.wait()
        if not self._entry.reason:
            self._recorder.finish()

    def _release_memory(self) -> None:
        """Give back what only the start and the fill needed."""
        if self._plan.detach:
            with suppress(OSError):  # A full disk is no reason to end a replica.
                self._timeline.close()
        if self._snapshot:
            self._snapshot.reader.fetcher.trim()
        syscalls.trim_heap()

    # ENDING

    def _end(self) -> None:
        """Kill every process first, and only then take away what they were using."""
        self._state = State.ENDING
        replica, entry = self._replica, self._entry
        self._watcher.close()
        logging_failure(replica.inside.reap)
        self._guard.close()
        self._output.close()
        logging_failure(replica.cleanup.close)
        if self._watcher.left_behind not in (None, entry.reason):
            log.warning("%s", self._watcher.left_behind)
        clean(entry, self._runtime, self._steps)
        registry.remove_folder(replica.images)
        self._last_output = self._output.log.tail()
        entry.state = "failed" if entry.reason else "exited"
        if entry.reason:
            self._output.log.write(f"snapfs: the replica was ended: {entry.reason}\n")
        logging_failure(replica.save)
        if self._snapshot:
            self._snapshot.reader.close()

    def _start_failure(self, error: Exception, reason: str | None) -> Exception:
        """Return the error for the caller, from what `run` caught and what the replica noted.

        A noted reason comes first: once the replica was killed for it, everything else fails too.
        """
        if not reason and (killed := self._replica.oom.summary()):
            reason = f"{killed} while it was starting. {oom.WAY_OUT}\nThe start failed: {error}"
        if not reason and isinstance(error, FilteredExitError):
            # The caller starts it again. If the filter is not to blame, the output comes again too.
            if self._plan.detach and self._last_output:
                log.info("its last output under the filter:\n%s", self._last_output)
            return error
        if not reason and not isinstance(error, SnapfsError):
            return error
        kind = type(error) if isinstance(error, SnapfsError) else SnapfsError
        if kind is FilteredExitError:  # It has been stopped since, so it must not start again.
            kind = SnapfsError
        if kind is SnapfsError and self._snapshot and self._snapshot.is_damaged:
            kind = CorruptError
        if self._plan.is_restore and self._replica.oom.has_hit_limit():
            kind = UsageError  # A cold start would meet the same limit.
        text = f"the replica was ended: {oom.with_way_out(reason)}" if reason else str(error)
        if self._plan.detach and self._last_output:  # In the foreground, the caller has seen it.
            text += f"\nIts last output:\n{self._last_output}"
        return (self._failure_kind or kind)(text)

    # What the caller is told.

    def _summary(self) -> Started:
        entry = self._entry
        return Started(
            replica=entry.replica,
            pid=entry.pid,
            restored=entry.restored,
            ref=entry.ref,
            id=entry.snapshot,
            supervisor_pid=os.getpid(),
            seconds=round(time.monotonic() - self._began, 4),
            phases={name: round(took, 4) for name, took in self._replica.phases.items()},
            fetched_bytes=trace.counters()["fetched_bytes"],
            status=None,
        )

    def _announce(self, summary: Started) -> None:
        self.is_announced = True
        self._caller.send(Announcement(summary, self._entry.notes.stored))

    # What other threads may ask for, in any state.

    def handle(self, request: ControlRequest) -> None:
        """Carry out a request from the control socket."""
        match request.request:
            case "stop":
                grace = request.arguments.grace
                self.stop(STOP_GRACE if grace is None else grace)
            case "fill":
                self._fill()
            case "record":
                self._recorder.store()
            case _:
                raise SnapfsError(f"replica {self._entry.replica} is no service.")

    def signal(self, number: int) -> None:
        self._replica.signalled = True
        # The workload may be running, and have set its handlers, before its pid is known here.
        if not self._has_pid.wait(PID_TIMEOUT):
            self.fail("it was interrupted while it was starting")
        if self._entry.pid and self._entry.status is None:
            with suppress(ProcessLookupError):
                self._runtime.signal(self._replica, number)

    def stop(self, grace: float = STOP_GRACE) -> None:
        """Ask the workload to end, and have it killed if it hasn't after `grace` seconds."""
        if self._state is State.STARTING:
            self.fail("it was stopped while it was starting", StoppedError)
        elif self._state is not State.ENDING:
            self._watcher.kill_after(grace)
            self.signal(signal.SIGTERM if grace else signal.SIGKILL)

    def fail(self, reason: str, kind: type[SnapfsError] | None = None) -> None:
        """End the replica at once. Only the first reason is reported."""
        if not self._entry.reason:
            self._entry.reason, self._failure_kind = reason, kind
        self._watcher.kill()
        if self._opening:
            self._opening.cancel()

    def _fill(self) -> None:
        """Return once every page is in place. CRIU would leave the others out of a dump."""
        replica = self._replica
        if self._state is State.STARTING:
            raise SnapfsError(f"replica {replica.id} is still starting. Try again once it runs.")
        self._recorder.store_or_warn()  # After a fill, no access to memory can be recorded.
        if replica.pager:
            replica.pager.finish()
        if self._entry.reason:
            raise SnapfsError(f"replica {replica.id} was ended: {self._entry.reason}")
