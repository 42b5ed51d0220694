"""Reading a root filesystem from a directory, a tar, an OCI layout or `docker save`.

Nothing is unpacked to disk. The layers' entries are flattened in memory, and only then are the
lower layers read again for the files that survived: so what a layer deletes, such as a build's
secrets, never reaches the store. The top layer is read only once, so a plain tar may be a pipe.
"""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from snapfs.errors import NotFoundError, SnapfsError, UnsupportedError, UsageError
from snapfs.oci.blobs import open_blobs, read_file
from snapfs.oci.flatten import Flattener, LayerError, Member, check_count
from snapfs.oci.layer import Layer, entries
from snapfs.oci.manifest import Image, find_image
from snapfs.restore.description import ImageSettings
from snapfs.text import printable

if TYPE_CHECKING:  # `identify` is on the path of a restore, and must not load the publisher.
    from snapfs.publish.content import Content
    from snapfs.publish.tree import Tree
    from snapfs.publish.writer import Writer

_PREFIXES = ("oci", "oci-archive", "docker-archive")

_EntryIndex = tuple[int, int]  # Which layer, and which of its entries.


def load_rootfs(
    spec: str, writer: "Writer", leave_out: Iterable[str] = ()
) -> "tuple[Tree, ImageSettings]":
    """Return the tree of DIR, TAR, oci:DIR[:TAG] or docker-archive:FILE[:TAG], and its settings.

    The writer's store and the folders in `leave_out` are left out of a DIR.
    """
    from snapfs.publish.tree import Scan  # Here, so that `identify` doesn't load the publisher.

    with _naming(spec):
        if image := _image(spec):
            return _flatten(image.layers, writer, True), ImageSettings(
                id=image.id, **image.settings
            )
        if os.path.isdir(spec):
            if os.path.exists(os.path.join(spec, "oci-layout")):
                raise UsageError(f"it is an OCI layout. Give it as oci:{printable(spec)}")
            return Scan(spec, [writer.repository.url, *leave_out]), ImageSettings()
        size = os.path.getsize(spec) if os.path.isfile(spec) else None
        return _flatten([Layer("", partial(read_file, spec), size)], writer, False), ImageSettings()


def identify(spec: str, leave_out: Iterable[str] = ()) -> str:
    """Return, without reading any layer, a value that changes whenever the root filesystem does.

    For an image it is the same on every machine. For a directory or a tar it comes from `stat`,
    and includes the ctime, which no program can set back.
    """
    with _naming(spec):
        if image := _image(spec):
            return image.id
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


def _image(spec: str) -> Image | None:
    prefix, _, rest = spec.partition(":")
    if prefix not in _PREFIXES or not rest:
        if not os.path.exists(spec):
            raise NotFoundError(
                "there is no such file or directory. Give a directory, a tar file, oci:DIR[:TAG] "
                "or docker-archive:FILE. For an image in a registry, `docker save` it first."
            )
        return None
    # Paths and tags may both hold colons: the path is the longest prefix that exists.
    path = rest
    while not os.path.exists(path):
        path, colon, _ = path.rpartition(":")
        if not colon:
            raise NotFoundError("there is no such file or directory. Check the path.")
    return find_image(open_blobs(path), rest[len(path) + 1 :] or None)


def _flatten(layers: list[Layer], writer: "Writer", whiteouts: bool) -> "Tree":
    # Each layer is read once, however often it occurs, and in the order of its archive: a
    # compressed one can't be read from the middle.
    firsts: dict[tuple[str | None, str | None], int] = {}
    stack = [firsts.setdefault((layer.digest, layer.diff_id), n) for n, layer in enumerate(layers)]
    members: dict[int, list[Member[_EntryIndex]]] = {
        number: [] for number in sorted(firsts.values(), key=lambda number: layers[number].offset)
    }
    contents: dict[_EntryIndex, Content] = {}
    count = 0
    for number in members:
        with _within(layers[number]):
            for position, (entry, data) in enumerate(entries(layers[number])):
                check_count(count := count + 1)
                members[number].append(Member(entry, (number, position)))
                if number == stack[-1] and stat.S_ISREG(entry.mode) and not entry.link:
                    contents[number, position] = writer.write(data)

    flat: Flattener[_EntryIndex] = Flattener()
    for number in stack:
        with _within(layers[number]):
            flat.apply(members[number], whiteouts)
        if not whiteouts:
            _refuse_saved_image({member.entry.path for member in members[number]})

    wanted = {place for entry, place in flat if place and stat.S_ISREG(entry.mode)} - set(contents)
    needed = {number for number, _ in wanted}
    for number in filter(needed.__contains__, members):
        layer = layers[number]
        # The digest of the stored bytes is enough to show that they are the same as before.
        again = layer._replace(diff_id=None) if layer.digest else layer
        with _within(layer):
            for position, (_, data) in enumerate(entries(again, warn=False)):
                if (number, position) in wanted:
                    contents[number, position] = writer.write(data)

    def load(place: _EntryIndex, _: "Writer") -> "Content":
        return contents[place]

    return (
        (entry, partial(load, place) if place and stat.S_ISREG(entry.mode) else None)
        for entry, place in flat
    )


def _refuse_saved_image(paths: set[bytes]) -> None:
    has_layer = any(path.endswith(b"/layer.tar") for path in paths)
    if b"oci-layout" in paths or (b"manifest.json" in paths and has_layer):
        raise UsageError("it is a saved image. Put docker-archive: before its path.")


@contextmanager
def _within(layer: Layer) -> Iterator[None]:
    try:
        yield
    except LayerError as error:
        raise LayerError(f"{layer.name}: {error}" if layer.name else str(error)) from error


@contextmanager
def _naming(spec: str) -> Iterator[None]:
    start = f"can't use {printable(spec)} as a root filesystem"
    try:
        yield
    except LayerError as error:
        raise LayerError(f"{start}: {error}. Build or save it again.") from error
    except (NotFoundError, UnsupportedError, UsageError) as error:
        raise type(error)(f"{start}: {error}") from error
    except OSError as error:
        where = f"{printable(error.filename)}: " if error.filename not in (None, spec) else ""
        raise SnapfsError(f"{start}: {where}{error.strerror}") from error
