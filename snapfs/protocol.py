"""How snapfs's processes talk to each other: typed messages, each one line of JSON.

A replica or a mount can outlive an upgrade, so the two ends may be different releases. Every
message therefore carries the protocol's version. A field with a default may be added within a
version, because readers ignore fields that they don't know. Any other change needs a new version.
"""

import json
from typing import Any, Self

import msgspec

from snapfs import errors
from snapfs.errors import SnapfsError, UnsupportedError

VERSION = 1

_KINDS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}


class Outcome(msgspec.Struct, kw_only=True):
    """How a request went. An error keeps its class, so nobody has to search its text."""

    error: str | None = None
    kind: str = SnapfsError.__name__

    @classmethod
    def of(cls, error: SnapfsError) -> Self:
        return cls().failed(error)

    def failed(self, error: SnapfsError) -> Self:
        """Return a copy that carries this error."""
        return msgspec.structs.replace(self, error=str(error), kind=type(error).__name__)

    def check(self) -> None:
        """Raise the error, if there is one."""
        if self.error is not None:
            raise _KINDS.get(self.kind, SnapfsError)(self.error)


def encode(message: msgspec.Struct) -> bytes:
    # msgspec's own JSON encoder refuses paths and variables that are not valid UTF-8.
    fields = msgspec.to_builtins(message, enc_hook=_plain)
    return json.dumps({"version": VERSION, **fields}).encode() + b"\n"


def decode(line: bytes, shape: Any) -> Any:
    """Return a message of the class, or the union of classes, `shape`. Raises ValueError."""
    return convert(json.loads(line), shape)


def convert(fields: object, shape: Any) -> Any:
    """Do as `decode`, for JSON that has been parsed already."""
    # The first release sends no version.
    if isinstance(fields, dict) and (version := fields.get("version", 1)) != VERSION:
        raise UnsupportedError(
            f"one snapfs process speaks protocol version {version}, and the other speaks "
            f"{VERSION}. Use the release that started it, or restart it."
        )
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error


def _plain(value: object) -> object:
    """Turn a subclass of `str`, `int` or `float`, as parsers of settings return, into its base."""
    return json.loads(json.dumps(value))
