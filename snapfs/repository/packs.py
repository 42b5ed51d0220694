"""Reading and writing packs. Every chunk whose bytes snapfs uses passes through `read`."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError, NotFoundError
from snapfs.format import keys, pack, record
from snapfs.format.pack import Chunk, PackBuilder
from snapfs.repository.checks import retry_if_corrupt
from snapfs.repository.encryption import NoEncryption
from snapfs.store import require_writable
from snapfs.store.base import ReadableStore, Stream
from snapfs.telemetry import trace

# The list of contents of a pack of large chunks fits in this, so reading it takes one request.
_TAIL_GUESS = 16 << 10

# Returns the context in which one step of reading a chunk runs.
StepContext = Callable[[], AbstractContextManager[object]]

# A chunk with its plain bytes, or with the error that says how it is damaged.
ChunkResult = tuple[Chunk, Bytes | CorruptError]


class Packs:
    def __init__(self, store: ReadableStore, encryption: NoEncryption) -> None:
        self._store, self._encryption = store, encryption

    def read(
        self,
        chunks: Sequence[Chunk],
        *,
        retry: bool = True,
        deadline: float | None = None,
        receiving: StepContext = nullcontext,
        decoding: StepContext = nullcontext,
    ) -> Generator[ChunkResult, None, None]:
        """Stream chunks in one request, and yield each once it is decoded and checked.

        The chunks must lie in one pack, in the order of their offsets. With `retry`, a chunk that
        fails its check is fetched again by itself, and yielded after the others. If the pack is
        missing or ends early, this yields the chunks that did arrive and raises `CorruptError`.
        `deadline` shortens the store's retry deadline.

        A caller can time or delay each chunk's two steps: the wait for its bytes runs inside
        `receiving()`, and its decoding inside `decoding()`.
        """
        suspect: list[Chunk] = []
        failure = None
        try:
            for chunk, result in self._stream(chunks, receiving, decoding, deadline):
                if retry and isinstance(result, CorruptError):
                    suspect.append(chunk)
                else:
                    yield chunk, result
        except CorruptError as error:
            failure = error
        for chunk in suspect:
            yield chunk, self._read_again(chunk)
        if failure:
            raise failure

    def are_whole(self, chunks: Sequence[Chunk], turn: AbstractContextManager[object]) -> bool:
        """Fetch chunks as for `read` but into memory, and only then check them, inside `turn`."""
        id, start = chunks[0].pack, chunks[0].offset
        cipher, length = self._encryption.cipher(keys.PACKS + id), chunks[-1].end - start
        try:
            with self.open_raw(id, start, length) as stream:
                data = stream.read(length)
            with turn:
                for chunk in chunks:
                    stored = data[chunk.offset - start : chunk.end - start]
                    chunk.decode(chunk.decrypt(stored, cipher))
        except (NotFoundError, CorruptError):
            return False
        return True

    def builder(self, id: str) -> PackBuilder:
        return PackBuilder(id, self._encryption.cipher(keys.PACKS + id))

    def write(self, builder: PackBuilder) -> int:
        """Store a finished pack, and return the number of bytes sent."""
        parts = builder.finish()
        require_writable(self._store).put(keys.PACKS + builder.id, parts)
        return sum(map(len, parts))

    def contents(self, id: str) -> list[Chunk]:
        """Read a pack's own list of chunks. This also shows that it exists and is not cut short."""

        def attempt() -> list[Chunk]:
            tail, size = self._store.tail(keys.PACKS + id, _TAIL_GUESS)
            needed = pack.contents_length(id, tail, size)
            if needed > len(tail):
                tail, size = self._store.tail(keys.PACKS + id, needed)
            return pack.contents(id, tail, size, self._encryption.cipher(keys.PACKS + id))

        return retry_if_corrupt(attempt)

    def size(self, id: str) -> int:
        """Return a pack's size in bytes, or raise `NotFoundError`."""
        return self._store.tail(keys.PACKS + id, 1)[1]

    def check_header(self, id: str) -> None:
        """Raise `CorruptError` if the pack's first line is damaged. No chunk's read covers it."""

        def attempt() -> None:
            with self.open_raw(id, 0, len(pack.HEADER)) as stream:
                if stream.read(len(pack.HEADER)) != pack.HEADER:
                    raise record.damaged(keys.PACKS + id, "its first line is wrong")

        retry_if_corrupt(attempt)

    def open_raw(self, id: str, offset: int, length: int) -> AbstractContextManager[Stream]:
        """Open a range of a pack as it is stored. Nothing is checked, so use `read` for data."""
        return self._store.stream(keys.PACKS + id, offset, length)

    def _stream(
        self,
        chunks: Sequence[Chunk],
        receiving: StepContext,
        decoding: StepContext,
        deadline: float | None = None,
    ) -> Iterator[ChunkResult]:
        id, at = chunks[0].pack, chunks[0].offset
        cipher = self._encryption.cipher(keys.PACKS + id)
        result: Bytes | CorruptError
        try:
            with self._store.stream(keys.PACKS + id, at, chunks[-1].end - at, deadline) as stream:
                for chunk in chunks:
                    with receiving():
                        if chunk.offset > at:
                            stream.read(chunk.offset - at)
                        stored = stream.read(chunk.stored)
                    at = chunk.end
                    try:
                        with decoding():
                            result = chunk.decode(chunk.decrypt(stored, cipher))
                    except CorruptError as error:
                        result = error
                    yield chunk, result
        except NotFoundError as error:
            raise record.damaged("the snapshot", f"{keys.PACKS}{id} is missing") from error

    def _read_again(self, chunk: Chunk) -> Bytes | CorruptError:
        def attempt() -> Bytes:
            trace.count("retries")
            ((_, result),) = self._stream([chunk], nullcontext, nullcontext)
            if isinstance(result, CorruptError):
                raise result
            return result

        try:
            return retry_if_corrupt(attempt)
        except CorruptError as error:
            return error
