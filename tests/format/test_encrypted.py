"""No byte of an encrypted record or pack can change unnoticed, even under a new checksum."""

import pytest

from snapfs.chunker import codec
from snapfs.chunker.ids import chunk_id
from snapfs.crypto.cipher import Cipher
from snapfs.errors import CorruptError, UnsupportedError
from snapfs.format import pack, record

MASTER, PACK = bytes(32), "0" * 32


def flips(data):
    for bit in range(8 * len(data)):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        yield bytes(changed)


def test_every_bit_of_a_record_is_checked():
    cipher, plain = Cipher(MASTER, "pins/a"), record.serialize("pin", ["packs/a"])
    stored = record.encrypt(plain, cipher)
    assert record.decrypt(stored, cipher, "it") == plain
    for changed in flips(stored):
        with pytest.raises(CorruptError):
            record.decrypt(changed, cipher, "it")
    for changed in flips(stored[:-32]):
        # Under a right checksum, another version or feature looks like a later release's.
        with pytest.raises((CorruptError, UnsupportedError)):
            record.decrypt(changed + chunk_id(changed), cipher, "it")


def test_a_chunk_opens_only_unchanged_and_in_its_own_place():
    cipher = Cipher(MASTER, f"packs/{PACK}")
    builder = pack.PackBuilder(PACK, cipher)
    chunk, other = (builder.add(chunk_id(data), 3, codec.encode(data)) for data in (b"one", b"two"))
    whole = b"".join(builder.finish())
    stored = whole[chunk.offset : chunk.end]
    assert chunk.decode(chunk.decrypt(stored, cipher)) == b"one"
    for changed in [*flips(stored), whole[other.offset : other.end], codec.encode(b"one")]:
        with pytest.raises(CorruptError, match=record.NOT_AUTHENTIC):
            chunk.decrypt(changed, cipher)
    with pytest.raises(CorruptError, match=record.NOT_AUTHENTIC):
        chunk.decrypt(stored, Cipher(MASTER, "packs/" + "1" * 32))
