"""A blob's plain bytes, read once from front to back, with their digests taken on the way.

The compression is told from the first bytes, not from a media type or a file name: both are often
wrong in the wild. Unlike the libraries' own readers, this one notices a stream that stops early.
"""

import hashlib
import io
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import IO

import zstandard

from snapfs.oci.flatten import LayerError
from snapfs.text import printable

# Large enough that hashing and inflating, not Python, take the time.
BLOCK_BYTES = 1 << 20
# zstd's decoder has no cap on its output, and one byte can expand to 32 KiB. Feeding it this
# many bytes at a time limits each output to 128 MiB.
ZSTD_STEP_BYTES = 4096

_Decoding = Generator[bytes, None, bytes]

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_OTHER_FORMATS = {b"\xfd7zXZ\0": "xz", b"BZh91AY": "bzip2", b"PK\x03\x04": "zip"}


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def checked(blocks: Iterator[bytes], digest: str | None, what: str) -> Iterator[bytes]:
    """Pass blocks on, and raise after the last one unless they had this digest."""
    if digest is None:
        yield from blocks
        return
    if not is_digest(digest):
        raise LayerError(f"its {what} {printable(digest[:80])} is not a sha256 or sha512 digest")
    hasher = hashlib.new(digest.partition(":")[0])
    for block in blocks:
        hasher.update(block)
        yield block
    found = f"{hasher.name}:{hasher.hexdigest()}"
    if found != digest:
        raise LayerError(f"its {what} should be {digest}, but is {found}")


def blocks_of(file: "IO[bytes] | ForwardReader", size: int | None = None) -> Iterator[bytes]:
    """Yield the next `size` bytes of a file, or all the rest."""
    if size is None:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")
    while size:
        block = file.read(min(size, BLOCK_BYTES))
        if not block:
            raise LayerError("it is truncated")
        size -= len(block)
        yield block


def is_compressed(start: bytes) -> bool:
    return _decoder(start) is not None


def decompressed(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Undo gzip or zstd, with any number of members or frames. Other bytes pass as they are."""
    block = next(blocks, b"")
    decode = _decoder(block)
    if decode is None:
        for magic, name in _OTHER_FORMATS.items():
            if block.startswith(magic):
                raise LayerError(f"it is in the {name} format; a tar must be plain, gzip or zstd")
        yield block
        yield from blocks
        return
    try:
        while block:
            rest = yield from decode(block, blocks)
            # Some writers pad the last member with zeros.
            while not (block := rest.lstrip(b"\0")) and (rest := next(blocks, b"")):
                pass
    except (zlib.error, zstandard.ZstdError) as error:
        raise LayerError(f"its compressed data is damaged ({error})") from error


def _decoder(start: bytes) -> Callable[[bytes, Iterator[bytes]], _Decoding] | None:
    if start.startswith(b"\x1f\x8b"):
        return _gzip_member
    # A zstd stream may open with a skippable frame.
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):
        return _zstd_frame
    return None


def _gzip_member(block: bytes, blocks: Iterator[bytes]) -> _Decoding:
    """Decode one member, and return what follows it in its last block."""
    decoder = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    while True:
        plain = decoder.decompress(block, 4 * BLOCK_BYTES)
        yield plain
        if decoder.eof:
            return decoder.unused_data
        block = decoder.unconsumed_tail or next(blocks, b"")
        if not block and not plain:
            raise LayerError("it is truncated")


def _zstd_frame(block: bytes, blocks: Iterator[bytes]) -> _Decoding:
    decoder = zstandard.ZstdDecompressor().decompressobj()
    while block:
        for start in range(0, len(block), ZSTD_STEP_BYTES):
            end = start + ZSTD_STEP_BYTES
            yield decoder.decompress(block[start:end])
            if decoder.eof:
                return decoder.unused_data + block[end:]
        block = next(blocks, b"")
    raise LayerError("it is truncated")


class ForwardReader:
    """A file-like view of blocks. It only seeks forwards, which is enough to read a tar."""

    def __init__(self, blocks: Iterator[bytes], file: IO[bytes] | None = None) -> None:
        """Give `file` if the blocks come straight from it. A seek then skips without reading."""
        self._blocks = blocks
        self._file = file
        self._block = memoryview(b"")
        self._position = 0

    def at_end(self) -> bool:
        while not self._block:
            block = next(self._blocks, None)
            if block is None:
                return True
            self._block = memoryview(block)
        return False

    def take(self, size: int) -> Iterator[memoryview]:
        """Yield the next `size` bytes, or as many as there are."""
        while size > 0 and not self.at_end():
            piece, self._block = self._block[:size], self._block[size:]
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        return b"".join(self.take(size))

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or offset < self._position:
            raise LayerError("it holds a damaged tar header")
        if self._file and offset > self._position + len(self._block):
            self._position = self._file.seek(min(offset, self._file.seek(0, io.SEEK_END)))
            self._block = memoryview(b"")
        for _ in self.take(offset - self._position):
            pass
        return self._position
