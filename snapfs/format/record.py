"""Records, the envelope of what a store holds: a line that names the kind, a body, a checksum."""

from typing import Annotated, Protocol, TypeVar

import msgspec

from snapfs.chunker.ids import ID_SIZE, Bytes, chunk_id
from snapfs.errors import CorruptError, PlainObjectError, UnsupportedError, WrongKeyError
from snapfs.text import printable

VERSION = 1
ENCRYPTED = "encrypted"  # The only required feature that this release knows.
NOT_AUTHENTIC = "it was changed, or is in the place of another"
_MAX_LINE = 256

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Digest = Annotated[bytes, msgspec.Meta(min_length=ID_SIZE, max_length=ID_SIZE)]
PackId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]

encode = msgspec.msgpack.encode


class ObjectCipher(Protocol):
    """Encrypts under the key of one object. `snapfs.crypto.cipher` has the construction."""

    def encrypt(self, data: Bytes, context: bytes) -> Bytes: ...

    def decrypt(self, message: Bytes, context: bytes) -> bytes | None: ...


def decode(data: Bytes, shape: type[T], what: str) -> T:
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(what, str(error)) from error


def first_line(kind: str, *features: str) -> bytes:
    return " ".join([f"snapfs {VERSION}", kind, *features]).encode() + b"\n"


def serialize(kind: str, body: object, *features: str) -> bytes:
    data = first_line(kind, *features) + encode(body)
    return data + chunk_id(data)


def parse(kind: str, data: bytes, shape: type[T], what: str) -> T:
    """Check and decode a plain record. `what` names it in errors."""
    found, features, body = _split(data, what)
    if features:
        raise locked(what)
    if found != kind.encode():
        raise damaged(what, f"it is a {printable(found)}, not a {kind}")
    return decode(body, shape, what)


def encrypt(serialized: bytes, cipher: ObjectCipher) -> bytes:
    """Wrap a plain record in an encrypted one of the same kind."""
    kind = serialized[: serialized.index(b"\n")].split()[2].decode()
    return serialize(kind, cipher.encrypt(serialized, kind.encode()), ENCRYPTED)


def decrypt(data: bytes, cipher: ObjectCipher, what: str) -> bytes:
    """Return the plain record inside an encrypted one."""
    kind, features, body = _split(data, what)
    if not features:
        raise PlainObjectError(
            f"{what} is not encrypted, though its store is, so it is not trusted. An earlier "
            "release may have written it. `snapfs verify` names all such objects."
        )
    if (plain := cipher.decrypt(decode(body, bytes, what), kind)) is None:
        raise damaged(what, NOT_AUTHENTIC)
    return plain


def is_encrypted(data: bytes, what: str) -> bool:
    return bool(_split(data, what)[1])


def _split(data: bytes, what: str) -> tuple[bytes, list[bytes], memoryview]:
    """Check a record's envelope, and return its kind, its features and its body."""
    end = data.find(b"\n", 0, _MAX_LINE)
    words = data[: max(end, 0)].split(b" ")
    if len(words) < 3 or words[0] != b"snapfs":
        raise damaged(what, "it doesn't start like a snapfs object")
    # The checksum comes first, so that a flipped bit isn't taken for a new version.
    if chunk_id(memoryview(data)[:-ID_SIZE]) != data[-ID_SIZE:]:
        raise damaged(what, "its checksum is wrong")
    _, version, kind, *features = words
    if version != b"%d" % VERSION:
        raise _unsupported(what, f"format version {printable(version)}")
    for feature in features:
        if feature != ENCRYPTED.encode():
            raise _unsupported(what, f"the feature {printable(feature)}")
    return kind, features, memoryview(data)[end + 1 : -ID_SIZE]


def damaged(what: str, why: str) -> CorruptError:
    return CorruptError(
        f"{what} is damaged: {why}. Run `snapfs verify`, then publish the affected snapshots again."
    )


def locked(what: str) -> WrongKeyError:
    return WrongKeyError(f"{what} is encrypted, and no key is set. Set key_file or key_command.")


def _unsupported(what: str, need: str) -> UnsupportedError:
    return UnsupportedError(f"{what} needs {need}, which this snapfs doesn't know. Upgrade snapfs.")
