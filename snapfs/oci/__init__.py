"""Reading a root filesystem from a directory, a tar, an OCI layout, `docker save` or a registry.

`RootfsSource` is the entry point. `saved` and `registry` find an image, `manifest` reads its
documents, and `stack` turns its layers into a tree.
"""

import hashlib
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from snapfs.errors import NotFoundError, SnapfsError, UnsupportedError, UsageError
from snapfs.oci import saved, stack
from snapfs.oci.blobs import read_file
from snapfs.oci.flatten import LayerError
from snapfs.oci.layer import Layer
from snapfs.oci.manifest import Image, this_platform
from snapfs.oci.registry import reference
from snapfs.oci.registry.errors import RegistryDownError, RegistryError
from snapfs.restore.description import ImageSettings
from snapfs.settings import Settings
from snapfs.text import printable

if TYPE_CHECKING:  # `origin` is on the path of a restore, and must not load the publisher.
    from snapfs.oci.registry.pull import Pull
    from snapfs.publish.tree import Tree
    from snapfs.publish.writer import Writer

log = logging.getLogger(__name__)

# How long to wait for a registry if it is known which image it gave last time.
SHORT_DEADLINE = 3.0


class RootfsSource:
    """The value of --rootfs. An image is looked up once, so `origin` and `load` see the same one.

    It is DIR, TAR, oci:DIR[:TAG], docker-archive:FILE[:TAG] or docker://HOST/NAME[:TAG|@DIGEST].
    The folders in `leave_out` are left out of a DIR.
    """

    def __init__(self, spec: str, settings: Settings, leave_out: Iterable[str] = ()) -> None:
        self._spec, self._settings, self._leave_out = spec, settings, list(leave_out)
        self.remote = reference.parse(spec) if spec.lower().startswith(reference.PREFIX) else None
        self._pull: Pull | None = None
        self._local: Image | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pull:
            self._pull.close()

    def origin(self) -> str:
        """Return, without reading any layer, a value that changes whenever the files do.

        For an image it starts with the image's id, and so is the same on every machine. For one in
        a registry, its name and the platform follow. For a directory or a tar it is from `stat`.
        """
        with self._naming():
            if self.remote:
                return f"{self._pulling().id()} {self._remote_name()}"
            if image := self._image():
                return image.id
            return _stat_origin(self._spec, self._leave_out)

    def is_down(self) -> bool:
        """Ask the registry for the image, wait only briefly, and warn if it is unavailable."""
        with self._naming():
            try:
                self._pulling().id(SHORT_DEADLINE)
            except RegistryDownError as error:
                log.warning(
                    "using the image that %s named last time: %s.", self.remote, error.cause
                )
                return True
        return False

    def gave(self, origin: str) -> bool:
        """Return whether an earlier `origin` is of an image with this name in this registry."""
        return bool(self.remote) and origin.partition(" ")[2] == self._remote_name()

    def load(self, writer: "Writer") -> "tuple[Tree, ImageSettings]":
        """Return the tree and its settings. The writer's store is left out of a DIR."""
        from snapfs.publish.tree import Scan  # Here, so that `origin` doesn't load the publisher.

        spec = self._spec
        with self._naming():
            if image := self._image():
                settings = ImageSettings(id=image.id, **image.settings)
                return stack.tree_of(image.layers, writer, True), settings
            if os.path.isdir(spec):
                if os.path.exists(os.path.join(spec, "oci-layout")):
                    raise UsageError(f"it is an OCI layout. Give it as oci:{printable(spec)}")
                return Scan(spec, [writer.repository.url, *self._leave_out]), ImageSettings()
            size = os.path.getsize(spec) if os.path.isfile(spec) else None
            layer = Layer("", partial(read_file, spec), size)
            return stack.tree_of([layer], writer, False), ImageSettings()

    def _image(self) -> Image | None:
        if self.remote:
            return self._pulling().image()
        self._local = self._local or saved.image_at(self._spec)
        return self._local

    def _remote_name(self) -> str:
        return f"{self.remote} {this_platform()}"

    def _pulling(self) -> "Pull":
        from snapfs.oci.registry.pull import Pull  # It loads urllib3 and ssl, which is slow.

        assert self.remote
        self._pull = self._pull or Pull(self.remote, self._settings)
        return self._pull

    @contextmanager
    def _naming(self) -> Iterator[None]:
        start = f"can't use {self.remote or printable(self._spec)} as a root filesystem"
        try:
            yield
        except LayerError as error:
            advice = "Try again, or push it again" if self.remote else "Build or save it again"
            raise LayerError(f"{start}: {error}. {advice}.") from error
        except (NotFoundError, RegistryError, UnsupportedError, UsageError) as error:
            raise type(error)(f"{start}: {error}") from error
        except OSError as error:
            is_other = error.filename not in (None, self._spec)
            where = f"{printable(error.filename)}: " if is_other else ""
            raise SnapfsError(f"{start}: {where}{error.strerror}") from error


def content_of(origin: str) -> str:
    """Return the part of an origin that identifies the files, wherever they came from."""
    return origin.partition(" ")[0]


def _stat_origin(spec: str, leave_out: Iterable[str]) -> str:
    """Hash the status of every file. That includes the ctime, which no program can set back."""
    if not (os.path.isdir(spec) or os.path.isfile(spec)):
        raise UsageError("it can be read only once. Give it to `snapfs publish` first.")
    hasher = hashlib.sha256()
    own = set(map(os.path.realpath, leave_out))
    waiting = [(os.path.realpath(spec), "")]
    while waiting:
        path, name = waiting.pop()
        if path in own:
            continue
        found = os.lstat(path)
        facts = (name, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        hasher.update(ascii(facts).encode())
        if stat.S_ISDIR(found.st_mode):
            waiting += [(f"{path}/{child}", child) for child in sorted(os.listdir(path))]
    return f"stat:{hasher.hexdigest()}"
