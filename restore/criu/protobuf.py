"""Just enough of the protobuf wire format for CRIU's images.

The protobuf library and CRIU's generated classes take longer to import than all images of a large
process take to read with this.
"""

from collections.abc import Iterator, Mapping

from snapfs.restore.errors import ImageError

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Message:
    """Fields by number. As in protobuf, a missing field is empty and the last value wins."""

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
