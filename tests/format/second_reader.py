"""A reader written from docs/format.md alone, which shows that the page is complete."""

import base64
import hashlib
import hmac
import json

import zstandard
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
from msgspec.msgpack import decode


def digest(data):
    return blake3(data).digest()


def record(data, kind):
    assert digest(data[:-32]) == data[-32:]
    line, body = data[:-32].split(b"\n", 1)
    assert line == b"snapfs 1 " + kind
    return decode(body)


def derive(secret, purpose, size=32):
    output = block = b""
    for number in range(1, size // 32 + 1):
        block = hmac.digest(
            secret, block + f"snapfs {purpose}".encode() + bytes([number]), "sha256"
        )
        output += block
    return output


def decrypt(secret, key, message, context):
    return AESGCM(derive(secret, f"object {key}")).decrypt(message[:12], message[12:], context)


def unlock(store, line):
    """Return the master key from the slot of the key on this line."""
    id, secret = line.strip().removeprefix("snapfs-key-").split("-")
    assert digest(b"snapfs-key-" + bytes.fromhex(secret)).hex()[:16] == id
    slot = record((store / "keys" / id).read_bytes(), b"key")
    master = decrypt(bytes.fromhex(secret), f"keys/{id}", slot["master"], b"")
    assert decrypt(master, f"keys/{id}", slot["proof"], slot["master"]) == b""
    return master


def strings(*values):
    return b"".join(len(value).to_bytes(4, "big") + value for value in values)


def message(name, tag, ref):
    return f"ref {name}:{tag}\nsnapshot {ref['digest'].hex()}\ntime {ref['created']}\n".encode()


def check_signature(name, tag, ref, allowed_signers):
    public, signature = ref["signature"][:32], ref["signature"][32:]
    hashed = hashlib.sha512(message(name, tag, ref)).digest()
    signed = b"SSHSIG" + strings(b"snapfs", b"", b"sha512", hashed)
    Ed25519PublicKey.from_public_bytes(public).verify(signature, signed)
    assert base64.b64encode(strings(b"ssh-ed25519", public)).decode() in allowed_signers.split()


def sshsig(ref):
    """Return a ref's signature as a file for `ssh-keygen -Y verify`."""
    public = strings(b"ssh-ed25519", ref["signature"][:32])
    signature = strings(b"ssh-ed25519", ref["signature"][32:])
    data = (
        b"SSHSIG" + (1).to_bytes(4, "big") + strings(public, b"snapfs", b"", b"sha512", signature)
    )
    text = base64.encodebytes(data).decode()
    return f"-----BEGIN SSH SIGNATURE-----\n{text}-----END SSH SIGNATURE-----\n"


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
    def __init__(self, store, name, tag, key=None, allowed_signers=None):
        """`key` and `allowed_signers` are the texts of those files."""
        self.store, self.codecs = store, set()
        self.master = key and unlock(store, key)
        self.ref = self.read(f"refs/{name}/{tag}", b"ref")
        if allowed_signers:
            check_signature(name, tag, self.ref, allowed_signers)
        id = self.ref["digest"]
        head = self.read(f"snapshots/{id.hex()}", b"head")
        assert digest(head["identity"]) == id
        root, self.size, description = decode(head["identity"])
        self.id, self.description = id.hex(), json.loads(description)
        self.root = self.block(plain(head["root"], head["root_size"], self.codecs), root)

    def path(self, key):
        folder, name = key.split("/", 1)
        if self.master and folder in ("snapshots", "worksets"):
            names = AESSIV(derive(self.master, "names", 64))
            name = names.encrypt(bytes.fromhex(name), [f"{folder}/".encode()]).hex()
        return self.store / folder / name

    def read(self, key, kind):
        return record(self.plain_record(key, kind, self.path(key).read_bytes()), kind)

    def plain_record(self, key, kind, data):
        if self.master:
            return decrypt(self.master, key, record(data, kind + b" encrypted"), kind)
        return data

    def contents(self, pack):
        """Return the id, the size and the stored size of each chunk in a pack."""
        data = self.path(key := f"packs/{pack}").read_bytes()
        tail = data[-4 - int.from_bytes(data[-4:], "little") : -4]
        return record(self.plain_record(key, b"contents", tail), b"contents")["chunks"]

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
        with open(self.path(key := f"packs/{packs[place[0]]}"), "rb") as pack:
            pack.seek(place[1])
            stored = pack.read(place[2])
        if self.master:
            stored = decrypt(self.master, key, stored, id)
        data = plain(stored, size, self.codecs)
        assert (digest(data), len(data)) == (id, size)
        return data
