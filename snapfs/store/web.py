"""A read-only store behind any web server, HTTP cache or CDN.

A user name and password in the URL become basic authentication, and a query (a signed token,
say) goes with every request. Neither is ever printed, or sent on to another server.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import SplitResult, quote, urljoin

from snapfs.errors import NotFoundError, StoreError, UsageError
from snapfs.store import tls
from snapfs.store.connection import HttpOrigin, basic_authorization, split
from snapfs.store.refusal import KMS_NEEDS
from snapfs.store.remote import FOUND, MAX_ERROR_BODY, RemoteStore, retry_after
from snapfs.store.response import Response
from snapfs.store.retry import Transient, is_transient

# A CDN needs one or two redirects. More than this many are taken to be a loop.
MAX_REDIRECTS = 5


class WebStore(RemoteStore):
    def __init__(self, url: str, retry_deadline: float | None = None) -> None:
        self._origin, parts = split(url, "the store's address")
        self._path = _escaped(parts.path.rstrip("/"))
        self._query = _query(parts)
        self._secret = {"Authorization": basic_authorization(parts)} if parts.username else {}
        super().__init__(_url(self._origin, self._path), retry_deadline)
        if self._origin.tls:
            tls.preload()

    @contextmanager
    def _open(self, key: str, headers: dict[str, str], timeout: float) -> Iterator[Response]:
        origin, target = self._origin, f"{self._path}/{quote(key)}{self._query}"
        # Refs change, and a web server that serves a directory doesn't mark them as uncacheable.
        if key.startswith("refs/"):
            headers = headers | {"Cache-Control": "no-cache"}
        for _ in range(MAX_REDIRECTS + 1):
            secret = self._secret if origin == self._origin else {}
            with self._send(key, origin, target, headers | secret, timeout) as response:
                if response.status in FOUND:
                    yield response
                    return
                body = response.read_up_to(MAX_ERROR_BODY)
            if response.status // 100 != 3 or "location" not in response.headers:
                raise self._failure(key, response, body)
            origin, target = self._follow(origin, target, response.headers["location"])
        raise StoreError(f"the store {self.url} redirects {key} in a loop. Check its server.")

    def _follow(self, origin: HttpOrigin, target: str, location: str) -> tuple[HttpOrigin, str]:
        try:
            following, parts = split(urljoin(_url(origin, target), location), "the redirect")
        except (ValueError, UsageError):
            following = None
        if following is None or (origin.tls and not following.tls):
            raise StoreError(
                f"the store {self.url} redirects to an address that is invalid or lacks TLS. "
                "Check its server."
            )
        return following, (_escaped(parts.path) or "/") + _query(parts)

    def _failure(self, key: str, response: Response, body: bytes) -> Exception:
        status = response.status
        if status in (404, 410):
            return NotFoundError(f"the store {self.url} has no {key}.")
        if is_transient(status):
            return Transient(f"HTTP {status}", pause=retry_after(response))
        advice = {
            401: "Put a user name and password in the URL.",
            403: "Check that it exists, and that the server may read and serve it.",
        }.get(status, "Check the URL.")
        if KMS_NEEDS.encode() in body:
            advice = (
                "It has a KMS key, so S3 gives it only to signed requests over TLS. "
                "Use the s3:// URL, or a cache that signs."
            )
        return StoreError(f"the store {self.url} refused {key} (HTTP {status}). {advice}")


def _url(origin: HttpOrigin, target: str) -> str:
    return f"{'https' if origin.tls else 'http'}://{origin}{target}"


def _query(parts: SplitResult) -> str:
    return f"?{_escaped(parts.query)}" if parts.query else ""


def _escaped(text: str) -> str:
    """Escape what can't be in a URL, and leave the rest as its author wrote it."""
    return quote(text, safe="/%:=&?~+!$,;'@()*[]", errors="surrogateescape")
