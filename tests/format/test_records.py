"""The envelope, refs and packs."""

import pytest

from snapfs.chunker import codec
from snapfs.chunker.ids import chunk_id
from snapfs.errors import CorruptError, UnsupportedError, UsageError
from snapfs.format import pack, record
from snapfs.format.ref import Ref


def with_line(line):
    data = line + record.encode(["body"])
    return data + chunk_id(data)


def test_any_flipped_bit_or_cut_is_damage():
    serialized = record.serialize("pin", ["body"])
    assert record.parse("pin", serialized, list[str], "it") == ["body"]
    for at in range(len(serialized)):
        for bad in (
            serialized[:at],
            serialized[:at] + bytes([serialized[at] ^ 2]) + serialized[at + 1 :],
        ):
            with pytest.raises(CorruptError, match="it is damaged"):
                record.parse("pin", bad, list[str], "it")


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        (b"snapfs 2 pin\n", UnsupportedError, "format version 2.*Upgrade"),
        (b"snapfs 1 pin encryption\n", UnsupportedError, "the feature encryption"),
        (b"snapfs 1 ref\n", CorruptError, "a ref, not a pin"),
    ],
)
def test_what_is_unknown_is_refused_by_name(line, error, message):
    with pytest.raises(error, match=message):
        record.parse("pin", with_line(line), list[str], "it")


def test_refs_parse():
    assert Ref.parse("model") == Ref("model", "latest")
    assert Ref.parse("a.b-c_D:v1.2") == Ref("a.b-c_D", "v1.2")
    assert Ref.parse("model@" + "AB" * 32).id == "ab" * 32


@pytest.mark.parametrize(
    "text", ["", "a/b", "..", "-a", "a:", "a:b:c", "a b", "a\n", "é", "n" * 129, "a@12", "a:../b"]
)
def test_bad_refs_are_a_wrong_call(text):
    with pytest.raises(UsageError):
        Ref.parse(text)


def test_a_pack_lists_its_own_chunks():
    builder = pack.PackBuilder()
    plain = [b"first", b"second" * 1000, b"third"]
    chunks = [builder.add(chunk_id(data), len(data), codec.encode(data)) for data in plain]
    whole = b"".join(builder.finish())
    assert pack.contents(builder.id, whole, len(whole)) == chunks
    assert [bytes(chunk.decode(whole[chunk.offset : chunk.end])) for chunk in chunks] == plain
    with pytest.raises(CorruptError, match="don't match its id"):
        chunks[0].decode(whole[chunks[2].offset : chunks[2].end])
    for name, data in (("0" * 32, whole), (builder.id, whole[:-1]), (builder.id, whole[1:])):
        with pytest.raises(CorruptError):
            pack.contents(name, data, len(data))
