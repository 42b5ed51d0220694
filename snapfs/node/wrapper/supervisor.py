"""The process of a container's supervisor. It is a descendant of the engine, like the container.

As in `replicas.main`, the guard is cloned while there is only one thread, and the snapshot's first
request is sent before the other modules are imported.
"""

import gc
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from snapfs import protocol, tuning
from snapfs.node.wrapper import history, log
from snapfs.node.wrapper.messages import RUNTIME, Assignment, Verdict
from snapfs.replicas.messages import Hello
from snapfs.restore import registry
from snapfs.restore.linux import deadlines, processes, syscalls
from snapfs.restore.linux.containerguard import ContainerGuard
from snapfs.restore.plan import Plan
from snapfs.restore.registry import RegistryEntry


def restore(job: Assignment, fds: list[int]) -> None:
    """`fds` are the socket to `create`, the journal of volumes, and the container's streams."""
    channel, journal, streams = socket.socket(fileno=fds[0]), fds[1], fds[2:]
    channel.sendall(protocol.encode(Hello(os.getpid())))
    tuning.for_serving()
    log.configure(job.settings, streams[2])
    guard = ContainerGuard(streams[2])
    plan = Plan(
        ref=str(job.fit.ref),
        cwd="/",
        inherited_env={},
        env=job.fit.services | job.fit.own,
        recording="if missing",
    )
    try:
        with _registered(job, plan) as entry:
            from snapfs.replicas.opening import Opening

            opening = Opening(job.settings, plan, plan.ref)
            deadlines.start_heartbeat()
            from snapfs.node.wrapper.restoring import Restoring

            restoring = Restoring(job, plan, entry, guard, streams, journal)
            gc.enable()
            verdict = restoring.run(opening, channel)
    except Exception as error:
        verdict = Verdict("snapfs", str(error))
    if verdict:
        with suppress(OSError):
            channel.sendall(protocol.encode(verdict))


def cold(job: Assignment, fds: list[int]) -> None:
    """`fds` are a pidfd of the container's first process, and the container's three streams."""
    pidfd, *streams = fds
    log.configure(job.settings, streams[2])
    pipes = [os.fstat(fd).st_ino for fd in streams]
    log.release(*streams[:2])

    def release_on_exit() -> None:
        syscalls.readable([pidfd])
        log.release(streams[2])

    threading.Thread(target=release_on_exit, name="exit", daemon=True).start()
    gc.enable()
    options = job.options
    plan = Plan(
        ref=str(job.fit.ref),
        cwd="/",
        inherited_env={},
        command=[],
        ready=options.ready,
        ready_timeout=options.ready_timeout,
    )
    try:
        history.forget_old(job.settings)
        with _registered(job, plan) as entry:
            from snapfs.node.wrapper.cold import WarmingUp

            WarmingUp(job, plan, entry, pidfd, streams, pipes).run()
    except Exception as error:
        log.not_stored(job.settings, f"no snapshot was stored: snapfs failed: {error!r}.")


@contextmanager
def _registered(job: Assignment, plan: Plan) -> Iterator[RegistryEntry]:
    """Give the supervisor a folder. It is apart from those of replicas, which `stop` may end."""
    os.chdir("/")
    state = os.path.join(job.settings.state, "containers")
    entry = registry.create(state, plan.ref, job.settings.store, RUNTIME, plan.is_restore)
    try:
        yield entry
    finally:
        registry.remove(entry)
        _remove_abandoned(state)


def _remove_abandoned(state: str) -> None:
    """Remove what killed supervisors have left, unless their container still needs it."""
    registry.remove_unreadable(state)
    for entry in registry.every(state):
        if entry.is_alive(entry.supervisor):
            continue
        if (holder := entry.notes.holder) and entry.is_alive(holder):
            if entry.pid and processes.started(entry.pid) is not None:
                continue  # Without the holder, its missing pages would read as zeros.
            os.kill(holder[0], signal.SIGKILL)
        registry.remove(entry)
