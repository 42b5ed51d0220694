"""What a store holds, and what its server answers."""

import io
import stat
import struct
from types import SimpleNamespace

import msgspec

from snapfs.chunker import codec
from snapfs.chunker.ids import chunk_id
from snapfs.errors import CorruptError, UnsupportedError
from snapfs.format import block, head, history, pack, record, segment
from snapfs.format import description as typed_description
from snapfs.format.entry import Entry
from snapfs.format.ref import Ref
from snapfs.format.ref import Target as RefTarget
from snapfs.format.workset import WorkingSet
from snapfs.reader.snapshot import Snapshot
from snapfs.store.refusal import Refusal
from snapfs.store.response import Response
from snapfs.store.retry import Transient
from tools.fuzzing import Target

REFUSALS = (CorruptError, UnsupportedError)
PACK = "0" * 32
REF = Ref("a")
CHUNK = pack.Chunk(chunk_id(b"data"), 4, PACK, 14, 5)
# Between the parts of an input that has several.
CUT = b"\n--\n"


def serialize(kind, body):
    data = record.first_line(kind) + body
    return data + chunk_id(data)


def body_of(serialized):
    return serialized.partition(b"\n")[2][:-32]


def envelope(data):
    record.parse("pin", data + chunk_id(data), list[str], "it")


def history_entry(data):
    """Take an entry's text as it is, and also as the body of a ref with the right hash."""
    whole = f"{REF.key}@{serialize('ref', data).hex()}"
    history.find(REF, [data.decode(errors="replace"), whole], "it")


def contents(data):
    whole = serialize("contents", data[:-1])
    whole += (len(whole) + len(data[-1:].strip(b"\0"))).to_bytes(4, "little")
    pack.contents(PACK, whole, CHUNK.end + len(whole))


def chunk(data):
    size = int.from_bytes(data[:2]) + 1
    assert len(codec.decode(data[2:], size)) == size


def a_block(data):
    """Take a block's content and its places, and join them under the right hash."""
    content, _, places = data.partition(CUT)
    return chunk_id(content), b"\x93" + record.encode(content) + record.encode([PACK]) + places


def block_seed(items, rows=()):
    content, _, places = msgspec.msgpack.decode(block.encode(items, rows)[1])
    return content + CUT + record.encode(places)


def any_block(data):
    digest, stored = a_block(data)
    decoded = block.MetadataBlock.decode(stored, digest)
    for index in range(len(decoded.rows)):
        decoded.entry(index)
    for table in [decoded, *map(decoded.table, range(len(decoded.rows)))]:
        for index in range(len(table.items)):
            table.chunk(index)


class RootOnly(Snapshot):
    """A snapshot with no store behind it: there is no lower block, and no repair."""

    def __init__(self, only):
        super().__init__(SimpleNamespace(may_wait=True, head=lambda target: only), only)

    def below(self, block, index, ahead=0, *, is_touch=True):
        block.chunk(index)
        raise CorruptError("there are no more blocks")


def tree(data):
    """Search and list a root block as a mount does."""
    snapshot = RootOnly(head.build(a_block(data), 0, {}, [PACK]))
    for node in snapshot.walk():
        assert snapshot.find(node.entry.path).ino == snapshot.node(node.ino).ino == node.ino
        snapshot.inode(node)
        list(snapshot.children(node))
        extents = snapshot.file(node).extents(0, node.entry.size)
        assert sum(extent.size for extent in extents) == node.entry.size


def description(data):
    body = msgspec.msgpack.decode(body_of(HEAD.serialized))
    root, size, _ = msgspec.msgpack.decode(body["identity"])
    body["identity"] = record.encode([root, size, data.decode(errors="replace")])
    parsed = head.Head(record.serialize("head", body))
    assert parsed.kind
    typed_description.of(parsed)


def response(data):
    reply = Response(io.BytesIO(data))
    reply.content_range()
    body = reply.read_up_to(1 << 16)
    assert reply.length in (None, len(body)) or len(body) == 1 << 16
    refusal = Refusal.parse(reply.status, reply.headers, body, 0)
    assert str(refusal.meaning("s3://bucket", "GET", "key")).isprintable()


def _row(entry, *chunks):
    items = [block.Item(4, each.id if each else b"") for each in chunks]
    return block.Row.of(entry, 0, items), block.Placed(0, items, list(chunks))


_FILE = Entry(b"a", stat.S_IFREG | 0o644, xattrs=((b"user.a", b"b"),), nlink=2)
ROWS = [
    _row(Entry(b"", stat.S_IFDIR | 0o755)),
    _row(_FILE, CHUNK, None),
    _row(Entry(b"d", stat.S_IFDIR | 0o755)),
    _row(_FILE._replace(path=b"d/b", link=b"a"), CHUNK, None),
    _row(Entry(b"d/s", stat.S_IFLNK | 0o777, target=b"../a")),
]
HEAD = head.build(block.encode(None, ROWS), 8, {"runtime": "criu"}, [PACK])
_BLOCKS = [block_seed(None, ROWS)]
_LINKS = block_seed(block.Placed(1, [block.Item(5, CHUNK.id, b"\0")], [CHUNK]))
_FLOATS = b"".join(struct.pack("f", 1 + number * 0.61803 % 1) for number in range(3000))

TARGETS = {
    "envelope": Target(envelope, REFUSALS, [record.serialize("pin", ["packs/a"])[:-32]]),
    "ref": Target(
        lambda data: RefTarget.parse(serialize("ref", data), "it"),
        REFUSALS,
        [body_of(RefTarget(CHUNK.id, 1, b"spare").serialize())],
    ),
    "history": Target(
        history_entry,
        REFUSALS,
        [
            history.entry(REF, RefTarget(CHUNK.id, 1)).encode(),
            body_of(RefTarget(CHUNK.id, 1, signature=bytes(96), automatic=True).serialize()),
        ],
    ),
    "head": Target(
        lambda data: head.Head(serialize("head", data)), REFUSALS, [body_of(HEAD.serialized)]
    ),
    "description": Target(description, REFUSALS, [b'{"runtime": "criu", "a": [1.5, null]}']),
    "block": Target(any_block, REFUSALS, [*_BLOCKS, _LINKS]),
    "tree": Target(tree, REFUSALS, _BLOCKS),
    "pack": Target(
        contents, REFUSALS, [record.encode({"pack": PACK, "chunks": [[CHUNK.id, 4, 5]]}) + b"\0"]
    ),
    "chunk": Target(
        chunk,
        (codec.CodecError,),
        [(len(each) - 1).to_bytes(2) + codec.encode(each) for each in (b"a", b"ab" * 99, _FLOATS)],
    ),
    "segment": Target(
        lambda data: segment.parse(serialize("index", data), "it"),
        REFUSALS,
        [body_of(segment.serialize([segment.Hints.of(PACK, [CHUNK])]))],
    ),
    "workset": Target(
        lambda data: WorkingSet.parse(serialize("workset", data), "it"),
        REFUSALS,
        [body_of(WorkingSet([CHUNK], [(b"a", 0, 4)]).serialize())],
    ),
    "response": Target(
        response,
        (Transient,),
        [
            b"HTTP/1.1 206 OK\r\nContent-Length: 2\r\nContent-Range: bytes 1-2/9\r\n\r\nab",
            b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 400 No\r\nTransfer-Encoding: chunked\r\n\r\n"
            b"15;x\r\n<Code>SlowDown</Code>\r\n0\r\nA: b\r\n\r\n",
        ],
    ),
}
