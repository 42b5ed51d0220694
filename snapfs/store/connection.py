"""Keep-alive connections that carry GETs with as little work in Python as possible.

Without TLS, a large read is one system call that fills the `bytes` object which the caller
receives. Nothing is copied, and the GIL is released only once. `ssl` and urllib's proxy rules are
slow to import, so they are imported only when needed.
"""

import io
import os
import socket
import struct
import threading
import time
from binascii import b2a_base64
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from snapfs.errors import StoreError, UsageError
from snapfs.store.response import Response
from snapfs.store.retry import Transient
from snapfs.store.tls import Trust, untrusted
from snapfs.version import __version__

if TYPE_CHECKING:
    import ssl

# The read buffer is large enough for a reply's headers, and small enough that copying the start of
# a large body out of it is cheap.
BUFFER = 8 << 10
# Twice the number of a reader's threads, so that the pool can keep every connection after a burst.
MAX_IDLE = 64
# A NAT or a firewall drops an idle connection without telling either end, and a request on it then
# gets no answer. Few do so within half a minute, and a new connection costs only its handshake.
MAX_IDLE_SECONDS = 15.0


class HttpOrigin(NamedTuple):
    """The scheme, host and port of a URL. Connections are pooled by origin."""

    tls: bool
    host: str
    port: int

    def __str__(self) -> str:
        return self.address.removesuffix(":443" if self.tls else ":80")

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def split(url: str, what: str) -> tuple[HttpOrigin, SplitResult]:
    """Parse an HTTP URL. The error names `what` and not the URL, which may hold a secret."""
    with suppress(ValueError):
        parts = urlsplit(url)
        host, tls = parts.hostname or "", parts.scheme == "https"
        host = host if host.isascii() else host.encode("idna").decode()
        if parts.scheme in ("http", "https") and host and host.isprintable() and " " not in host:
            return HttpOrigin(tls, host, parts.port or (443 if tls else 80)), parts
    raise UsageError(f"{what} is not a valid URL. Write it as http(s)://host[:port][/path].")


def basic_authorization(parts: SplitResult) -> str:
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return "Basic " + b2a_base64(os.fsencode(pair), newline=False).decode()


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[HttpOrigin, list[_Connection]] = {}
        self._busy: set[_Connection] = set()
        self._closed = False
        self._pid = os.getpid()
        self.trust = Trust()
        self.ca_bundle: str | None = None  # The CA bundle that the AWS profile names, if any.

    @contextmanager
    def request(
        self,
        origin: HttpOrigin,
        target: str,
        headers: dict[str, str],
        timeout: float,
        method: str = "GET",
        body: bytes = b"",
    ) -> Iterator[Response]:
        """Send a request that is safe to repeat.

        Its connection returns to the pool if the block reads the whole body of the response.
        """
        response = None
        while response is None:
            connection = self._take(origin)
            reused = connection.socket is not None
            try:
                if not reused:
                    self._connect(connection, timeout)
                response = connection.send(method, target, headers, body, timeout)
            except Transient as failure:
                # A server may close an idle connection at any time. That doesn't count as a
                # failure: the loop goes on with another connection.
                if not reused or failure.stalled or self._closed:
                    raise self._failed(connection, failure) from None
            finally:
                if response is None:
                    self._give_back(connection, keep=False)
        try:
            yield response
        except Transient as failure:
            raise self._failed(connection, failure) from None
        finally:
            self._give_back(connection, keep=response.finished and response.keep_alive)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._drop_idle()
            for connection in self._busy if self._pid == os.getpid() else ():
                connection.interrupt()

    def _take(self, origin: HttpOrigin) -> "_Connection":
        with self._lock:
            if self._pid != os.getpid():  # After a fork, the connections are the parent's.
                self._pid = os.getpid()
                self._drop_idle()
                self._busy.clear()
            idle = self._idle.get(origin, [])  # Oldest first.
            while idle and time.monotonic() - idle[0].idle_since >= MAX_IDLE_SECONDS:
                idle.pop(0).close()
            connection = idle.pop() if idle else _Connection(origin)
            self._busy.add(connection)
            return connection

    def _give_back(self, connection: "_Connection", keep: bool) -> None:
        with self._lock:
            self._busy.discard(connection)
            idle = self._idle.setdefault(connection.origin, [])
            if keep and not self._closed and len(idle) < MAX_IDLE:
                connection.idle_since = time.monotonic()
                idle.append(connection)
                return
        connection.close()

    def _failed(self, connection: "_Connection", failure: Transient) -> Transient:
        failure = connection.explain(failure)
        if failure.stalled:
            # Whatever dropped this connection has probably dropped the idle ones too, and trying
            # each in turn would use up the deadline.
            with self._lock:
                self._drop_idle()
        return failure

    def _drop_idle(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def _connect(self, connection: "_Connection", timeout: float) -> None:
        tls = self.trust.context(self.ca_bundle) if connection.origin.tls else None
        try:
            connection.open(tls, timeout)
        except _Untrusted as refusal:
            if not self.trust.widen(tls, self.ca_bundle):
                raise untrusted(connection.origin, self.ca_bundle, str(refusal)) from None
            self._connect(connection, timeout)
        if tls:
            self.trust.note(connection.socket)


class _Untrusted(Exception):
    """The handshake has refused the server's certificate, for the reason given."""


class _Connection:
    def __init__(self, origin: HttpOrigin) -> None:
        self.origin = origin
        self.socket: socket.socket | None = None
        self.idle_since = 0.0
        self._prefix = ""  # Goes before each request target, since a proxy needs the whole URL.
        self._headers = {"Host": str(origin), "User-Agent": f"snapfs/{__version__}"}
        self._timeout = 0.0
        self._receiver: _Receiver | None = None

    def open(self, tls: "ssl.SSLContext | None", timeout: float) -> None:
        proxy, proxy_headers = proxy_for(self.origin)
        peer = proxy or self.origin
        try:
            # Hosts are passed as bytes, because a string would import the idna codec.
            self.socket = socket.create_connection((peer.host.encode(), peer.port), timeout)  # type: ignore[arg-type]
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if proxy and tls:
                _tunnel(self.socket, self.origin, proxy_headers)
            elif proxy:
                self._prefix = f"http://{self.origin}"
                self._headers |= proxy_headers
            if tls:
                name = self.origin.host.encode()
                self.socket = tls.wrap_socket(self.socket, server_hostname=name)
            else:
                self.socket.settimeout(None)
        except (OSError, UnicodeError) as error:
            if reason := getattr(error, "verify_message", None):
                raise _Untrusted(reason) from None
            raise _transient(
                f"can't connect to {'the proxy ' if proxy else ''}{peer}", error
            ) from None
        self._receiver = _Receiver(self.socket, 0 if tls else socket.MSG_WAITALL)
        self._source = io.BufferedReader(self._receiver, BUFFER)

    def send(
        self, method: str, target: str, headers: dict[str, str], body: bytes, timeout: float
    ) -> Response:
        assert self.socket is not None
        request = _request(f"{method} {self._prefix}{target}", self._headers | headers) + body
        try:
            if timeout != self._timeout:
                self._timeout = timeout
                if self.origin.tls:
                    self.socket.settimeout(timeout)
                else:  # `settimeout` makes a socket non-blocking, which would defeat MSG_WAITALL.
                    timeval = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
                    self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
            self.socket.sendall(request)
            return Response(self._source)
        except OSError as error:
            raise _transient(f"can't send to {self.origin}", error) from None
        except Transient as failure:
            raise self.explain(failure) from None

    def explain(self, failure: Transient) -> Transient:
        """Return the socket's own error, if that is why the response ended."""
        error = self._receiver.error if self._receiver else None
        return _transient(f"can't read from {self.origin}", error) if error else failure

    def interrupt(self) -> None:
        if self.socket:
            with suppress(OSError):
                # Call the plain socket's method, which bypasses the TLS layer if there is one.
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        if self.socket:
            self.socket.close()


class _Receiver(io.RawIOBase):
    """Reports a socket error as the end of the stream, so that the bytes before it aren't lost."""

    def __init__(self, source: socket.socket, large_flags: int) -> None:
        self._socket, self._large_flags = source, large_flags
        self.error: OSError | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.error:
            return 0
        try:
            # A buffer larger than BUFFER belongs to the caller, who asked only for bytes that the
            # server is sending. So it is safe to wait until the buffer is full.
            return self._socket.recv_into(buffer, 0, self._large_flags * (len(buffer) > BUFFER))
        except OSError as error:
            self.error = error.with_traceback(None)  # A traceback would keep `buffer` alive.
            return 0


def _request(line: str, headers: dict[str, str]) -> bytes:
    lines = [f"{line} HTTP/1.1", *map(": ".join, headers.items())]
    if not all(text.isascii() and text.isprintable() for text in lines):
        raise UsageError("the store's settings hold a control or non-ASCII character. Remove it.")
    return "\r\n".join([*lines, "", ""]).encode()


def proxy_for(origin: HttpOrigin) -> tuple[HttpOrigin | None, dict[str, str]]:
    """Return the proxy that the environment names for `origin`, and the headers that it needs."""
    name = "https_proxy" if origin.tls else "http_proxy"
    if url := os.environ.get(name, os.environ.get(name.upper())):
        from urllib.request import proxy_bypass

        if not proxy_bypass(origin.address):
            proxy, parts = split(url if "://" in url else f"http://{url}", name)
            if proxy.tls:
                raise UsageError(f"{name} names a proxy behind TLS. Give its http:// address.")
            return proxy, {
                "Proxy-Authorization": basic_authorization(parts)
            } if parts.username else {}
    return None, {}


def _tunnel(proxy: socket.socket, origin: HttpOrigin, headers: dict[str, str]) -> None:
    proxy.sendall(_request(f"CONNECT {origin.address}", {"Host": origin.address} | headers))
    with proxy.makefile("rb") as source:
        status = Response(source).status
    if status >= 500:
        raise Transient(f"the proxy can't reach {origin} (HTTP {status})")
    if status != 200:
        raise StoreError(f"the proxy refused {origin} (HTTP {status}). Check https_proxy.")


def _transient(what: str, error: Exception) -> Transient:
    stalled = isinstance(error, TimeoutError | BlockingIOError)
    reason = "no answer" if stalled else getattr(error, "strerror", None) or type(error).__name__
    return Transient(f"{what}: {reason}", stalled=stalled)
