"""Whether --rootfs is still the root filesystem that a ref has, and publishing it if it is not.

An origin, from `RootfsSource.origin`, tells that without reading any file. A container's snapshot
notes the origin of its rootfs, and so does each worker for the rootfs that it last saw in a ref.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from snapfs.errors import SnapfsError
from snapfs.format import description
from snapfs.format.ref import Ref
from snapfs.reader import Reader, Snapshot
from snapfs.restore.description import Description
from snapfs.settings import Settings
from snapfs.warm import names
from snapfs.warm.fingerprint.code import identify

if TYPE_CHECKING:
    from snapfs.oci import RootfsSource


class RefRootfs:
    def __init__(self, reader: Reader, ref: Ref, source: "RootfsSource | None") -> None:
        self._reader, self._ref, self._source = reader, ref, source
        # A registry is asked later, since how long to wait for it depends on what the ref holds.
        self._origin = source.origin() if source and not source.remote else None
        # This file remembers which rootfs the ref had when this worker last saw it. That avoids
        # publishing an unchanged --rootfs again. It also keeps a container's command from running
        # on the host when the store can't be reached to say that the ref is a container.
        name = identify([reader.settings.store, str(ref)])
        self._note = os.path.join(reader.settings.state, "fingerprints", f"{name}.rootfs")
        self.last_id: str | None = None
        self._last_origin: str | None = None
        # The note also says which signers were allowed then. With others, its rootfs isn't trusted.
        self._signers = _signers(reader.settings)
        self.was_container = False
        with suppress(OSError, ValueError, TypeError), open(self._note, "rb") as file:
            last_id, last_origin, *signers = json.load(file)
            self.was_container = bool(last_id)
            if signers == self._signers:
                self.last_id, self._last_origin = last_id, last_origin

    def remember(self, rootfs: str | None) -> str | None:
        """Note that the ref has the rootfs with this id, and return its origin if that is known."""
        origin = self._origin or (self._last_origin if rootfs == self.last_id else None)
        noted = self.was_container, self.last_id, self._last_origin
        if (bool(rootfs), rootfs, origin) != noted:
            with suppress(OSError):
                os.makedirs(os.path.dirname(self._note), 0o700, exist_ok=True)
                with open(self._note, "w", encoding="ascii") as file:
                    file.write(json.dumps([rootfs, origin, *self._signers]))
        return origin

    def must_use_last(self) -> bool:
        """Return whether `last_id` came from the name in --rootfs, whose registry is down now."""
        source, last = self._source, self._last_origin
        return bool(source and last and source.gave(last) and source.is_down())

    def is_current(self, newest: Snapshot) -> bool:
        """Return whether --rootfs is absent, or is known to have the files of the ref's rootfs."""
        if not (source := self._source):
            return True
        from snapfs.oci import content_of
        from snapfs.oci.registry.errors import RegistryDownError

        rootfs, made = names.rootfs_of(newest.head), names.fingerprint(newest.head)
        noted = self._last_origin if rootfs and rootfs == self.last_id else None
        earlier = [origin for origin in (made.origin if made else None, noted) if origin]
        last = next(filter(source.gave, earlier), None)
        # A digest always names the same image. A tag is taken to while its registry is down.
        if last and source.remote and (source.remote.digest or source.is_down()):
            self._origin = last
            return True
        try:
            self._origin = self._origin or source.origin()
        except RegistryDownError as error:
            if not rootfs:
                raise
            advice = f"To start the image that {self._ref} has now, leave out --rootfs."
            raise RegistryDownError(f"{error} {advice}") from error
        known = chain(earlier, self._image_id(newest, rootfs))
        return content_of(self._origin) in map(content_of, known)

    def publish(self, settings: Settings) -> str:
        """Publish --rootfs under the ref to the store in `settings`, and return its id."""
        from snapfs.publish import tree
        from snapfs.publish.writer import Writer

        assert self._source
        if self._source.remote:  # Its origin may be unknown so far, or only the one from last time.
            self._origin = self._source.origin()
        with Writer(settings, automatic=True) as writer:
            files, image = self._source.load(writer)
            name = self._ref._replace(id=None)
            whole = tree.merge({b"rootfs": files})
            described = description.to_json(Description(image=image))
            return tree.publish_tree(writer, name, whole, described)["id"]

    def compute_id(self) -> str:
        """Return the id of --rootfs without writing to the store.

        A fresh copy of the same files has another origin, but still gets the same id.
        """
        from tempfile import TemporaryDirectory

        settings = self._reader.settings
        os.makedirs(settings.state, 0o700, exist_ok=True)
        with TemporaryDirectory(prefix="rootfs-", dir=settings.state) as folder:
            scratch = settings.for_scratch_store(f"{folder}/store")
            return self.publish(scratch._replace(cache=f"{folder}/cache"))

    def _image_id(self, newest: Snapshot, rootfs: str | None) -> Iterator[str]:
        """Yield the id of the image that the rootfs is. It may take a request, so it comes last."""
        with suppress(SnapfsError):
            if rootfs and rootfs != newest.id:
                newest = self._reader.open(self._ref._replace(id=rootfs), hot=False)
            image = description.of(newest.head).image
            if newest.head.kind == "image" and image and image.id:
                yield image.id


def _signers(settings: Settings) -> list[str]:
    """Return a hash of the keys that are allowed now, or nothing if all refs are."""
    if not (path := settings.allowed_signers):
        return []
    from snapfs.crypto.signers import AllowedSigners

    return [identify(AllowedSigners(path).valid_keys())]
