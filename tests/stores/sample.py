"""The tree in the sample stores beside this file: one for each version and feature of the format.

A store is written once, by the release that introduces its version or feature, and never again:

    python -m tests.stores.sample tests/stores/vN

`v1-encrypted` was written the same way, after `snapfs init`, with `test-only.key` as its key. The
key in `test-only.allowed_signers` signed its ref, and the private half was then thrown away.
"""

import stat
import sys
import tempfile

from blake3 import blake3

from snapfs import settings
from snapfs.format.entry import Entry, order
from snapfs.format.ref import Ref
from snapfs.publish import workset
from snapfs.publish.writer import Writer
from snapfs.reader import Reader

FILE, FOLDER = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755
DESCRIPTION = {"note": "é"}


def floats(width):
    numbers = bytearray(blake3(b"floats").digest(12_000))
    numbers[width - 1 :: width] = bytes(0x3C + byte % 4 for byte in numbers[width - 1 :: width])
    return b"x" + numbers


def tree():
    """Return each entry with its content, as bytes and lengths of holes, in the table's order."""
    shared = Entry(b"linked", FILE, 7, 8, -1_234_567_891, xattrs=((b"user.a", b"\0\xff"),), nlink=2)
    entries = [
        (Entry(b"", FOLDER), []),
        (Entry(b"raw", stat.S_IFREG | 0o4750, mtime_ns=10**18 + 1), [blake3().digest(3000)]),
        (Entry(b"text", FILE), [b"line after line\n" * 9000]),
        (Entry(b"bf16", FILE), [floats(2)]),
        (Entry(b"fp32", FILE), [floats(4)]),
        (Entry(b"empty", FILE), []),
        (Entry(b"sparse", FILE), [part for n in range(200) for part in (b"%d" % n, 1 << 30)]),
        (Entry(b"\xff\n", FILE), [b"an odd name"]),
        (shared, [b"two names"]),
        (shared._replace(path=b"many/linked", link=b"linked"), [b"two names"]),
        (Entry(b"symlink", stat.S_IFLNK | 0o777, target=b"many/../text"), []),
        (Entry(b"device", stat.S_IFCHR | 0o600, device=(1, 3)), []),
        (Entry(b"fifo", stat.S_IFIFO | 0o600), []),
        (Entry(b"many", FOLDER, 1, 2), []),
        *((Entry(b"many/%d" % n, FILE), [b"%d" % (n % 9)]) for n in range(1500)),
    ]
    return sorted(entries, key=lambda pair: order(pair[0].path))


def publish(chosen):
    with Writer(chosen) as writer:
        for entry, parts in tree():
            writer.add(entry, writer.write(parts) if stat.S_ISREG(entry.mode) else None)
        return writer.commit(Ref("sample"), DESCRIPTION)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        publish(chosen := settings.load(sys.argv[1], cache))
        with Reader(chosen) as reader:
            snapshot = reader.open(Ref("sample"), recording=True)
            snapshot.open(b"raw").read(0, 1)
            workset.save(chosen, snapshot)
