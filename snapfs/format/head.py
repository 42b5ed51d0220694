"""A snapshot's head: the record that holds its root metadata block and lists all of its packs."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec

from snapfs.chunker import codec
from snapfs.chunker.ids import chunk_id
from snapfs.errors import SnapfsError
from snapfs.format import limits, record
from snapfs.format.block import MetadataBlock
from snapfs.format.pack import ChunkSize


class _IdInput(msgspec.Struct, array_like=True):
    """A snapshot's id is the hash of this structure's encoding."""

    root: record.Digest
    size: record.Count
    description: Annotated[str, msgspec.Meta(max_length=limits.DESCRIPTION)]


class _HeadBody(msgspec.Struct):
    identity: bytes
    root: bytes  # The root metadata block, encoded like a chunk.
    root_size: ChunkSize
    packs: list[record.PackId]


class Head:
    """A checked head. `serialized` is the object as it is stored.

    `description` is plain JSON, so that a copy keeps keys that this release doesn't know. Code that
    needs its meaning calls `snapfs.format.description.of`.
    """

    def __init__(self, serialized: bytes, expected_id: str | None = None) -> None:
        what = f"snapshot {expected_id}" if expected_id else "a snapshot"
        body = record.parse("head", serialized, _HeadBody, what)
        self.id = chunk_id(body.identity).hex()
        if expected_id not in (None, self.id):
            raise record.damaged(what, "its content has another id")
        identity = record.decode(body.identity, _IdInput, what)
        try:
            self.description: dict[str, Any] = json.loads(identity.description)
            self.root = MetadataBlock.decode(codec.decode(body.root, body.root_size), identity.root)
        except (codec.CodecError, ValueError, RecursionError) as error:
            raise record.damaged(what, str(error)) from error
        if not isinstance(self.description, dict):
            raise record.damaged(what, "its description is not a JSON object")
        if self.root.keys[:1] != [b"\0"] or self.root.weight > limits.ENTRIES:
            raise record.damaged(what, f"it has no root, or over {limits.ENTRIES} entries")
        self.serialized = serialized
        self.packs = body.packs
        self.entries = self.root.weight
        self.bytes = identity.size  # Of all regular files, holes included, each inode once.

    @property
    def kind(self) -> str:
        """Say in one word what the snapshot is."""
        has_rootfs = "image" in self.description or "container" in self.description
        if "runtime" in self.description:
            return "container" if has_rootfs else "process"
        return "image" if has_rootfs else "files"


def build(
    root: tuple[bytes, bytes], size: int, description: Mapping[str, Any], packs: Iterable[str]
) -> Head:
    digest, data = root
    text = json.dumps(description, sort_keys=True, separators=(",", ":"), allow_nan=False)
    if len(text) > limits.DESCRIPTION:
        raise SnapfsError(f"the snapshot's description is over {limits.DESCRIPTION} bytes.")
    identity = record.encode(_IdInput(digest, min(size, limits.FILE), text))
    body = _HeadBody(identity, codec.encode(data), len(data), sorted(packs))
    return Head(record.serialize("head", body))
