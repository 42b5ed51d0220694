"""HTTP for a registry: where a request may go, through which proxy, and with which headers.

urllib3 makes the connections. Redirects are followed here, because each hop needs its own proxy
and its own checks. A message names a host, never a URL, whose query may hold a signature.
"""

import glob
import json
import os
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urljoin

import urllib3
from urllib3 import exceptions

from snapfs.errors import UsageError
from snapfs.oci.registry.errors import RegistryError
from snapfs.store.connection import HttpOrigin, proxy_for, split
from snapfs.store.loopback import is_loopback
from snapfs.store.retry import Transient, is_transient
from snapfs.text import printable
from snapfs.version import __version__

CONNECTIONS = 6  # To one host. Docker takes three, and more rarely fill a link any better.
MAX_REDIRECTS = 10
READ_BYTES = 256 << 10
# Docker and podman take a registry's own authorities from HOST/*.crt in these folders.
CERTIFICATE_FOLDERS = ("/etc/docker/certs.d", "/etc/containers/certs.d")

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_SMALL_BYTES = 1 << 20  # For a token or an error.


class HttpReply:
    def __init__(self, origin: HttpOrigin, response: urllib3.BaseHTTPResponse) -> None:
        self.origin = origin  # Of the server that answered, after any redirects.
        self.status, self.headers = response.status, response.headers
        self._response = response

    def blocks(self) -> Iterator[bytes]:
        with _translating(self.origin):
            while block := self._response.read1(READ_BYTES, decode_content=False):
                yield block

    def read(self, limit: int) -> bytes:
        """Return the body. If it is over `limit`, return a part that is over it too."""
        data = bytearray()
        for block in self.blocks():
            data += block
            if len(data) > limit:
                break
        return bytes(data)

    def fields(self) -> dict[str, Any]:
        """Return the body if it is a small JSON object, and otherwise an empty one."""
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.read(_MAX_SMALL_BYTES)), dict):
                return found
        return {}

    def close(self) -> None:
        """Drop the connection, unless the whole body was read and it is back in its pool."""
        self._response.close()
        self._response.release_conn()


class Transport:
    """Safe to use from many threads."""

    def __init__(self, host: str) -> None:
        self._host = host
        self.is_local = is_loopback(split(f"https://{host}", "the registry")[0].host)
        self._lock = threading.Lock()
        self._pools: dict[HttpOrigin | None, urllib3.PoolManager] = {}  # By proxy.
        self._context = _tls_context(host)

    def close(self) -> None:
        with self._lock:
            for manager in self._pools.values():
                for key in manager.pools.keys():  # noqa: SIM118 (It refuses plain iteration.)
                    manager.pools[key].close()

    def send(
        self, url: str, headers: dict[str, str], timeout: float, body: bytes | None = None
    ) -> HttpReply:
        """Send a GET, or a POST of `body`, and follow redirects. The caller closes the reply.

        `Authorization` and the body go only to the scheme, host and port of `url`.
        """
        headers = headers | {"User-Agent": f"snapfs/{__version__}"}
        first = self._checked(url)
        for _ in range(MAX_REDIRECTS + 1):
            if (origin := self._checked(url)) != first:
                headers.pop("Authorization", None)
                if body is not None:
                    raise RegistryError(
                        f"{first} redirects the login to {origin}, which must not get its "
                        "credentials. Have the registry name its token server's own address."
                    )
            with _translating(origin):
                response = self._pool(origin).urlopen(
                    "GET" if body is None else "POST",
                    url,
                    body=body,
                    headers=headers,
                    timeout=timeout,
                    retries=False,
                    redirect=False,
                    preload_content=False,
                )
            reply = HttpReply(origin, response)
            if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                return reply
            with suppress(Transient):
                reply.read(READ_BYTES)  # This lets the connection be used again.
            reply.close()
            try:
                url = urljoin(url, reply.headers["Location"])
            except ValueError:
                url = ""
        raise RegistryError(f"{first} redirects in a loop. Check the registry's configuration.")

    def _checked(self, url: str) -> HttpOrigin:
        try:
            origin = split(url, "it")[0]
            # The host that is checked must be the one that urllib3 connects to.
            is_valid = (urllib3.util.parse_url(url).host or "").strip("[]") == origin.host
        except (UsageError, ValueError):
            is_valid = False
        if not is_valid:
            raise RegistryError(
                f"{self._host} refers to an address that is not a valid HTTP URL. "
                "Check the registry's configuration."
            )
        if not (origin.tls or (self.is_local and is_loopback(origin.host))):
            raise RegistryError(
                f"{self._host} refers to http://{origin}, and plain HTTP is only for a registry "
                "on loopback. Have it use an https:// address."
            )
        return origin

    def _pool(self, origin: HttpOrigin) -> urllib3.PoolManager:
        proxy, headers = (None, {}) if is_loopback(origin.host) else proxy_for(origin)
        options: dict[str, Any] = {"maxsize": CONNECTIONS, "ssl_context": self._context}
        with self._lock:
            if proxy not in self._pools:
                self._pools[proxy] = (
                    urllib3.ProxyManager(f"http://{proxy}", proxy_headers=headers, **options)
                    if proxy
                    else urllib3.PoolManager(**options)
                )
            return self._pools[proxy]


def _tls_context(host: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As for a store: it refuses many private CAs.
    for folder in CERTIFICATE_FOLDERS:
        for path in glob.glob(f"{glob.escape(os.path.join(folder, host))}/*.crt"):
            try:
                context.load_verify_locations(path)
            except OSError as error:
                raise UsageError(
                    f"can't load certificates from {printable(path)}: {error.strerror}. "
                    "Make it a readable PEM file, or remove it."
                ) from None
    return context


@contextmanager
def _translating(origin: HttpOrigin) -> Iterator[None]:
    try:
        yield
    except exceptions.HTTPError as error:
        raise _failure(origin, error) from None


def _failure(origin: HttpOrigin, error: exceptions.HTTPError) -> Exception:
    cause: BaseException = error
    while inner := cause.__cause__ or next(
        (part for part in cause.args if isinstance(part, BaseException)), None
    ):
        cause = inner
    if isinstance(cause, ssl.SSLCertVerificationError):
        return RegistryError(
            f"the certificate of {origin} is not trusted: {cause.verify_message.rstrip('.')}. "
            "Name its authority's PEM file in SSL_CERT_FILE, or copy that to "
            f"{CERTIFICATE_FOLDERS[0]}/HOST/ca.crt."
        )
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        return Transient(f"TLS with {origin} failed ({cause.reason}; only loopback may use HTTP)")
    stalled = isinstance(cause, TimeoutError)
    reason = "no answer" if stalled else getattr(cause, "strerror", None) or "it broke off"
    if not isinstance(error, exceptions.ProxyError):
        return Transient(f"the connection to {origin} failed: {reason}", stalled=stalled)
    # This is how http.client reports a proxy's answer to CONNECT.
    status = str(cause).partition("Tunnel connection failed: ")[2][:3]
    if status.isdecimal() and not is_transient(int(status)):
        return RegistryError(f"the proxy refused {origin} (HTTP {status}). Check https_proxy.")
    reason = f"HTTP {status}" if status.isdecimal() else reason
    return Transient(f"the proxy in https_proxy can't reach {origin}: {reason}", stalled=stalled)
