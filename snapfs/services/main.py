"""The service's process: it sets up what belongs to a whole process, and runs a `Service`."""

import asyncio
import logging
import os
import resource
import socket
import sys
from contextlib import suppress
from importlib import import_module

from msgspec.structs import replace

from snapfs import tuning
from snapfs.errors import SnapfsError
from snapfs.replicas.caller import Caller
from snapfs.replicas.failures import explained
from snapfs.replicas.messages import Ended, Hello, Launch, Registered
from snapfs.restore import registry
from snapfs.restore.linux import syscalls
from snapfs.restore.log import Log, paths
from snapfs.restore.registry import RegistryEntry
from snapfs.services.options import Port, ServiceOptions
from snapfs.services.pool import ReplicaPool
from snapfs.services.proxy import Proxy
from snapfs.services.service import Service
from snapfs.services.starter import Start
from snapfs.telemetry import logs
from snapfs.warm.recipe import Recipe

# Descriptors that connections may not take: for the service itself, and for each replica.
SPARE_FILES, FILES_PER_REPLICA = 64, 4
PRELOADED = (
    "snapfs.replicas.components",
    "snapfs.replicas.supervisor",
    "snapfs.restore.ready",
    "snapfs.restore.runtimes.process",
    "snapfs.restore.steps.files.edits",
    "snapfs.restore.steps.files.folders",
    "snapfs.restore.steps.files.own",
    "snapfs.restore.steps.reseed.source",
    "snapfs.store.directory",
    "snapfs.store.s3",
)


class ServiceLaunch(Launch, kw_only=True):
    recipe: Recipe
    options: ServiceOptions
    ports: list[Port]
    earlier_folder: str | None  # That of the last service with this name.


def main(request: ServiceLaunch, fds: list[int]) -> None:
    """`fds` are as for a supervisor, then the listeners, and any channel to the version before."""
    tuning.for_any_process()
    caller = Caller(fds[0])
    caller.send(Hello(os.getpid()))
    try:
        with explained():
            entry = _register(request)
            caller.send(Registered(entry.folder))
            _open_log(request, entry, caller)
            _preload()
            ended = Ended(status=asyncio.run(_run(request, entry, caller, fds[1:])))
    except Exception as error:
        ended = Ended.after(error, "the service")
    caller.send(ended)


def _register(request: ServiceLaunch) -> RegistryEntry:
    settings, plan = request.settings, request.plan
    return registry.create(
        settings.state,
        plan.ref,
        settings.store,
        plan.runtime,
        restored=False,
        name=request.options.name,
        replicas=request.options.replicas,
        ports=list(map(str, request.ports)),
        cleaned=True,  # All that needs cleaning up belongs to its replicas.
    )


def _open_log(request: ServiceLaunch, entry: RegistryEntry, caller: Caller) -> None:
    if request.earlier_folder:  # A rollback must not take away the log of what went wrong.
        with suppress(OSError):
            os.link(paths(request.earlier_folder)[1], paths(entry.folder)[0])
    log = Log(entry.folder)
    os.dup2(log.fd, 2)
    sys.stderr = log
    logs.configure(request.settings, timestamps=True)
    logging.getLogger().addHandler(caller)


def _preload() -> None:
    """Import what every supervisor needs, so that its fork finds that loaded."""
    for name in PRELOADED:
        import_module(name)


async def _run(
    request: ServiceLaunch, entry: RegistryEntry, caller: Caller, fds: list[int]
) -> int | None:
    plan, ports = request.plan, request.ports
    streams, fds = ([], fds) if plan.detach else (fds[1:3], fds[3:])
    sockets = [socket.socket(fileno=fd) for fd in fds]
    _, most = file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    syscalls.allow_most_files()
    start = Start(
        settings=request.settings,
        plan=replace(plan, service=entry.replica),
        recipe=request.recipe,
        known=None,
        file_limits=file_limits,
    )
    pool = ReplicaPool(request.options, start, entry, streams)
    capacity = (most - SPARE_FILES - FILES_PER_REPLICA * request.options.replicas) // 2
    proxy = Proxy(pool, sockets[: len(ports)], ports, max(capacity, 1))
    service = Service(request.settings, entry, caller, pool, proxy)
    try:
        await service.run(request.began, next(iter(sockets[len(ports) :]), None))
    finally:
        # A detached service keeps its entry, because `ps` and `logs` alone can report its end.
        if plan.detach and service.is_announced and not pool.is_retired:
            entry.state = "failed" if entry.reason else "exited"
            with suppress(OSError):
                registry.save(entry)
        else:
            registry.remove(entry)
    if entry.reason:
        raise SnapfsError(entry.reason)
    return 0 if pool.is_retired else entry.status or 0
