"""The caller's side of a service's start: get its name and its sockets, and launch its process."""

import fcntl
import logging
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from snapfs.crypto.secrets import obtain_key
from snapfs.errors import SnapfsError
from snapfs.replicas import control
from snapfs.replicas.failures import explained, require_root
from snapfs.replicas.launch import launch_with
from snapfs.replicas.stop import ends_within, stop
from snapfs.restore import registry
from snapfs.restore.registry import RegistryEntry
from snapfs.results import Running
from snapfs.services import handover, listeners, main
from snapfs.services.options import Port, ServiceOptions
from snapfs.settings import Settings
from snapfs.warm.recipe import Recipe
from snapfs.warm.start import plan_of

log = logging.getLogger(__name__)

# A detached start waits this many seconds for the version before to end, which is usually enough.
END_TIMEOUT = 5.0


def start(
    settings: Settings,
    recipe: Recipe,
    options: ServiceOptions,
    ports: Sequence[Port],
    inherited: Sequence[int],
    trace_path: str | None,
    on_ready: Callable[[Running], None] | None,
) -> Running:
    """Do as `warm.start.start`. The sockets in `inherited` take the place of those in `ports`."""
    require_root("starting a service")
    obtain_key(settings)
    with explained(), ExitStack() as stack:
        named = _claim(settings, options.name, stack) if options.name else []
        old = next(filter(_is_serving, named), None)
        channels = [stack.enter_context(_ask_to_replace(old))] if old else []
        lent = [stack.enter_context(one) for to in channels for one in handover.borrow(to)]
        sockets, ports = _listen(ports, inherited, recipe.netns, lent, stack)
        plan = plan_of(recipe, settings, trace_path)
        request = main.ServiceLaunch(
            settings=settings,
            plan=plan,
            recipe=recipe,
            options=options,
            ports=ports,
            earlier_folder=named[-1].folder if named else None,
        )
        fds = [sock.fileno() for sock in (*sockets, *channels)]
        launched = launch_with(main.main, request, more_fds=fds)
    with launched:
        running = Running(
            **launched.started, reason=launched.reason, replaced=old.replica if old else None
        )
        if old:
            _warn_of_closed(old, ports)
        if on_ready:
            on_ready(running)
        for ended in (entry for entry in named if entry.has_ended):
            stop(settings, ended, 0)
        if not recipe.detach:
            running["status"] = launched.wait()
    if old and recipe.detach:
        ends_within(old, old.supervisor, END_TIMEOUT)
    return running


def _claim(settings: Settings, name: str, stack: ExitStack) -> list[RegistryEntry]:
    """Keep other starts away from a name until `stack` closes, and return those that have it."""
    path = os.path.join(registry.private_folder(settings.state, "names"), name)
    stack.callback(os.close, fd := os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SnapfsError(
            f"another command is starting {name} right now. Wait for it, or `snapfs stop {name}`."
        ) from None
    return [entry for entry in registry.every(settings.state) if entry.name == name]


def _warn_of_closed(old: RegistryEntry, ports: Sequence[Port]) -> None:
    held = {port.partition("->")[0] for port in old.ports}
    if closed := sorted(held - {port.address for port in ports}):
        log.warning("%s no longer listens on %s.", old.name, ", ".join(closed))


def _is_serving(entry: RegistryEntry) -> bool:
    return not (entry.has_ended or entry.state == "draining")


def _ask_to_replace(old: RegistryEntry) -> socket.socket:
    return control.open_request(old, "replace", timeout=control.ANSWER_TIMEOUT)


def _listen(
    ports: Sequence[Port],
    inherited: Sequence[int],
    netns: str | None,
    lent: Sequence[socket.socket],
    stack: ExitStack,
) -> tuple[list[socket.socket], list[Port]]:
    sockets, held = [], []
    for fd in inherited:
        sock, port = listeners.inherit(fd, ports)
        sockets.append(stack.enter_context(sock))
        held.append(port)
    replaced = {port.port for port in (ports if held and len(ports) == 1 else held)}
    for port in ports:
        if port.port not in replaced:
            sockets.append(stack.enter_context(listeners.listen(port, netns, lent)))
            held.append(listeners.port_of(sockets[-1])._replace(inner=port.inner))
    return sockets, held
