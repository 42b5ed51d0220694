"""A connection to a replica. It reports to the client's connection from `begin` until `drop`."""

import asyncio
import socket
from typing import Protocol, cast

from snapfs.services.member import PoolMember


class Downstream(Protocol):
    def replica_sent(self, data: bytes) -> None: ...

    def replica_is_full(self, is_full: bool) -> None: ...

    def replica_ended(self, upstream: "Upstream", was_reset: bool) -> None: ...


class Upstream(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, member: PoolMember, sock: socket.socket) -> None:
        self.member, self._socket = member, sock
        self.is_reused = False  # Whether it has carried a request before the present one.
        self._connection: Downstream | None = None

    @classmethod
    async def connect(cls, member: PoolMember, port: int, is_remote: bool) -> "Upstream":
        upstream = cls(member, sock := await member.network.connect(port, is_remote))
        await asyncio.get_running_loop().create_connection(lambda: upstream, sock=sock)
        return upstream

    def begin(self, connection: Downstream) -> None:
        self._connection = connection
        self.transport.resume_reading()
        if self.transport.get_write_buffer_size():
            self.pause_writing()

    def drop(self) -> None:
        self._connection = None
        self.transport.abort()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def end(self) -> None:
        try:
            self.transport.write_eof()
        except OSError:  # The replica has reset the connection, which the next read shows.
            return

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)
        self.transport.pause_reading()

    def data_received(self, data: bytes) -> None:
        if self._connection:
            self._connection.replica_sent(data)

    def eof_received(self) -> bool:
        if self._connection:
            self._connection.replica_ended(self, was_reset=False)
        return True

    def pause_writing(self) -> None:
        if self._connection:
            self._connection.replica_is_full(True)

    def resume_writing(self) -> None:
        if self._connection:
            self._connection.replica_is_full(False)

    def connection_lost(self, _: Exception | None) -> None:
        # A write fails if the server has answered early and closed, as with a 413. The transport
        # then stops reading, though that answer is still in the socket.
        while self._connection and (data := self._last_bytes()):
            self._connection.replica_sent(data)
        if self._connection:
            self._connection.replica_ended(self, was_reset=True)

    def _last_bytes(self) -> bytes:
        try:
            return self._socket.recv(1 << 16)
        except OSError:
            return b""
