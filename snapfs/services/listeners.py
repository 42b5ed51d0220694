"""A service's listening sockets: new ones, those of the version it replaces, or systemd's."""

import errno
import os
import socket
from collections.abc import Sequence
from contextlib import nullcontext

from snapfs.errors import SnapfsError, UsageError
from snapfs.restore.linux.namespaces import entered
from snapfs.services.options import Port

# Clients wait here only while the service's process is busy. The kernel caps it at `somaxconn`.
BACKLOG = 4096


def listen(port: Port, netns: str | None, lent: Sequence[socket.socket] = ()) -> socket.socket:
    """Return a new listener, or a copy of the one in `lent` that holds this address."""
    family = socket.AF_INET6 if ":" in port.host else socket.AF_INET
    way_out = "Choose another --publish." if port.inner else "Choose another --port or --host."
    with entered("net", netns) if netns else nullcontext():
        try:
            return socket.create_server((port.host, port.port), family=family, backlog=BACKLOG)
        except (OSError, TypeError, ValueError) as error:
            failure = error
    if getattr(failure, "errno", None) == errno.EADDRINUSE:
        way_out += " If `snapfs ps` shows a service there, replace it by giving its --name."
        for other in lent:
            if (held := port_of(other)).port == port.port and other.family == family:
                if held.host == socket.getaddrinfo(port.host, None, family)[0][4][0]:
                    other.setblocking(False)  # `dup` sets this for the running version too.
                    return other.dup()
                way_out = f"The running version has {held.address}. Keep that, or stop it first."
    cause = str(getattr(failure, "strerror", failure)).partition(" (")[0]
    raise SnapfsError(f"can't listen on {port.address}: {cause}. {way_out}")


def inherit(fd: int, ports: Sequence[Port]) -> tuple[socket.socket, Port]:
    """Return a copy of a socket that listens already, and where it leads."""
    try:
        listener = socket.socket(fileno=os.dup(fd))
    except (OSError, TypeError):
        raise UsageError(f"descriptor {fd} is no socket. Check LISTEN_FDS.") from None
    is_listening = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    if not (is_listening and listener.type == socket.SOCK_STREAM):
        listener.close()
        raise UsageError(
            f"descriptor {fd} is no listening stream socket. Give the socket unit a "
            "ListenStream=, and no Accept=yes."
        )
    own = port_of(listener)
    for port in ports:
        if len(ports) == 1 or port.port == own.port:
            return listener, own._replace(inner=port.inner)
    listener.close()
    raise UsageError(f"no --publish has the port of the socket {own.address}. Add one for it.")


def port_of(sock: socket.socket) -> Port:
    """Return the local address of a listener, or of a connection that it has accepted."""
    name = sock.getsockname()
    if sock.family == socket.AF_UNIX:
        return Port(os.fsdecode(name).replace("\0", "@"), 0)
    return Port(name[0], name[1])
