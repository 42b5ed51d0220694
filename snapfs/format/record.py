"""Records, the envelope of what a store holds: a line that names the kind, a body, a checksum."""

from typing import Annotated, TypeVar

import msgspec

from snapfs.chunker.ids import ID_SIZE, Bytes, chunk_id
from snapfs.errors import CorruptError, UnsupportedError
from snapfs.text import printable

VERSION = 1
FEATURES: frozenset[bytes] = frozenset()  # The required features that this release knows.
_MAX_LINE = 256

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Digest = Annotated[bytes, msgspec.Meta(min_length=ID_SIZE, max_length=ID_SIZE)]
PackId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]

encode = msgspec.msgpack.encode


def decode(data: Bytes, shape: type[T], what: str) -> T:
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(what, str(error)) from error


def first_line(kind: str) -> bytes:
    return f"snapfs {VERSION} {kind}\n".encode()


def serialize(kind: str, body: object) -> bytes:
    data = first_line(kind) + encode(body)
    return data + chunk_id(data)


def parse(kind: str, data: bytes, shape: type[T], what: str) -> T:
    """Check and decode a record. `what` names it in errors."""
    end = data.find(b"\n", 0, _MAX_LINE)
    words = data[: max(end, 0)].split(b" ")
    if len(words) < 3 or words[0] != b"snapfs":
        raise damaged(what, "it doesn't start like a snapfs object")
    # The checksum comes first, so that a flipped bit isn't taken for a new version.
    if chunk_id(memoryview(data)[:-ID_SIZE]) != data[-ID_SIZE:]:
        raise damaged(what, "its checksum is wrong")
    _, version, found, *features = words
    if version != b"%d" % VERSION:
        raise _unsupported(what, f"format version {printable(version)}")
    for feature in features:
        if feature not in FEATURES:
            raise _unsupported(what, f"the feature {printable(feature)}")
    if found != kind.encode():
        raise damaged(what, f"it is a {printable(found)}, not a {kind}")
    return decode(memoryview(data)[end + 1 : -ID_SIZE], shape, what)


def damaged(what: str, why: str) -> CorruptError:
    return CorruptError(
        f"{what} is damaged: {why}. Run `snapfs verify`, then publish the affected snapshots again."
    )


def _unsupported(what: str, need: str) -> UnsupportedError:
    return UnsupportedError(f"{what} needs {need}, which this snapfs doesn't know. Upgrade snapfs.")
