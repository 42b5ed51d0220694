"""Accepting a service's clients, and giving them away once another version has replaced it."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from snapfs.services import listeners
from snapfs.services.connection import ProxiedConnection
from snapfs.services.options import Port
from snapfs.services.pool import ReplicaPool
from snapfs.store.loopback import is_loopback

log = logging.getLogger(__name__)

# How long clients stay in the kernel's queue when there is no room for another connection.
FULL_PAUSE = 0.05
# A connection that has rested for less time may have a request on its way, so it makes no room.
MIN_REST = 1.0
# The kernel probes a connection that has been silent for this many seconds. Otherwise a client that
# has vanished could keep the service awake for ever.
KEEPALIVE_AFTER, KEEPALIVE_INTERVAL = 60, 10


class Proxy:
    def __init__(
        self,
        pool: ReplicaPool,
        sockets: Sequence[socket.socket],
        ports: Sequence[Port],
        capacity: int,
    ) -> None:
        """`capacity` is the number of connections for which there are descriptors."""
        self.pool, self.listeners, self._ports, self._capacity = pool, sockets, ports, capacity
        self._connections: dict[ProxiedConnection, asyncio.Task[object]] = {}
        self._successor: Callable[[socket.socket], None] | None = None
        self._is_accepting = False
        self._loop = asyncio.get_running_loop()

    def start(self) -> None:
        self._is_accepting = True
        for listener, port in zip(self.listeners, self._ports, strict=True):
            listener.setblocking(False)
            self._listen(listener, port)

    def stop_accepting(self) -> None:
        """Clients that the kernel has queued stay there, if another process has the listener."""
        self._is_accepting = False
        for listener in self.listeners:
            if listener.fileno() >= 0:
                self._loop.remove_reader(listener)
                listener.close()

    def hand_over(self, successor: Callable[[socket.socket], None]) -> None:
        """Give each connection to `successor`, now or once its request is answered."""
        self.stop_accepting()
        self._successor = successor
        for connection in list(self._connections):
            self.rested(connection)

    def adopt(self, sock: socket.socket) -> None:
        """Take a connection from the version before, unless it came in on a port that is gone."""
        own = listeners.port_of(sock)
        ports = [port for port in self._ports if port.port == own.port]
        if port := max(ports, key=lambda port: port.host == own.host, default=None):
            self._serve(sock, port)
        else:
            sock.close()

    async def close(self, timeout: float) -> None:
        """Give the last responses `timeout` seconds to reach their clients."""
        self.stop_accepting()
        deadline = self._loop.time() + timeout
        while self.pool.busy and self._loop.time() < deadline:
            await asyncio.sleep(0.01)

    def rested(self, connection: ProxiedConnection) -> None:
        if self._successor and connection.is_free:
            self._successor(connection.give_away())

    def forget(self, connection: ProxiedConnection) -> None:
        del self._connections[connection]

    def _listen(self, listener: socket.socket, port: Port) -> None:
        if self._is_accepting:
            self._loop.add_reader(listener, self._accept, listener, port)

    def _accept(self, listener: socket.socket, port: Port) -> None:
        try:
            if len(self._connections) < self._capacity or self._make_room():
                self._serve(listener.accept()[0], port)
                return
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.info("can't accept a client on %s yet: %s", port.address, error)
        self._loop.remove_reader(listener)
        self._loop.call_later(FULL_PAUSE, self._listen, listener, port)

    def _make_room(self) -> bool:
        """Close the connection that has rested longest, and tell whether there was one."""
        before = time.monotonic() - MIN_REST
        resting = (one for one in self._connections if one.is_resting and one.rested_at < before)
        if oldest := min(resting, key=lambda connection: connection.rested_at, default=None):
            oldest.close()
        return oldest is not None

    def _serve(self, sock: socket.socket, port: Port) -> None:
        is_remote = False
        with suppress(OSError):  # The first read finds out that the client is gone.
            if sock.family != socket.AF_UNIX:
                is_remote = not is_loopback(sock.getpeername()[0].removeprefix("::ffff:"))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_AFTER)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_INTERVAL)
        connection = ProxiedConnection(self, port.inner, is_remote)
        opening = self._loop.connect_accepted_socket(lambda: connection, sock)
        self._connections[connection] = asyncio.create_task(opening)
