"""The supervisor's process: it sets up what belongs to a whole process, and runs a `Supervisor`.

The order here is chosen for speed. The guard must be cloned while there is only one thread, so it
comes first. Then the snapshot's first request is sent, and all other modules are imported while
that request is under way.
"""

import gc
import logging
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from snapfs import tuning
from snapfs.replicas.caller import Caller
from snapfs.replicas.failures import explained
from snapfs.replicas.messages import Ended, Hello, Launch, Registered
from snapfs.restore import registry
from snapfs.restore.linux import deadlines, processes
from snapfs.restore.linux.guard import Guard
from snapfs.restore.output import Output, Terminal
from snapfs.telemetry import logs, trace

if TYPE_CHECKING:
    from snapfs.restore.step import Step


def supervise(request: Launch, fds: list[int], outer_steps: "Sequence[Step]" = ()) -> None:
    """Run one replica, and tell the caller how it ended.

    `fds` are the socket to the caller and, in the foreground, the caller's three streams.
    `outer_steps` come before the usual steps.
    """
    gc.disable()  # Garbage collection during imports frees nothing and delays the start.
    tuning.for_serving()
    caller = Caller(fds[0])
    caller.send(Hello(os.getpid()))
    terminal = None if request.plan.detach else Terminal(request.caller_pid, *fds[1:])
    try:
        with explained():
            ended = Ended(status=_run(request, caller, terminal, outer_steps))
    except Exception as error:
        ended = Ended.after(error, "the supervisor")
    caller.send(ended)


def _run(
    request: Launch, caller: Caller, terminal: Terminal | None, outer_steps: "Sequence[Step]"
) -> int | None:
    settings, plan = request.settings, request.plan
    os.chdir(plan.cwd)  # The guard inherits it, and so does all that starts inside the replica.
    entry = registry.create(
        settings.state,
        plan.ref,
        settings.store,
        plan.runtime,
        plan.is_restore,
        service=plan.service,
    )
    caller.send(Registered(entry.folder))
    supervisor = None
    try:
        with ExitStack() as stack:
            timeline = stack.enter_context(trace.Timeline(plan.trace))
            output = Output(entry.log_folder, terminal)
            os.dup2(output.log.fd, 2)
            logs.configure(settings, timestamps=True)
            if plan.service:  # The service writes the lines that it is sent to the same log.
                logging.getLogger().handlers.clear()
            logging.getLogger().addHandler(caller)
            with trace.span("phase", "namespaces"):
                note_loss = partial(registry.note_lost_supervisor, entry.folder)
                guard = Guard(settings.state, plan.netns, output.log.fd, note_loss)
            stack.callback(guard.close)
            entry.guard = processes.identify(guard.pid)
            opening = None
            if plan.source:
                from snapfs.replicas.opening import Opening

                opening = Opening(settings, plan, plan.source)
            deadlines.start_heartbeat()  # The store and hooks may be silent for a long time.
            with trace.span("phase", "imports"):
                from snapfs.replicas import components
                from snapfs.replicas.supervisor import Supervisor

                steps = components.steps(settings, is_first_snapshot=bool(plan.first_snapshot))
                supervisor = Supervisor(
                    request,
                    entry=entry,
                    guard=guard,
                    output=output,
                    caller=caller,
                    opening=opening,
                    timeline=timeline,
                    steps=[*outer_steps, *steps],
                    runtime_named=partial(components.runtime, settings),
                )
            gc.enable()
            stop = supervisor.stop
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(number, lambda *_: stop())
            return supervisor.run()
    finally:
        # A detached replica keeps its entry, because `ps` and `logs` alone can report its end.
        if plan.service or not (plan.detach and supervisor and supervisor.is_announced):
            registry.remove(entry)
