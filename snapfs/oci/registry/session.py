"""Requests to one repository of a registry, and what its refusals mean."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress

from snapfs.errors import NotFoundError
from snapfs.oci.flatten import LayerError
from snapfs.oci.registry.auth import Authenticator
from snapfs.oci.registry.errors import RegistryError
from snapfs.oci.registry.reference import ImageReference
from snapfs.oci.registry.transport import HttpReply, Transport
from snapfs.oci.registry.tries import RegistryTries, raise_if_transient
from snapfs.store.connection import split
from snapfs.store.retry import Policy, Transient
from snapfs.text import printable

# Registries themselves refuse larger manifests.
MAX_MANIFEST_BYTES = 4 << 20


class RegistrySession:
    """Safe to use from many threads."""

    def __init__(self, image: ImageReference, retry_deadline: float | None) -> None:
        self._image = image
        self._transport = Transport(image.server)
        self._auth = Authenticator(image, self._transport)
        self._policy = Policy(image.host, retry_deadline)
        self._scheme = "https"

    def close(self) -> None:
        """Drop idle connections, and make calls that are waiting to retry give up."""
        self._policy.closed.set()
        self._transport.close()

    def manifest(
        self, version: str, media_types: tuple[str, ...], deadline: float | None = None
    ) -> tuple[bytes, str, str | None]:
        """Return the manifest of a tag or a digest, its media type, and its digest if that is sent.

        `deadline` shortens the retry deadline.
        """
        tries = RegistryTries(self._policy, deadline)
        accept = {"Accept": ", ".join(media_types)}
        while True:
            with tries.attempt(), closing(self._get("manifests", version, accept, tries)) as reply:
                data = reply.read(MAX_MANIFEST_BYTES)
                if len(data) > MAX_MANIFEST_BYTES:
                    limit = MAX_MANIFEST_BYTES >> 20
                    raise LayerError(f"its manifest is over the limit of {limit} MiB")
                media_type = reply.headers.get("Content-Type", "").partition(";")[0].strip()
                return data, media_type, reply.headers.get("Docker-Content-Digest")

    def blob(self, digest: str, size: int, deadline: float | None = None) -> Iterator[bytes]:
        """Yield exactly `size` bytes, resuming after failures. The caller checks their digest."""
        tries, done = RegistryTries(self._policy, deadline), 0
        while done < size:
            wanted = {"Range": f"bytes={done}-"} if done else {}
            with tries.attempt(), closing(self._get("blobs", digest, wanted, tries)) as reply:
                at = _start_of(reply, digest, done, size)
                for block in reply.blocks():
                    if (at := at + len(block)) > size:
                        raise _wrong_size(digest, "more", size)
                    if at > done:  # A server that ignores Range first repeats what we have.
                        yield block[done - at :]
                        done = at
                        tries.progressed()
                if done < size:
                    raise Transient(f"{reply.origin} sent only a part of {digest[:19]}")

    def _get(
        self, kind: str, version: str, headers: dict[str, str], tries: RegistryTries
    ) -> HttpReply:
        path = f"/v2/{self._image.name}/{kind}/{version}"
        is_last = False
        while True:
            proof = self._auth.header(tries.timeout())
            sent = headers | {"Authorization": proof} if proof else headers
            reply = self._send(path, sent, tries.timeout())
            if reply.status in (200, 206):
                return reply
            with closing(reply):
                detail = self._detail(reply)
            raise_if_transient(reply)
            if not self._is_registry(reply):
                # Its challenge is not answered, since the credentials are the registry's alone.
                raise RegistryError(
                    f"{self._image.host} redirects to {reply.origin}, which answers with HTTP "
                    f"{reply.status}. Check the registry's storage. If the registry has moved, "
                    "give its new name."
                )
            if reply.status != 401 or is_last:
                raise self._refusal(reply.status, kind, version, detail)
            is_last = True
            challenge = reply.headers.get("WWW-Authenticate", "")
            self._auth.challenged(challenge, proof, tries.timeout())

    def _send(self, path: str, headers: dict[str, str], timeout: float) -> HttpReply:
        server = self._image.server
        try:
            reply = self._transport.send(f"{self._scheme}://{server}{path}", headers, timeout)
        except Transient as failure:
            if failure.stalled or self._policy.answered or not self._transport.is_local:
                raise
            reply = self._transport.send(f"http://{server}{path}", headers, timeout)
            if reply.status == 400:  # This is how a server that does use TLS answers.
                reply.close()
                raise
            self._scheme = "http"
        self._policy.answered = True
        return reply

    def _is_registry(self, reply: HttpReply) -> bool:
        return reply.origin == split(f"{self._scheme}://{self._image.server}", "the registry")[0]

    def _detail(self, reply: HttpReply) -> str:
        """Return the status of an error, with the registry's own words if it has sent any."""
        with suppress(Transient, LookupError, TypeError):
            if isinstance(message := reply.fields()["errors"][0]["message"], str):
                return f" (HTTP {reply.status}: {printable(self._auth.redact(message)[:300])})"
        return f" (HTTP {reply.status})"

    def _refusal(self, status: int, kind: str, version: str, detail: str) -> Exception:
        host, name = self._image.host, self._image.name
        if status in (401, 403):
            return self._auth.refusal(detail)
        if status != 404:
            return RegistryError(
                f"{host} refused the request{detail}. Check that it is a registry."
            )
        if kind == "blobs" or version not in (self._image.tag, self._image.digest):
            return LayerError(f"its part {version[:19]} is missing from {host}")
        what = "digest" if self._image.digest else "tag"
        return NotFoundError(
            f"{host} has no {what} {version} of {name}{detail}. "
            f"Check the name and the {what}, or push the image first."
        )


def _start_of(reply: HttpReply, digest: str, wanted: int, size: int) -> int:
    """Return the offset in the blob at which a reply's body starts."""
    start, total = 0, reply.headers.get("Content-Length", "")
    if reply.status == 206:
        sent = reply.headers.get("Content-Range", "")
        found = re.fullmatch(r"bytes (\d{1,20})-\d+/(\d+|\*)", sent)
        if not found or int(found[1]) > wanted:
            raise RegistryError(
                f"{reply.origin} sent another range of {digest[:19]} than was asked for. Try again."
            )
        start, total = int(found[1]), found[2]
    if re.fullmatch(r"[0-9]{1,20}", total) and int(total) != size:
        raise _wrong_size(digest, f"{int(total):,}", size)
    return start


def _wrong_size(digest: str, found: str, size: int) -> LayerError:
    return LayerError(f"its part {digest[:19]} should have {size:,} bytes, but has {found}")
