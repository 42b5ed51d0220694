"""A reader written from docs/format.md alone, which shows that the page is complete."""

import json

import zstandard
from blake3 import blake3
from msgspec.msgpack import decode


def digest(data):
    return blake3(data).digest()


def record(data, kind):
    assert digest(data[:-32]) == data[-32:]
    line, body = data[:-32].split(b"\n", 1)
    assert line == b"snapfs 1 " + kind
    return decode(body)


def plain(stored, size, codecs):
    codec, data = stored[0], stored[1:]
    codecs.add(codec)
    if codec < 2:
        return zstandard.decompress(data) if codec else data
    width, skip, data = data[0], data[1], data[2:]
    count = (size - skip) // width
    numbers = bytearray(count * width)
    if width == 4:
        numbers[0::4], numbers[1::4] = data[0 : 2 * count : 2], data[1 : 2 * count : 2]
        data = data[2 * count :]
    ends = data[count : count + size - len(numbers)]
    numbers[width - 2 :: width] = data[:count]
    numbers[width - 1 :: width] = zstandard.decompress(data[count + len(ends) :])
    return ends[:skip] + numbers + ends[skip:]


class SecondReader:
    def __init__(self, store, name, tag):
        self.store, self.codecs = store, set()
        id = record((store / "refs" / name / tag).read_bytes(), b"ref")["digest"]
        head = record((store / "snapshots" / id.hex()).read_bytes(), b"head")
        assert digest(head["identity"]) == id
        root, self.size, description = decode(head["identity"])
        self.id, self.description = id.hex(), json.loads(description)
        self.root = self.block(plain(head["root"], head["root_size"], self.codecs), root)

    def rows(self, block=None):
        """Yield each entry's first eleven fields, and its extents as bytes or lengths of holes."""
        level, items, rows, packs, places = block or self.root
        for item, place in zip(items, places[0], strict=True) if level else ():
            yield from self.rows(self.lower(item, place, packs))
        for row, own in zip(rows, places, strict=True) if rows else ():
            yield row[:11], list(self.extents(row[11], row[12], packs, own))

    def extents(self, level, items, packs, places):
        for item, place in zip(items, places, strict=True):
            if level:
                lower, items, _, own_packs, (own_places,) = self.lower(item, place, packs)
                yield from self.extents(lower, items, own_packs, own_places)
            else:
                yield self.chunk(item[1], item[0], place, packs) if item[1] else item[0]

    def lower(self, item, place, packs):
        return self.block(self.chunk(*place[3], place, packs), item[1])

    def block(self, data, hash):
        content, packs, places = decode(data)
        assert digest(content) == hash
        return *decode(content), packs, places

    def chunk(self, id, size, place, packs):
        with open(self.store / "packs" / packs[place[0]], "rb") as pack:
            pack.seek(place[1])
            data = plain(pack.read(place[2]), size, self.codecs)
        assert (digest(data), len(data)) == (id, size)
        return data
