"""Planning packs, and having jobs build and store them, several at a time."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from snapfs.format import keys
from snapfs.format.pack import HEADER, Chunk
from snapfs.publish.offload import Offload
from snapfs.publish.parts import InStore, OnDisk, Part, store_pack
from snapfs.publish.pipeline import Stage

# About the smallest object that S3 uploads efficiently, so that many uploads fit in little memory.
PACK_BYTES = 16 << 20

# If its chunks turn out larger than predicted, a pack ends at this multiple of `PACK_BYTES`, and
# the rest go into another.
OVERRUN = 1.25

# A chunk on disk counts as at least this fraction of its plain size. Otherwise a file that
# compresses very well would make one long job for one core.
LEAST_RATIO = 1 / 8

# This bounds a pack's list of contents, which later publishers read whole.
PACK_CHUNKS = 16384

# At 85 MB/s a connection, this many uploads keep up with a few cores that cut, hash and compress.
UPLOADS = 8


class _PlannedPack:
    def __init__(self, overhead: int) -> None:
        self.id, self._overhead = keys.fresh_name(), overhead
        self.parts: list[Part] = []
        self.size = len(HEADER)
        self.is_exact = True  # Whether `size` rests on no prediction.
        self.work = 0  # The plain bytes that its job must read or fetch.

    def add(self, part: Part) -> Chunk | None:
        offset, source = self.size, part.source
        self.parts.append(part)
        if isinstance(source, OnDisk):
            self.is_exact = False
            self.size += max(source.predicted, int(part.size * LEAST_RATIO))
        else:
            self.size += source.encoded_size if isinstance(source, InStore) else len(source)
        self.size += self._overhead
        self.work += 0 if isinstance(source, bytes) else part.size
        place = Chunk(part.id, part.size, self.id, offset, self.size - offset)
        return place if self.is_exact else None


class Packer:
    """`on_closed` is called with each pack before its upload, and `on_stored` after it."""

    def __init__(
        self,
        network: Executor,
        offload: Offload,
        uploads: int = UPLOADS,
        on_closed: Callable[[str, list[Part]], None] = lambda pack, parts: None,
        on_stored: Callable[[str, list[Chunk]], None] = lambda pack, chunks: None,
    ) -> None:
        self._offload, self._on_closed, self._on_stored = offload, on_closed, on_stored
        self._overhead = offload.repository.encryption.overhead
        self._uploads = Stage(network, self._upload, uploads)
        self._open: dict[str, _PlannedPack] = {}
        self._closed: deque[_PlannedPack] = deque()
        self._inexact = 0  # The number of such packs among those that are being uploaded.
        self.uploaded_bytes = 0

    def add(self, id: bytes, size: int, encoded: bytes, kind: str) -> Chunk:
        """Add an encoded chunk to the open pack of its kind, and return where it will lie."""
        place = self._add(Part(id, size, encoded), kind)
        assert place
        return place

    def add_part(self, part: Part) -> Chunk | None:
        """Add a chunk of a file. If its place isn't known yet, only `on_stored` gives it."""
        return self._add(part, "data")

    def settle(self) -> None:
        """Return once every chunk's place is known."""
        if "data" in self._open and not self._open["data"].is_exact:
            self._close_pack("data")
        while self._inexact:
            self._note([next(self._uploads.drain())])
            self._send()

    def finish(self) -> None:
        """Return once every chunk is in the store."""
        for kind in list(self._open):
            self._close_pack(kind)
        self.settle()
        self._note(self._uploads.drain())

    def _add(self, part: Part, kind: str) -> Chunk | None:
        pack = self._open.get(kind) or self._open.setdefault(kind, _PlannedPack(self._overhead))
        place = pack.add(part)
        if pack.size >= PACK_BYTES or len(pack.parts) >= PACK_CHUNKS:
            self._close_pack(kind)
        return place

    def _close_pack(self, kind: str) -> None:
        self._closed.append(self._open.pop(kind))
        self._send()

    def _send(self) -> None:
        while self._closed:
            pack = self._closed.popleft()
            self._inexact += not pack.is_exact
            self._on_closed(pack.id, pack.parts)
            self._note(self._uploads.push(pack))

    def _upload(self, pack: _PlannedPack) -> tuple[_PlannedPack, list[int], int]:
        arguments = pack.id, pack.parts, int(PACK_BYTES * OVERRUN)
        if pack.work:
            return pack, *self._offload.run(pack.work, store_pack, *arguments)
        return pack, *self._offload.run_here(store_pack, *arguments)

    def _note(self, uploaded: Iterable[tuple[_PlannedPack, list[int], int]]) -> None:
        for pack, sizes, sent in uploaded:
            chunks, offset = [], len(HEADER)
            for part, stored in zip(pack.parts, sizes, strict=False):
                chunks.append(Chunk(part.id, part.size, pack.id, offset, stored))
                offset += stored
            if left := pack.parts[len(sizes) :]:
                self._closed.append(rest := _PlannedPack(self._overhead))
                for part in left:
                    rest.add(part)
                rest.is_exact = False  # Nobody has been told these chunks' places.
            self._inexact -= not pack.is_exact
            self.uploaded_bytes += sent
            self._on_stored(pack.id, chunks)
