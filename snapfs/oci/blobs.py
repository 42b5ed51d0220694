"""The files that an image is made of, in a folder or inside a tar, by name."""

import json
import os
import posixpath
from collections.abc import Iterator
from typing import Any, Protocol

from snapfs import text
from snapfs.oci.flatten import MAX_SYMLINKS, LayerError
from snapfs.oci.layer import MAX_HEADER_BYTES, TarStream
from snapfs.oci.stream import ForwardReader, blocks_of, checked, decompressed, is_compressed

# Registries refuse manifests over 4 MiB; a configuration with a long history can be larger.
MAX_JSON_BYTES = 16 << 20
# The first pass over a compressed archive keeps its JSON files in memory, up to this many bytes.
# That is enough for hundreds of images.
KEPT_JSON_BYTES = 16 << 20


class MissingBlobError(LayerError):
    """An image lists a file that it doesn't have."""


class Blobs(Protocol):
    def size(self, name: str) -> int | None:
        """Return a file's size, or None if there is no such regular file."""

    def offset(self, name: str) -> int:
        """Return where a file lies. Files are cheapest to read in this order."""

    def read(self, name: str) -> Iterator[bytes]: ...


def open_blobs(path: str) -> Blobs:
    return _FolderBlobs(path) if os.path.isdir(path) else _ArchiveBlobs(path)


def read_file(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from blocks_of(file)


def read_json(blobs: Blobs, name: str, digest: str | None = None) -> Any:
    size = blobs.size(name)
    if size is None:
        raise MissingBlobError(f"{text.printable(name)}: it is missing")
    try:
        if size > MAX_JSON_BYTES:
            raise LayerError(f"it is over the limit of {text.size(MAX_JSON_BYTES)}")
        return json.loads(b"".join(checked(blobs.read(name), digest, "digest")))
    except (ValueError, RecursionError) as error:
        raise LayerError(f"{text.printable(name)} is not valid JSON ({error})") from error
    except LayerError as error:
        raise LayerError(f"{text.printable(name)}: {error}") from error


class _FolderBlobs:
    def __init__(self, path: str) -> None:
        self._path = path

    def size(self, name: str) -> int | None:
        path = os.path.join(self._path, name)
        inside = not posixpath.normpath(name).startswith(("/", "../"))
        return os.path.getsize(path) if inside and os.path.isfile(path) else None

    def offset(self, name: str) -> int:
        return 0

    def read(self, name: str) -> Iterator[bytes]:
        return read_file(os.path.join(self._path, name))


class _ArchiveBlobs:
    """Files in a tar. A compressed one is inflated from its start again only to seek backwards."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._files: dict[str, tuple[int, int]] = {}
        self._links: dict[str, str] = {}
        self._json: dict[int, bytes] = {}  # By offset.
        self._rest: ForwardReader | None = None  # What follows the file that was read last.
        room = KEPT_JSON_BYTES
        if not os.path.isfile(path):
            raise LayerError("it is not a regular file, and an image's parts are read out of order")
        with open(path, "rb") as file:
            self._compressed = is_compressed(file.read(4))
            file.seek(0)
            blocks = decompressed(blocks_of(file))
            stream = TarStream(blocks, os.path.getsize(path), None if self._compressed else file)
            for header in stream.headers(needs_end=False):
                name = posixpath.normpath(header.name)
                if header.isreg():
                    self._files[name] = (header.offset_data, header.size)
                    if self._compressed and 0 < header.size <= min(room, MAX_HEADER_BYTES):
                        data = stream.read(header.size)
                        if data.startswith((b"{", b"[")):
                            self._json[header.offset_data] = data
                            room -= header.size
                elif header.issym():  # How `docker save` stores a layer that occurs twice.
                    self._links[name] = posixpath.join(posixpath.dirname(name), header.linkname)
                elif header.islnk():
                    self._links[name] = header.linkname

    def size(self, name: str) -> int | None:
        found = self._files.get(self._resolve(name))
        return None if found is None else found[1]

    def offset(self, name: str) -> int:
        return self._files[self._resolve(name)][0]

    def read(self, name: str) -> Iterator[bytes]:
        offset, size = self._files[self._resolve(name)]
        if offset in self._json:
            yield self._json[offset]
        elif self._compressed:
            stream, self._rest = self._rest, None
            if stream is None or stream.tell() > offset:
                stream = ForwardReader(decompressed(read_file(self._path)))
            stream.seek(offset)
            yield from blocks_of(stream, size)
            self._rest = stream
        else:
            with open(self._path, "rb") as file:
                file.seek(offset)
                yield from blocks_of(file, size)

    def _resolve(self, name: str) -> str:
        for _ in range(MAX_SYMLINKS):
            name = posixpath.normpath(name)
            if name not in self._links:
                break
            name = self._links[name]
        return name
