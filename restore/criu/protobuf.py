"""Just enough of the protobuf wire format for CRIU's images.

Importing the protobuf library and CRIU's generated classes takes longer than this module needs to
read all the images of a large process.
"""

from collections.abc import Iterator, Mapping

from snapfs.restore.errors import ImageError

# The wire types. A field's key is its number, followed by three bits of wire type.
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {_FIXED64: 8, _FIXED32: 4}

# A field's new value. A list holds the values of a repeated field, and None removes the field.
Change = int | bytes | list[int] | None


class Message:
    """A decoded message, whose fields are looked up by the numbers in the module `fields`.

    As in protobuf, a missing field reads as zero or empty, and a field that occurs several times
    has its last value. `numbers` and `messages` return all values of a repeated field.
    """

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.fields = dict(_decode(raw))

    def number(self, field: int) -> int:
        value = self.fields.get(field, 0)
        if not isinstance(value, int):
            raise ImageError("a field has the wrong type")
        return value

    def text(self, field: int) -> bytes:
        value = self.fields.get(field, b"")
        if not isinstance(value, bytes):
            raise ImageError("a field has the wrong type")
        return value

    def message(self, field: int) -> "Message":
        return Message(self.text(field))

    def numbers(self, field: int) -> list[int]:
        return [value for at, value in _decode(self.raw) if at == field and isinstance(value, int)]

    def messages(self, field: int) -> Iterator["Message"]:
        for at, value in _decode(self.raw):
            if at == field and isinstance(value, bytes):
                yield Message(value)

    def edited(self, changes: Mapping[int, Change]) -> bytes:
        """Encode the message with some fields replaced. All others keep their exact bytes."""
        parts, at = [], 0
        while at < len(self.raw):
            field, end = _skip(self.raw, at)
            if field not in changes:
                parts.append(self.raw[at:end])
            at = end
        for field, change in changes.items():
            values = change if isinstance(change, list) else [change]
            parts += (encode({field: value}) for value in values if value is not None)
        return b"".join(parts)


def encode(fields: Mapping[int, int | bytes]) -> bytes:
    return b"".join(
        _varint(field << 3 | _VARINT) + _varint(value)
        if isinstance(value, int)
        else _varint(field << 3 | _BYTES) + _varint(len(value)) + value
        for field, value in fields.items()
    )


def _decode(raw: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(raw):
        key, at = _read_varint(raw, at)
        field, kind = key >> 3, key & 7
        if kind == _VARINT:
            value, at = _read_varint(raw, at)
            yield field, value
            continue
        if kind == _BYTES:
            size, at = _read_varint(raw, at)
        elif kind in _FIXED_SIZES:
            size = _FIXED_SIZES[kind]
        else:
            raise ImageError("a field has an unknown type")
        if at + size > len(raw):
            raise ImageError("a field is cut short")
        yield field, raw[at : at + size]
        at += size


def _skip(raw: bytes, at: int) -> tuple[int, int]:
    """Return the number and the end of the field at `at`, in a message that is known to decode."""
    key, at = _read_varint(raw, at)
    field, kind = key >> 3, key & 7
    if kind in _FIXED_SIZES:
        return field, at + _FIXED_SIZES[kind]
    value, at = _read_varint(raw, at)
    return field, at + value if kind == _BYTES else at


def _read_varint(raw: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    for byte in raw[at : at + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    raise ImageError("a number is cut short or too long")


def _varint(value: int) -> bytes:
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])
