"""The life of one replica: start it, watch it, and leave nothing behind.

However it ends, the order is the same: kill every process, then take away what they stood on.
"""

import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from snapfs.restore import records
from snapfs.restore.errors import RestoreError, StalledError
from snapfs.restore.linux import guard, oom, processes, syscalls
from snapfs.restore.plan import STOP_GRACE
from snapfs.restore.records import Record
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.runtimes import strays
from snapfs.restore.step import Step

log = logging.getLogger(__name__)

# How often the guard is looked at, and the fill's progress noted for `ps`.
TICK = 0.2
# How long a signal waits for a workload to take it. Past this, the start itself is what is ended.
PID_PATIENCE = 5.0

STOPPED_EARLY = "it was stopped while it was starting"


class Supervisor:
    def __init__(self, replica: Replica, steps: Sequence[Step]) -> None:
        self.replica = replica
        self._steps = steps
        self._runtime: Runtime | None = None
        self._exit: int = replica.guard.fileno()  # Readable once the workload has ended.
        self._kill_at: float | None = None
        self._has_pid = threading.Event()
        self._inner_pid = 0

    def start(self, runtime: Runtime) -> None:
        """Return once the workload runs, every step is done, and the plan's check has passed."""
        replica, record = self.replica, self.replica.record
        self._runtime = runtime
        record["runtime"] = runtime.name
        replica.save()
        with replica.phase("checks"):
            for step in self._steps:
                step.check(replica)
            if replica.restoring:
                replica.guard.skip_pids(replica.description.get("process", {}).get("last_pid", 0))
            for step in self._steps:
                step.begin(replica)
        record["pid"] = runtime.restore(replica) if replica.restoring else runtime.start(replica)
        self._has_pid.set()
        if replica.child:
            self._exit = syscalls.pidfd_open(replica.child.pid)
        self._inner_pid = replica.inside.inner_pid(record["pid"])
        replica.oom.add(self._inner_pid)
        replica.guard.watch(0 if replica.child else self._inner_pid)
        for step in reversed(self._steps):
            step.started(replica)
        for let_in in replica.on_admitted:
            let_in()
        if replica.plan.ready:
            self._await_ready(runtime, replica.plan.ready)
        if record["reason"]:
            raise RestoreError(record["reason"])
        record["state"], record["started"] = "running", time.time()
        self._note_progress()
        replica.save()

    def watch(self, filled: Callable[[], None]) -> None:
        """Return once the workload has ended. `filled` is called once all memory is in place."""
        replica, filling = self.replica, True
        records.remove_folder(replica.images)
        while not self._ended(TICK):
            if self._kill_at is not None and time.monotonic() >= self._kill_at:
                self.signal(signal.SIGKILL)
            if filling:
                filling = replica.pager is not None and not replica.pager.done.is_set()
                if self._note_progress():
                    with suppress(OSError):  # A full disk is no reason to end a replica.
                        replica.save()
                if not filling:
                    filled()

    def signal(self, number: int) -> None:
        self.replica.signalled = True
        # The workload may be running, and have set its handlers, before its pid is known here.
        if not self._has_pid.wait(PID_PATIENCE):
            self.replica.fail("it was interrupted while it was starting")
        if self._runtime and self.replica.record["pid"] and self.replica.record["status"] is None:
            with suppress(ProcessLookupError):
                self._runtime.signal(self.replica, number)

    def stop(self, grace: float = STOP_GRACE) -> None:
        """Ask the workload to end, and have it killed if it hasn't after `grace` seconds."""
        if self.replica.record["state"] == "starting":
            self.replica.fail(STOPPED_EARLY)
            return
        self._kill_at = min(time.monotonic() + grace, self._kill_at or float("inf"))
        self.signal(signal.SIGTERM if grace else signal.SIGKILL)

    def fill(self) -> None:
        """Return once every page is in place. CRIU would leave the others out of a dump."""
        replica = self.replica
        if replica.record["state"] != "running":
            raise RestoreError(f"replica {replica.id} is still starting. Try again once it runs.")
        if replica.pager:
            replica.pager.finish()
        if replica.record["reason"]:
            raise RestoreError(f"replica {replica.id} was ended: {replica.record['reason']}")

    def end(self) -> None:
        replica, record = self.replica, self.replica.record
        replica.oom.close()
        if record["status"] == 0 and not replica.signalled:
            replica.left_behind = strays.left_behind(record)
        replica.guard.kill()
        if replica.pager:
            replica.pager.close()
        _logging_failure(replica.inside.reap)
        replica.guard.close()
        replica.output.close()
        _logging_failure(replica.cleanup.close)
        if replica.left_behind and replica.left_behind not in (record["reason"] or ""):
            log.warning("%s", replica.left_behind)
        clean(record, self._runtime, self._steps)
        records.remove_folder(replica.images)
        record["state"] = "failed" if record["reason"] else "exited"
        if record["reason"]:
            replica.output.write_log(
                f"snapfs: the replica was ended: {record['reason']}\n".encode()
            )
        _logging_failure(replica.save)

    def _await_ready(self, runtime: Runtime, text: str) -> None:
        from snapfs.restore import ready

        def watch() -> None:
            if self._ended(0):
                status = replica.record["status"]
                raise RestoreError(f"the workload exited with status {status} before it was ready.")

        replica, check = self.replica, ready.parse(text)
        if check.command:
            check = check._replace(command=runtime.probe(replica, check.command))
        with replica.phase("ready"):
            ready.wait(check, replica.inside, replica.plan.ready_timeout, watch)

    def _ended(self, timeout: float) -> bool:
        replica, record = self.replica, self.replica.record
        code = None
        if syscalls.readable([self._exit], timeout):
            code = replica.child.wait() if replica.child else replica.guard.status()
        elif not replica.child and processes.started(record["pid"]) is None:
            try:
                replica.guard.await_message()  # Only the guard can tell the exit status.
            except StalledError as error:
                replica.fail(str(error))
                return True
            code = replica.guard.status()
        if not replica.guard.alive:
            cause = f" {oom.FOR_MEMORY}" if self._ran_out_of_memory(oom.GUARD) else ""
            record["reason"] = record["reason"] or guard.KILLED + cause
            return True
        if code == -signal.SIGKILL and replica.killed_for:
            code = -replica.killed_for
        elif code == -signal.SIGKILL:
            record["oom"]["fatal"] = self._ran_out_of_memory(self._inner_pid)
        if code is not None:
            record["status"] = code if code >= 0 else 128 - code
        return code is not None

    def _ran_out_of_memory(self, inner_pid: int) -> bool:
        self.replica.oom.look()
        return inner_pid in self.replica.oom.victims

    def _note_progress(self) -> bool:
        record, pager = self.replica.record, self.replica.pager
        if pager is None:
            return False
        before = record["filled_bytes"]
        record["filled_bytes"], record["lazy_bytes"] = pager.filled_bytes, pager.lazy_bytes
        return record["filled_bytes"] != before


def clean(record: Record, runtime: Runtime | None, steps: Sequence[Step]) -> None:
    """Let the runtime and every step clean up after a replica whose processes are gone."""
    if runtime:
        _logging_failure(lambda: runtime.clean(record))
    for step in reversed(steps):
        _logging_failure(partial(step.stopped, record))
    record["cleaned"] = True


def _logging_failure(action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        log.warning("while cleaning up: %s", error)
