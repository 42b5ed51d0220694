"""Making the worker's loopback name servers answer in another network namespace too.

systemd-resolved listens on 127.0.0.53, and each network namespace has a loopback of its own. A
relay listens on the same address there, and passes bytes on without parsing them. The workload thus
keeps the worker's /etc/resolv.conf, and the name server that a snapshot remembers stays right
whether a replica has a private network or not.
"""

import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from snapfs.restore.linux import syscalls
from snapfs.restore.linux.namespaces import entered

PORT = 53
# Resolvers ask again after 5 s, so nobody waits for an exchange that has been silent for this long.
TIMEOUT = 10.0
# Each exchange takes a thread and a socket. Further queries are dropped, and their senders retry.
MAX_EXCHANGES = 128

_MAX_MESSAGE = 1 << 16
_LOOPBACK_SERVER = re.compile(rb"^nameserver[ \t]+(127(?:\.\d+){3}|::1)(?!\S)", re.MULTILINE)


@contextmanager
def relayed(network: str) -> Iterator[None]:
    """Relay DNS from the network namespace at the path `network`, while the block runs."""
    with ExitStack() as stack:
        listeners = []
        if servers := _loopback_servers():
            with entered("net", network):
                for server in servers:
                    for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
                        listeners.append(stack.enter_context(_listener(server, kind)))
            stop, stopped = map(stack.enter_context, socket.socketpair())
            thread = threading.Thread(
                target=_serve, args=(listeners, stopped), name="dns", daemon=True
            )
            thread.start()
            stack.callback(thread.join)
            stack.callback(stop.close)
        yield


def is_relayed(network: str) -> bool:
    """Tell whether the worker's first loopback name server has a listener in that namespace."""
    for server in _loopback_servers():
        with entered("net", network), _socket(server, socket.SOCK_STREAM) as probe:
            probe.settimeout(TIMEOUT)
            return probe.connect_ex((server, PORT)) == 0
    return False


def _loopback_servers() -> list[str]:
    with suppress(OSError), open("/etc/resolv.conf", "rb") as file:
        return [name.decode() for name in dict.fromkeys(_LOOPBACK_SERVER.findall(file.read()))]
    return []


def _socket(server: str, kind: int) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in server else socket.AF_INET, kind)


def _listener(server: str, kind: int) -> socket.socket:
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(_socket(server, kind))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setblocking(False)
        listener.bind((server, PORT))
        if kind == socket.SOCK_STREAM:
            listener.listen()
        on_failure.pop_all()
        return listener


def _serve(listeners: list[socket.socket], stopped: socket.socket) -> None:
    by_fd = {listener.fileno(): listener for listener in listeners}
    slots = threading.Semaphore(MAX_EXCHANGES)

    def run(exchange: Callable[[], None]) -> None:
        with suppress(OSError):  # The workload's resolver reports a query that got no answer.
            exchange()
        slots.release()

    while stopped.fileno() not in (ready := syscalls.readable([stopped.fileno(), *by_fd])):
        for listener in (by_fd[fd] for fd in ready):
            with suppress(OSError):
                if listener.type == socket.SOCK_STREAM:
                    exchange = partial(_pass_stream, listener.accept()[0])
                else:
                    exchange = partial(_pass_datagram, listener, *listener.recvfrom(_MAX_MESSAGE))
                if slots.acquire(blocking=False):
                    threading.Thread(target=run, args=(exchange,), name="dns", daemon=True).start()
                del exchange  # This closes a connection that got no slot.


def _pass_datagram(listener: socket.socket, query: bytes, client: tuple[str, int]) -> None:
    with socket.socket(listener.family, socket.SOCK_DGRAM) as server:
        server.settimeout(TIMEOUT)
        server.connect(listener.getsockname())
        server.send(query)
        try:
            answer = server.recv(_MAX_MESSAGE)
        except ConnectionRefusedError:
            answer = b""  # A resolver that gets too short an answer turns to its next server.
        listener.sendto(answer, client)


def _pass_stream(client: socket.socket) -> None:
    with client, socket.create_connection(client.getsockname()[:2], TIMEOUT) as server:
        client.settimeout(TIMEOUT)
        routes = {client.fileno(): (client, server), server.fileno(): (server, client)}
        while routes and (ready := syscalls.readable(routes, TIMEOUT)):
            for fd in ready:
                source, target = routes[fd]
                if data := source.recv(_MAX_MESSAGE):
                    target.sendall(data)
                else:
                    target.shutdown(socket.SHUT_WR)
                    del routes[fd]
