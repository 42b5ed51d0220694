"""One image in a registry. Its manifest gives its id, and the rest is fetched only on demand.

The tag is read once. Everything else is asked for by digest, so a tag that moves meanwhile can't
mix two images.
"""

import hashlib
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from snapfs import text
from snapfs.errors import UnsupportedError
from snapfs.oci import manifest
from snapfs.oci.blobs import MAX_JSON_BYTES
from snapfs.oci.flatten import LayerError
from snapfs.oci.manifest import INDEXES, MANIFESTS, Image, Json
from snapfs.oci.registry.downloads import Downloads
from snapfs.oci.registry.errors import RegistryError
from snapfs.oci.registry.reference import ImageReference
from snapfs.oci.registry.session import RegistrySession
from snapfs.oci.stream import checked, is_digest
from snapfs.settings import Settings

_ACCEPTED = (*INDEXES, *MANIFESTS)


class Pull:
    def __init__(self, reference: ImageReference, settings: Settings) -> None:
        self._reference, self._folders = reference, (settings.cache, settings.state)
        self._session = RegistrySession(reference, settings.retry_deadline)
        self._documents: dict[str, Any] = {}  # By digest.
        self._manifest: Json | None = None
        self._image: Image | None = None
        self._downloads: Downloads | None = None

    def close(self) -> None:
        self._session.close()
        if self._downloads:
            self._downloads.close()

    def id(self, deadline: float | None = None) -> str:
        """Return the digest of the image's configuration. `deadline` shortens the retries."""
        return str(self._resolve(deadline)["config"]["digest"])

    def image(self) -> Image:
        if self._image is None:
            found = self._resolve(None)
            with manifest.checking_fields():
                sizes = {item["digest"]: _size(item) for item in found["layers"] or []}
                self._downloads = Downloads(self._session, sizes, self._folders)
                self._image = manifest.image_of(found, partial(self._read, None), self._downloads)
        return self._image

    def _resolve(self, deadline: float | None) -> Json:
        if self._manifest is None:
            with manifest.checking_fields():
                top = self._read_top(deadline)
                self._manifest = manifest.choose(top, partial(self._read, deadline))
        return self._manifest

    def _read_top(self, deadline: float | None) -> Json:
        """Fetch what the reference names, and return a descriptor of it."""
        host, _, tag, digest = self._reference
        data, media_type, claimed = self._session.manifest(str(digest or tag), _ACCEPTED, deadline)
        try:
            found = json.loads(data)
            version = found.get("schemaVersion")
        except (AttributeError, ValueError, RecursionError):
            kind = text.printable(media_type[:80]) or "no type"
            raise RegistryError(
                f"{host} sent something other than a manifest ({kind}). Check that it is an image "
                "registry, and that no proxy or login page is in the way."
            ) from None
        if version == 1:
            raise UnsupportedError(
                "its manifest is in Docker's obsolete schema 1. Push it again with a current tool."
            )
        digest = digest or (claimed if claimed and is_digest(claimed) else None)
        digest = digest or f"sha256:{hashlib.sha256(data).hexdigest()}"
        self._documents[digest] = _parse(iter([data]), digest)
        if media_type not in _ACCEPTED:  # A static file server doesn't know the types.
            media_type = INDEXES[0] if "manifests" in found else MANIFESTS[0]
        return {"mediaType": found.get("mediaType") or media_type, "digest": digest}

    def _read(self, deadline: float | None, item: Json) -> Any:
        digest = item["digest"]
        if digest not in self._documents:
            if item["mediaType"] in _ACCEPTED:
                blocks = iter([self._session.manifest(digest, _ACCEPTED, deadline)[0]])
            elif _size(item) > MAX_JSON_BYTES:
                limit = text.size(MAX_JSON_BYTES)
                raise LayerError(f"its configuration is over the limit of {limit}")
            else:
                blocks = self._session.blob(digest, item["size"], deadline)
            self._documents[digest] = _parse(blocks, digest)
        return self._documents[digest]


def _size(item: Json) -> int:
    size = item["size"]
    if type(size) is not int or not 0 <= size < 1 << 63:
        raise TypeError("size")
    return size


def _parse(blocks: Iterator[bytes], digest: str) -> Any:
    try:
        return json.loads(b"".join(checked(blocks, digest, "digest")))
    except (ValueError, RecursionError) as error:
        raise LayerError(f"its part {digest[:19]} is not valid JSON ({error})") from error
