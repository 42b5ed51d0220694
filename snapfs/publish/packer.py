"""Filling packs and uploading them, several at a time."""

from collections.abc import Callable
from concurrent.futures import Executor

from snapfs.format.pack import Chunk, PackBuilder
from snapfs.publish.pipeline import Stage
from snapfs.repository import Repository

# About the smallest object that S3 uploads efficiently, so that many uploads fit in little memory.
PACK_BYTES = 16 << 20

# This bounds a pack's list of contents, which later publishers read whole.
PACK_CHUNKS = 16384

# At 85 MB/s a connection, this many uploads keep up with a few cores that cut, hash and compress.
UPLOADS = 8


class Packer:
    """`on_closed` is called with each pack before its upload, and `on_stored` after it."""

    def __init__(
        self,
        repository: Repository,
        network: Executor,
        on_closed: Callable[[PackBuilder], None] = lambda pack: None,
        on_stored: Callable[[str], None] = lambda pack: None,
    ) -> None:
        self._packs, self._on_closed, self._on_stored = repository.packs, on_closed, on_stored
        self._uploads = Stage(network, self._upload, UPLOADS)
        self._open: dict[str, PackBuilder] = {}
        self.uploaded_bytes = 0

    def add(self, id: bytes, size: int, stored: bytes, kind: str = "data") -> Chunk:
        """Add a chunk to the open pack of its kind, and return where it will lie."""
        pack = self._open.get(kind) or self._open.setdefault(kind, PackBuilder())
        chunk = pack.add(id, size, stored)
        if pack.size >= PACK_BYTES or len(pack.chunks) >= PACK_CHUNKS:
            self._close_pack(kind)
        return chunk

    def finish(self) -> None:
        """Return once every chunk is in the store."""
        for kind in list(self._open):
            self._close_pack(kind)
        for uploaded in self._uploads.drain():
            self._note(*uploaded)

    def _close_pack(self, kind: str) -> None:
        pack = self._open.pop(kind)
        self._on_closed(pack)
        for uploaded in self._uploads.push(pack):
            self._note(*uploaded)

    def _upload(self, pack: PackBuilder) -> tuple[str, int]:
        return pack.id, self._packs.write(pack)

    def _note(self, pack: str, size: int) -> None:
        self.uploaded_bytes += size
        self._on_stored(pack)
