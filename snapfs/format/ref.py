"""Refs: the names that people give snapshots, and the record that each one is stored as."""

import re
from typing import NamedTuple

import msgspec

from snapfs.errors import UsageError
from snapfs.format import keys, record

DEFAULT_TAG = "latest"

_WORD = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_ID = re.compile(r"[0-9a-f]{64}")


class Ref(NamedTuple):
    name: str
    tag: str = DEFAULT_TAG
    id: str | None = None  # If it is set, it selects the snapshot and the tag is ignored.

    @classmethod
    def parse(cls, text: str) -> "Ref":
        named, pinned, id = text.partition("@")
        name, tagged, tag = named.partition(":")
        if not _WORD.fullmatch(name) or (tagged and not _WORD.fullmatch(tag)):
            raise UsageError(
                f"{text[:300]!r} is not a ref. Write name, name:tag or name@id, where a name or "
                "tag has up to 128 letters, digits, '_', '.' or '-' and doesn't start with the "
                "last two."
            )
        if pinned and not _ID.fullmatch(id.lower()):
            raise UsageError(
                f"{id[:300]!r} is not a snapshot id. Give all 64 hex digits, as `snapfs ls` shows."
            )
        return cls(name, tag or DEFAULT_TAG, id.lower() or None)

    @classmethod
    def parse_name(cls, text: str) -> "Ref":
        """Parse a ref that is to be written."""
        ref = cls.parse(text)
        if ref.id:
            raise UsageError(f"an id follows from the content and can't be chosen: use {ref.name}.")
        return ref

    @classmethod
    def from_key(cls, key: str) -> "Ref | None":
        name, _, tag = key.removeprefix(keys.REFS).partition("/")
        return cls(name, tag) if _WORD.fullmatch(name) and _WORD.fullmatch(tag) else None

    @property
    def key(self) -> str:
        return f"{keys.REFS}{self.name}/{self.tag}"

    def __str__(self) -> str:
        return f"{self.name}@{self.id}" if self.id else f"{self.name}:{self.tag}"


class Target(msgspec.Struct, frozen=True):
    """What a ref points at."""

    digest: record.Digest
    created: record.Count = 0  # Seconds since 1970, by the writer's clock.
    # A copy of the head, for when a collection may be about to delete `snapshots/ID`.
    spare: bytes = b""
    signature: bytes = b""  # An Ed25519 public key, then its signature. Empty if it is unsigned.
    automatic: bool = False  # Whether only `run`, `serve` or a pod has ever moved the ref.

    @property
    def id(self) -> str:
        return self.digest.hex()

    def serialize(self) -> bytes:
        fields = msgspec.structs.asdict(self)
        for optional in ("signature", "automatic"):
            if not fields[optional]:
                del fields[optional]
        return record.serialize("ref", fields)

    @classmethod
    def parse(cls, data: bytes, what: str) -> "Target":
        return record.parse("ref", data, cls, what)
