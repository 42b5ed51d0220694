"""The supervisor's process, from its first instruction to its last.

The order at the start is for speed. The guard must be made while there is one thread, so it comes
first. Then the first request leaves, and all else is loaded while that is under way.
"""

import gc
import logging
import os
import signal
import sys
from contextlib import ExitStack, closing, suppress
from typing import NoReturn

from snapfs import tuning
from snapfs.errors import SnapfsError
from snapfs.replicas.caller import Caller
from snapfs.replicas.failures import explained
from snapfs.restore import records
from snapfs.restore.linux import deadlines, oom, processes
from snapfs.restore.linux.guard import Guard
from snapfs.restore.output import Output, Terminal
from snapfs.restore.plan import Plan
from snapfs.settings import Settings
from snapfs.telemetry import logs, trace

log = logging.getLogger(__name__)


def main(settings: Settings, plan: Plan, began: float, caller_pid: int, fds: list[int]) -> NoReturn:
    """Supervise a replica. `fds` are the caller's socket and, in the foreground, its streams."""
    os.setsid()
    if os.fork():
        os._exit(0)
    try:
        _leave_caller(fds)
        caller = Caller(fds[0])
        terminal = None if plan.detach else Terminal(caller_pid, *fds[1:])
        try:
            with explained():
                caller.send(status=_run(settings, plan, began, caller, terminal))
        except SnapfsError as error:
            log.debug("where it happened:", exc_info=True)
            caller.fail(error)
        except Exception as error:
            log.debug("where it happened:", exc_info=True)
            caller.fail(
                SnapfsError(f"the supervisor failed: {error!r}. `--log-level debug` shows where.")
            )
    finally:
        os._exit(0)


def _run(
    settings: Settings, plan: Plan, began: float, caller: Caller, terminal: Terminal | None
) -> int | None:
    restoring = plan.command is None
    caller.send(supervisor=os.getpid())
    record = records.create(settings.state, plan.ref, settings.store, plan.runtime, restoring)
    caller.send(folder=record["folder"])
    try:
        with ExitStack() as tracing:
            save_trace = tracing.enter_context(trace.timeline(plan.trace))
            output = Output(record["folder"])
            _log_to(settings, output, caller)
            with trace.span("phase", "namespaces"):
                guard = Guard(settings.state, record["folder"], plan.netns, output.log)
            record["guard"] = processes.identify(guard.pid)
            with closing(guard):
                opening = None
                if plan.source:
                    from snapfs.replicas.opening import Opening

                    opening = Opening(settings, plan, plan.source)
                deadlines.start_heartbeat()  # The store and hooks may be silent for long.
                with trace.span("phase", "imports"):
                    from snapfs.replicas.life import Life

                    life = Life(settings, plan, record, guard, output, caller, opening)
                gc.enable()
                life.live(terminal, began, save_trace, tracing.close)
    finally:
        # Only a detached replica has an end that nobody has been told of.
        if terminal or "started" not in record:
            records.remove(record)
    if record["reason"]:
        raise SnapfsError(f"the replica was ended: {oom.with_way_out(record['reason'])}")
    return record["status"]


def _leave_caller(fds: list[int]) -> None:
    """Drop what the caller has passed on: whoever reads its output waits for every copy."""
    gc.disable()  # Until the modules are loaded, there is only time to lose.
    gc.freeze()
    tuning.for_serving()
    null = os.open(os.devnull, os.O_RDWR)
    # Replaced rather than closed, since objects of the caller's still know these numbers.
    for fd in {0, 1, 2, *map(int, os.listdir("/proc/self/fd"))} - {null, *fds}:
        os.dup2(null, fd, inheritable=fd < 3)
    for fd in fds:
        os.set_inheritable(fd, False)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    trace.listeners.clear()


def _log_to(settings: Settings, output: Output, caller: Caller) -> None:
    os.dup2(output.log, 2)
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    logs.configure(settings, timestamps=True)
    logging.getLogger().addHandler(caller)
