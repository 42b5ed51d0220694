"""One client's connection, and the connection to a replica that carries its bytes.

The client's connection outlasts the other. Between two HTTP requests, the one to the replica may
close, and the next request gets a new one, to whichever replica there is by then. No byte is ever
sent twice, so a request runs at most once.
"""

import asyncio
import json
import logging
import socket
import struct
import time
from typing import Protocol, cast

from snapfs.services.exchanges import Exchanges
from snapfs.services.member import PoolMember
from snapfs.services.pool import NoReplicaError, ReplicaPool
from snapfs.services.upstream import Upstream

log = logging.getLogger(__name__)

# A connection to a replica isn't used again after resting for this many seconds, because the server
# might close it just as a request arrives. gunicorn's two seconds are the shortest common timeout.
MAX_REST = 1.0
# How long a running replica may refuse connections, and the pause between tries. One that says it
# is ready with `app.ready()` may bind its port only afterwards.
LISTEN_TIMEOUT, LISTEN_INTERVAL = 10.0, 0.01
# How long a replica's queue of connections may stay full, which is about when the kernel gives up.
QUEUE_TIMEOUT = 120.0
# After the replica's end of the stream, a client may be silent for this long before it is closed.
# Closing at once, with its bytes unread, would reset the connection and destroy the response.
LINGER = 5.0

_ADVICE = "Check that the last port in --publish is the one on which the workload listens."


class ConnectionOwner(Protocol):
    pool: ReplicaPool

    def rested(self, connection: "ProxiedConnection") -> None:
        """The connection has nothing under way, so it may be given away or closed."""

    def forget(self, connection: "ProxiedConnection") -> None: ...


class ProxiedConnection(asyncio.Protocol):
    def __init__(self, owner: ConnectionOwner, port: int, is_remote: bool) -> None:
        self._owner, self._pool, self._port, self._is_remote = owner, owner.pool, port, is_remote
        self._exchanges = Exchanges()
        self._client: asyncio.Transport | None = None
        self._upstream: Upstream | None = None
        self._attaching: asyncio.Task[None] | None = None
        self._held = b""  # What the client has sent while there was no replica to take it.
        self._is_busy = False
        self._loaded: PoolMember | None = None  # The replica whose load counts this connection.
        self._client_is_done = False
        self._error: bytes | None = None  # The response that the client gets in place of one.
        self._linger: asyncio.TimerHandle | None = None  # It is set once no replica will follow.
        self.rested_at = time.monotonic()
        self._set_busy(True)

    @property
    def is_free(self) -> bool:
        """Tell whether this process holds no byte of the connection, and awaits none."""
        client = self._client
        if not client or client.is_closing() or self._linger or self._client_is_done:
            return False
        is_uploading = self._upstream and self._upstream.transport.get_write_buffer_size()
        return self._exchanges.is_at_rest and not (is_uploading or client.get_write_buffer_size())

    @property
    def is_resting(self) -> bool:
        return self.is_free and not self._is_busy

    def give_away(self) -> socket.socket:
        """Return the socket of a free connection, and have nothing more to do with it."""
        assert self._client
        sock: socket.socket = self._client.get_extra_info("socket").dup()
        self.close()
        return sock

    def close(self) -> None:
        self._detach()
        if self._client:
            self._client.close()

    # What the client does.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._client = cast(asyncio.Transport, transport)
        self._client.set_write_buffer_limits(0)
        # A replica is connected before the first byte, since some servers speak first.
        self._attaching = asyncio.create_task(self._attach())

    def data_received(self, data: bytes) -> None:
        assert self._client
        was_at_rest, is_first = self._exchanges.is_at_rest, self._exchanges.is_silent
        self._exchanges.from_client(data)
        if self._linger:
            self._finish()
        elif was_at_rest:
            self._begin_request(is_first)
        if self._upstream:
            self._upstream.write(data)
            self._settle()
        elif not self._linger:
            self._held += data
            self._client.pause_reading()
            self._attaching = self._attaching or asyncio.create_task(self._attach())

    def eof_received(self) -> bool:
        """Keep the connection open for the response. The replica decides whether there is one."""
        self._client_is_done = True
        is_awaited = self._upstream or self._attaching
        if self._linger or self._exchanges.is_answered or not is_awaited:
            self.close()
        elif self._upstream:
            self._upstream.end()
        return True

    def pause_writing(self) -> None:
        if self._upstream:
            self._upstream.transport.pause_reading()

    def resume_writing(self) -> None:
        if self._upstream:
            self._upstream.transport.resume_reading()
        # The transport must not be closed from inside this callback.
        asyncio.get_running_loop().call_soon(self._settle)

    def connection_lost(self, _: Exception | None) -> None:
        self._detach()
        self._set_busy(False)
        if self._linger:
            self._linger.cancel()
        self._owner.forget(self)

    # What the replica does.

    def replica_sent(self, data: bytes) -> None:
        assert self._client and self._upstream
        if self._exchanges.is_at_rest:
            if not self._exchanges.is_silent:  # Such as a 408, before it closes a resting one.
                self._detach()
                return self._settle()
            self._set_busy(True, self._upstream.member)
        self._exchanges.from_server(data)
        self._client.write(data)
        return self._settle()

    def replica_is_full(self, is_full: bool) -> None:
        assert self._client
        (self._client.pause_reading if is_full else self._client.resume_reading)()
        if not is_full:
            asyncio.get_running_loop().call_soon(self._settle)

    def replica_ended(self, upstream: Upstream, was_reset: bool) -> None:
        """Act on the end of the replica's stream. After a reset, it takes no more bytes either."""
        assert self._client
        exchanges = self._exchanges
        if exchanges.is_at_rest and not self._client_is_done:
            # A server that closes before any byte is turning the client away, unless it is ending.
            if exchanges.is_silent and upstream.member.takes_requests():
                return self.close()
            self._detach()
            return self._settle()
        if was_reset or exchanges.awaits_response or not exchanges.is_opaque:
            self._detach()
        # Clients know to repeat a request if a server closes a kept connection as that arrives.
        is_plain_close = upstream.is_reused and upstream.member.takes_requests()
        if exchanges.awaits_response and not is_plain_close:
            self._error = _response("502 Bad Gateway", "the replica ended before it answered", 1)
        elif was_reset and not exchanges.is_answered:  # A clean end could pass for a whole answer.
            no_linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            self._client.get_extra_info("socket").setsockopt(*no_linger)
            return self._client.abort()
        return self._finish()

    # The connection to a replica.

    def _begin_request(self, is_first: bool) -> None:
        """Keep the connection to a replica only if that is still the best place for a request."""
        member = self._upstream and self._upstream.member
        is_fresh = time.monotonic() - self.rested_at < MAX_REST
        if member and not (is_fresh and self._pool.choose(keep=member) is member):
            self._detach()
            member = None
        if self._upstream:
            self._upstream.is_reused = not is_first
        self._set_busy(True, member or self._loaded)

    async def _attach(self) -> None:
        assert self._client
        self._owner.rested(self)
        if self._client.is_closing():
            return
        try:
            upstream = await self._connect()
        except NoReplicaError as error:
            self._attaching, self._held = None, b""
            self._error = _response("503 Service Unavailable", str(error), error.retry_after)
            self._finish()
            return
        self._attaching, self._upstream, self.rested_at = None, upstream, time.monotonic()
        self._client.resume_reading()
        held, self._held = self._held, b""
        upstream.write(held)
        if self._client_is_done:
            upstream.end()
        upstream.begin(self)
        self._settle()

    async def _connect(self) -> Upstream:
        refuser = None
        refused_since: dict[PoolMember, float] = {}
        while True:
            self._set_busy(True)
            member = await self._pool.acquire(avoid=refuser)
            self._set_busy(True, member)
            try:
                upstream = await Upstream.connect(member, self._port, self._is_remote)
            except OSError as error:
                since = refused_since.setdefault(refuser := member, time.monotonic())
                limit = QUEUE_TIMEOUT if isinstance(error, TimeoutError) else LISTEN_TIMEOUT
                if time.monotonic() - since > limit and member.takes_requests():
                    log.warning("can't connect to replica %s: %s. %s", member.id, error, _ADVICE)
                    raise NoReplicaError("the service's replica takes no connections") from None
                await asyncio.sleep(LISTEN_INTERVAL)
                continue
            if member.takes_requests():
                return upstream
            upstream.transport.abort()

    def _detach(self) -> None:
        if self._attaching and self._attaching is not asyncio.current_task():
            self._attaching.cancel()
        self._attaching = None
        if self._upstream:
            self._upstream.drop()
            self._upstream = None
            assert self._client
            self._client.resume_reading()  # It was paused if the replica had not taken everything.

    def _settle(self) -> None:
        """Let the service sleep, or give the connection away, if nothing is under way."""
        if self._is_busy and self.is_free:
            self.rested_at = time.monotonic()
            self._set_busy(False)
            self._owner.rested(self)
        elif self._client_is_done and self._exchanges.is_answered:
            self.close()

    def _finish(self) -> None:
        """End the stream to the client, and close once the client has ended its own."""
        assert self._client
        if self._linger:
            self._linger.cancel()
        self._linger = asyncio.get_running_loop().call_later(LINGER, self._lingered)
        self._set_busy(bool(self._upstream or self._client.get_write_buffer_size()), self._loaded)
        exchanges = self._exchanges
        if self._error and exchanges.awaits_response:
            self._client.write(self._error)
            self._error = None
        if self._client_is_done:
            return self.close()
        if not self._upstream:
            self._client.resume_reading()
        # An error waits for the request's headers, which show that the client speaks HTTP.
        if exchanges.is_opaque or not self._error:
            try:
                self._client.write_eof()
            except OSError:
                self._client.abort()
        return None

    def _lingered(self) -> None:
        """A server that has only ended its own stream may still be sent more, so it stays."""
        assert self._client
        if not self._upstream:
            self.close()
        elif self._client.get_write_buffer_size():
            self._finish()
        else:
            self._set_busy(False)

    def _set_busy(self, is_busy: bool, member: PoolMember | None = None) -> None:
        if is_busy != self._is_busy:
            self._is_busy = is_busy
            self._pool.add_busy(1 if is_busy else -1)
        if self._loaded:
            self._loaded.load -= 1
        self._loaded = member if is_busy else None
        if self._loaded:
            self._loaded.load += 1


def _response(status: str, cause: str, retry_after: int) -> bytes:
    body = json.dumps({"error": f"{cause}. On its worker, `snapfs logs` has the cause."})
    return (
        f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        f"Retry-After: {retry_after}\r\nConnection: close\r\n\r\n{body}"
    ).encode()
