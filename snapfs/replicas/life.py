"""A replica's life, with all that `restore` can't know: its snapshot, its store and its caller."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from snapfs import pins
from snapfs.errors import SnapfsError
from snapfs.replicas import parts
from snapfs.replicas.caller import Caller
from snapfs.replicas.failures import explained
from snapfs.restore import control
from snapfs.restore.linux import oom, syscalls
from snapfs.restore.linux.guard import Guard
from snapfs.restore.output import Output, Terminal
from snapfs.restore.plan import STOP_GRACE, Plan
from snapfs.restore.records import Record
from snapfs.restore.replica import Replica
from snapfs.restore.supervisor import TICK, Supervisor
from snapfs.results import Started
from snapfs.settings import Settings
from snapfs.store import retry
from snapfs.telemetry import metrics, trace

if TYPE_CHECKING:
    from snapfs.format.head import Head
    from snapfs.reader import Snapshot
    from snapfs.replicas.opening import Opening
    from snapfs.warm.step import WarmStep

log = logging.getLogger(__name__)


class Life:
    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        record: Record,
        guard: Guard,
        output: Output,
        caller: Caller,
        opening: "Opening | None",
    ) -> None:
        self._settings, self._caller, self._opening = settings, caller, opening
        logs = os.path.join(settings.state, "logs")
        self._replica = Replica(plan, record, guard, output, logs, trace.span)
        self._replica.retry_deadline = settings.retry_deadline or retry.DEADLINE
        steps = parts.steps(settings)
        self._warm: WarmStep | None = None
        if order := plan.options.get("warm"):
            from snapfs.warm import step

            steps.insert(0, warm := step.WarmStep(settings, order))
            self._warm = warm
        self._supervisor = Supervisor(self._replica, steps)
        # The likely one, loaded while the snapshot that names the right one is on its way.
        self._runtime = parts.runtime(plan.runtime, settings)
        self._snapshot: Snapshot | None = None
        self._recording = threading.Lock()

    def live(
        self,
        terminal: Terminal | None,
        began: float,
        save_trace: Callable[[], None],
        end_trace: Callable[[], None],
    ) -> None:
        """Start the replica, tell the caller, and return once nothing of it runs any more."""
        replica, supervisor, record = self._replica, self._supervisor, self._replica.record
        if self._opening:
            replica.on_failure.append(self._opening.cancel)
        self._take_requests()
        replica.oom.start()
        replica.output.start(terminal)
        try:
            with explained():
                replica.cleanup.enter_context(
                    metrics.exported(self._settings, "replica", replica.id)
                )
                replica.phases["launch"] = time.monotonic() - began
                self._start(terminal)
                started = self._started(time.monotonic() - began)
                if replica.plan.ready and replica.plan.record_missing:
                    self._finish_recording()  # Nobody asked for it, so it may fail.
                elif replica.plan.ready:
                    self._store_working_set()
        except Exception as error:
            reason = record["reason"]
            supervisor.end()
            if not reason and (killed := oom.summary(record["oom"])):
                reason = f"{killed} while it was starting. {oom.WAY_OUT}\nThe start failed: {error}"
            raise _start_failure(
                error, reason, "" if terminal else replica.output.tail()
            ) from error
        try:
            if replica.plan.detach:  # Without a check, its faults are yet to come.
                (end_trace if replica.plan.ready else save_trace)()
            if self._warm:
                self._warm.go_on(replica, self._runtime, lambda: self._announce(began))
            else:
                self._caller.send(started=started, record=record)
            if replica.pager and not replica.plan.record:
                replica.pager.start_filling()
            supervisor.watch(lambda: self._filled(end_trace if replica.plan.detach else None))
            if not record["reason"]:
                self._finish_recording()
        finally:
            supervisor.end()
            if self._snapshot:
                self._snapshot.reader.close()

    def _take_requests(self) -> None:
        supervisor = self._supervisor
        self._replica.requests.update(
            stop=supervisor.stop, fill=self._fill, record=self._store_working_set
        )
        control.serve(self._replica.folder, self._replica.requests)
        self._caller.listen(supervisor.signal, supervisor.stop)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: supervisor.stop())

    def _start(self, terminal: Terminal | None) -> None:
        replica, record = self._replica, self._replica.record
        if self._opening:
            start = time.monotonic()
            replica.source = self._snapshot = snapshot = self._opening.wait()
            replica.phases["open"] = time.monotonic() - start
            replica.cleanup.enter_context(pins.renewing(snapshot.reader.store, self._heads))
            replica.plan = replica.plan._replace(record=snapshot.recording)
            record["snapshot"], record["description"] = snapshot.id, snapshot.description
        if not replica.restoring:
            replica.output.feed(terminal, end=True)
        elif (name := replica.description["runtime"]) != self._runtime.name:
            self._runtime = parts.runtime(name, self._settings)
        self._supervisor.start(self._runtime)
        if replica.restoring:  # Only now, so that a cold start after a failure gets all of it.
            replica.output.feed(terminal, end=False)

    def _announce(self, began: float) -> None:
        started = self._started(time.monotonic() - began)
        self._caller.send(started=started, record=self._replica.record)

    def _heads(self) -> list["Head"]:
        return [self._snapshot.head] if self._snapshot else []

    def _started(self, seconds: float) -> Started:
        record = self._replica.record
        return Started(
            replica=record["replica"],
            pid=record["pid"],
            restored=record["restored"],
            ref=record["ref"],
            id=record["snapshot"],
            supervisor_pid=os.getpid(),
            seconds=round(seconds, 4),
            phases={name: round(took, 4) for name, took in self._replica.phases.items()},
            fetched_bytes=trace.counters()["fetched_bytes"],
            status=None,
        )

    def _fill(self) -> None:
        self._store_working_set_at_end()  # A fill hides all later touches.
        self._supervisor.fill()

    def _filled(self, end_trace: Callable[[], None] | None) -> None:
        if end_trace:
            with suppress(OSError):  # A full disk is no reason to end a replica.
                end_trace()
        if self._snapshot:
            self._snapshot.reader.fetcher.trim()
        syscalls.trim_heap()

    def _store_working_set(self) -> None:
        """End the recording, if there is one, and let the fill begin."""
        with self._recording:
            if not (self._snapshot and self._snapshot.touched is not None):
                return
            from snapfs.publish import workset

            try:
                if self._warm is None or self._warm.has_worked:
                    workset.save(self._settings, self._snapshot)
            finally:
                self._snapshot.touched, self._snapshot.recording = None, False
                if self._replica.pager:
                    self._replica.pager.start_filling()

    def _finish_recording(self) -> None:
        """A store that is down must not keep a replica that was told to end."""
        storing = threading.Thread(target=self._store_working_set_at_end, daemon=True)
        storing.start()
        while storing.is_alive() and not self._replica.signalled:
            storing.join(TICK)
        storing.join(STOP_GRACE)
        if storing.is_alive():
            log.warning("the working set was not stored: the store took too long.")

    def _store_working_set_at_end(self) -> None:
        try:
            self._store_working_set()
        except SnapfsError as error:
            log.warning("the working set was not stored: %s", error)


def _start_failure(error: Exception, reason: str | None, output: str) -> Exception:
    """A reason comes first: once the replica was killed for it, all else fails too."""
    if not reason and not (output and isinstance(error, SnapfsError)):
        return error
    kind = type(error) if isinstance(error, SnapfsError) else SnapfsError
    text = f"the replica was ended: {oom.with_way_out(reason)}" if reason else str(error)
    with suppress(ValueError):
        output = output[: output.rindex("snapfs: the replica was ended")].rstrip()
    return kind(text + (f"\nIts last output:\n{output}" if output else ""))
