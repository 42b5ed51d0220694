"""Publishing an image that the ref already holds, without reading any of its layers."""

from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError, UnsupportedError
from snapfs.format import description
from snapfs.format.ref import Ref
from snapfs.repository import Repository
from snapfs.repository.pins import keys_of
from snapfs.results import Published


def republish(repository: Repository, ref: Ref, image_id: str) -> Published | None:
    """Point `ref` at the image, if it names that or a container that was started from it.

    Return None if the image must be published in full. That includes an image with packs that are
    missing, damaged or about to be collected, because publishing again is how those are repaired.
    It also includes a ref that is not trusted, because any head can claim to be the image.
    """
    refs = repository.refs
    with suppress(NotFoundError, CorruptError, UnsupportedError):
        if not refs.trust.may_sign_unasked(ref, target := refs.read(ref)):
            return None
        head = refs.head(target)
        if (made := description.of(head).fingerprint) and made.rootfs:
            head = refs.head(refs.resolve(ref._replace(id=made.rootfs)))
        image = description.of(head).image
        if set(head.description) != {"image"} or not image or image.id != image_id:
            return None
        if repository.records.damaged_packs().intersection(head.packs):
            return None
        if repository.pins.protect(keys_of(head)):
            return None
        sent = refs.point(ref, head, replace=False)
        return Published(
            ref=str(ref), id=head.id, entries=head.entries, bytes=head.bytes,
            new_bytes=0, uploaded_bytes=sent,
        )  # fmt: skip
    return None
