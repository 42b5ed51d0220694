"""Giving a connected UDP socket a local address that exists on this worker.

`connect` ties such a socket to one of the worker's addresses and to an ephemeral port, and CRIU
binds it to both again. Here each is kept if it can be had, and is chosen anew otherwise.
"""

import errno
import logging
import os
import socket
import struct
from contextlib import ExitStack

from snapfs.restore.criu import ports
from snapfs.restore.criu.fields import TCP_CLOSE, FdTypes, InetSkEntry
from snapfs.restore.criu.images import OpenFile
from snapfs.restore.criu.protobuf import Change, Message

log = logging.getLogger(__name__)

# By default the kernel picks no port below this one, so a program chose any lower one itself.
FIRST_EPHEMERAL = 32768
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL)


def is_connected(file: OpenFile) -> bool:
    return _is_udp(file) and bool(file.details.number(InetSkEntry.DST_PORT))


def rebind(files: list[OpenFile], claims: ExitStack) -> list[OpenFile]:
    """Return `files` with addresses that can be bound in this thread's network namespace.

    The chosen ports are held until `claims` is closed, in a way that lets only CRIU bind them too.
    """
    files = [_routed(file) if is_connected(file) else file for file in files]
    # A port on which the workload also listens can't change. `ports.reserved` checks it.
    fixed = {_port(file) for file in files if _is_udp(file) and not is_connected(file)}
    chosen: dict[tuple[str, int], int] = {}
    for file in filter(is_connected, files):
        if (own := _plain(_own(file.details))) not in chosen:
            chosen[own] = _port(file) if _port(file) in fixed else _claim(file.details, claims)

    def renumbered(file: OpenFile) -> OpenFile:
        # The peer may be a socket of the workload too, or even the same socket.
        peer = _peer(file.details)
        return file.edited(
            {
                InetSkEntry.SRC_PORT: chosen[_plain(_own(file.details))],
                InetSkEntry.DST_PORT: chosen.get(_plain(peer), peer[1]),
            }
        )

    return [renumbered(file) if is_connected(file) else file for file in files]


def _is_udp(file: OpenFile) -> bool:
    return (
        file.type == FdTypes.INETSK
        and file.details.number(InetSkEntry.TYPE) == socket.SOCK_DGRAM
        and file.details.number(InetSkEntry.PROTO) in (socket.IPPROTO_UDP, socket.IPPROTO_UDPLITE)
    )


def _port(file: OpenFile) -> int:
    return file.details.number(InetSkEntry.SRC_PORT)


def _own(details: Message) -> tuple[str, int]:
    return ports.host(details, InetSkEntry.SRC_ADDR), details.number(InetSkEntry.SRC_PORT)


def _plain(address: tuple[str, int]) -> tuple[str, int]:
    """Return an IPv4 address in the same form, whether an IPv4 or an IPv6 socket has it."""
    return address[0].removeprefix("::ffff:"), address[1]


def _scope(details: Message) -> tuple[int, ...]:
    """Return what follows the host and the port in a link-local address."""
    interface = os.fsdecode(details.text(InetSkEntry.IFNAME))
    return (0, socket.if_nametoindex(interface)) if interface else ()


def _peer(details: Message) -> tuple[str, int]:
    return ports.host(details, InetSkEntry.DST_ADDR), details.number(InetSkEntry.DST_PORT)


def _routed(file: OpenFile) -> OpenFile:
    """Return the socket with a local address from which this worker reaches its peer."""
    details, peer = file.details, _peer(file.details)
    # Neither `bind` nor `connect` sends anything.
    for source in (ports.host(details, InetSkEntry.SRC_ADDR), ""):
        try:
            with ports.trial_socket(details) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                scope = _scope(details)
                trial.bind((source, 0, *scope))
                trial.connect((*peer, *scope))
                packed = socket.inet_pton(trial.family, trial.getsockname()[0].partition("%")[0])
        except OSError as error:
            if source or error.errno in _NO_ROUTE:
                continue
            return file
        return file.edited(
            {InetSkEntry.SRC_ADDR: list(struct.unpack(f"={len(packed) // 4}I", packed))}
        )
    log.warning(
        "this worker has no route to %s, so the workload's UDP socket to port %d there is no "
        "longer connected. Add a route before the restore, or have the workload connect again.",
        *peer,
    )
    unconnected: dict[int, Change] = {InetSkEntry.SRC_PORT: 0, InetSkEntry.DST_PORT: 0}
    return file.edited(unconnected | {InetSkEntry.STATE: TCP_CLOSE})


def _claim(details: Message, claims: ExitStack) -> int:
    """Hold the socket's port on its address, or another one if that is taken, and return it."""
    host, old = _own(details)
    holder = claims.enter_context(ports.trial_socket(details))
    try:
        holder.bind((host, old, *_scope(details)))
    except OSError:
        holder.bind(("", 0))  # This port is free on every address.
    # CRIU sets this option before it binds. Another restore doesn't, and finds the port taken.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    new: int = holder.getsockname()[1]
    if new != old and old < FIRST_EPHEMERAL:
        log.warning(
            "UDP port %d is taken, so the workload sends from port %d. If its peer expects the old "
            "port, free that, or give the replica a network namespace of its own with --netns.",
            old,
            new,
        )
    return new
