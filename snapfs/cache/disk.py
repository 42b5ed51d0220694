"""The disk cache: plain chunks in a few large files, shared by all processes on a worker.

Nothing in it is trusted or needed. Bytes are written in place, with no rename and no sync, because
whoever reads them checks them. Any failure here is a miss. A read takes no lock, so it never waits
for a write or an eviction.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache

from snapfs.cache import index
from snapfs.cache.claims import Claims
from snapfs.cache.folder import Folder, data_file
from snapfs.cache.index import Location
from snapfs.cache.ledger import BLOCK, Ledger, on_disk
from snapfs.chunker.ids import Bytes, chunk_id
from snapfs.format.pack import Chunk

log = logging.getLogger(__name__)

# A read marks its file as used unless that was done within this many seconds. Marking waits for any
# write to the file, and a file that is being written has a fresh mark anyway.
MARK_INTERVAL = 1.0
# After a wait for a claim has timed out, claims are ignored for this many seconds.
CLAIMS_IGNORED = 30.0
# Each key counts as at least this many bytes, which keeps the index a small part of the cache.
MIN_CHARGE = 512
# The most buffers that one system call takes.
_MAX_BUFFERS = 1024

Item = tuple[bytes, Bytes]  # A key and its bytes.


class DiskCache:
    def __init__(self, folder: str, limit: int, lane: int = 0) -> None:
        """Processes that write at the same time do so faster with different values of `lane`."""
        self._folder = Folder(folder)
        self._limit = limit
        self._ledger = Ledger(self._folder, limit, lane)
        self.failure: str | None = None  # Why the last write failed, if it did.
        self._claims_ignored_until = 0.0
        self._warning = threading.Lock()
        self._clearing = threading.Lock()

    @property
    def is_keeping(self) -> bool:
        """Whether what is written will probably be here afterwards."""
        return bool(self._limit and not self.failure)

    def claims(self) -> Claims | None:
        """Return None if claims are of no use, as when fetched chunks won't reach the cache."""
        is_useful = self.is_keeping and time.monotonic() >= self._claims_ignored_until
        return Claims(self._folder) if is_useful else None

    def note_stuck_claim(self) -> None:
        """Ignore claims for a while, so that a stopped holder doesn't delay every request."""
        self._claims_ignored_until = time.monotonic() + CLAIMS_IGNORED

    def present(self, keys: Iterable[bytes]) -> set[bytes]:
        """Return the keys that seem to be here. Their bytes aren't read."""
        exists, located = self._existence(), self._locate(keys)
        return {key for key, location in located.items() if exists(location.file)}

    def chunks(
        self, chunks: Iterable[Chunk], into: Mapping[bytes, memoryview] | None = None
    ) -> Iterator[tuple[Chunk, Bytes]]:
        """Yield the chunks that are here and match their ids.

        With `into`, each is read into the buffer under its id. The buffer of one that isn't yielded
        may hold anything afterwards.
        """
        chunks = list(chunks)
        located = self._locate(chunk.id for chunk in chunks)
        with ExitStack() as stack:
            files: dict[bytes, int] = {}
            for chunk in chunks:
                at = located.get(chunk.id)
                if at is None or at.size != chunk.size:
                    continue
                data: Bytes
                try:
                    if at.file not in files:
                        files[at.file] = self._open(at.file, stack)
                    if into is None:
                        data = os.pread(files[at.file], at.size, at.offset)
                    else:
                        os.preadv(files[at.file], [data := into[chunk.id]], at.offset)
                except OSError:
                    continue
                if chunk_id(data) == chunk.id:
                    yield chunk, data

    def read(self, key: bytes, limit: int) -> bytes | None:
        """Return what is under a key, unchecked."""
        with suppress(OSError), ExitStack() as stack:
            if (at := self._locate([key]).get(key)) and at.size <= limit:
                return os.pread(self._open(at.file, stack), at.size, at.offset)
        return None

    def tally(self, sizes: Mapping[bytes, int]) -> tuple[int, int]:
        """Return the room that these keys need, and how much of it is for those that aren't here.

        This also marks each key as recently used, in the given order.
        """
        located, here = self._locate(sizes), set()
        for file in reversed(dict.fromkeys(at.file for at in reversed(located.values()))):
            with suppress(OSError):
                os.utime(self._folder.path(data_file(file)), ns=(now := time.time_ns(), now))
                here.add(file)
        missing = (
            s for key, s in sizes.items() if key not in located or located[key].file not in here
        )
        # Some files are only partly filled, and an eviction frees more than it must.
        needed = sum(map(_charge, sizes.values())) * 17 // 16 + self._index_size(0) + BLOCK
        return needed, sum(map(_charge, missing))

    def write(self, items: Iterable[Item], on_delay: Callable[[], None] = lambda: None) -> None:
        """Keep each (key, data), as far as the limit and the disk allow.

        `on_delay` is called while the write waits unusually long for another process.
        """
        try:
            for batch in _batches(items, self._limit // 8):
                while batch:
                    batch = batch[self._write(batch, on_delay) :]
            self.failure = None
        except OSError as error:
            self.note_failure(error.strerror or str(error))

    def note_failure(self, cause: str) -> None:
        """Warn, once, that a write has failed here or in a worker process."""
        self.failure = cause
        if self._warning.acquire(blocking=False):
            log.warning("can't write to the cache in %s, so reads go on without it: %s",
                        self._folder.cache, cause)  # fmt: skip

    def clear_old_layout(self) -> None:
        """Start to remove what the first release has cached, since the limit doesn't cover it."""
        if self._clearing.acquire(blocking=False) and self._folder.has_old_layout():
            threading.Thread(target=self._folder.clear_old_layout, daemon=True).start()

    def _write(self, items: Sequence[Item], on_delay: Callable[[], None]) -> int:
        """Write as many items as one data file has room for, and return how many that is."""
        if on_disk(len(items[0][1])) + 2 * BLOCK > self._limit:
            return 1  # It can never fit.
        if (index_size := self._index_size(len(items))) > self._limit // 2:
            with suppress(FileNotFoundError):  # The limit has been lowered, so start afresh.
                os.unlink(self._folder.path("index"))
            index_size = self._index_size(len(items))
        with ExitStack() as stack:
            charges = [_charge(len(data)) for _, data in items]
            file, fd, offset, count = self._ledger.reserve(charges, index_size, stack, on_delay)
            items = items[:count]
            buffers = [data for _, data in items]
            if os.pwritev(fd, buffers, offset) < sum(map(len, buffers)):
                raise OSError("the disk is full")
            stack.callback(os.close, table := self._folder.create("index"))
            exists = self._existence()
            for key, data in items:
                index.insert(table, key, Location(file, offset, len(data)), exists)
                offset += len(data)
            self._ledger.trim(self._index_size(0), stack, on_delay)
        return count

    def _index_size(self, new_keys: int) -> int:
        """Return the most that the index takes up on disk once it has this many more keys."""
        growth = min(new_keys * BLOCK, self._limit // 4)
        with suppress(OSError):
            return os.stat(self._folder.path("index")).st_blocks * 512 + growth
        return growth

    def _locate(self, keys: Iterable[bytes]) -> dict[bytes, Location]:
        with suppress(OSError):
            table = self._folder.open("index")
            try:
                return {key: at for key in keys if (at := index.find(table, key))}
            finally:
                os.close(table)
        return {}

    def _open(self, file: bytes, stack: ExitStack) -> int:
        stack.callback(os.close, fd := self._folder.open(data_file(file)))
        if abs(time.time() - os.fstat(fd).st_mtime) > MARK_INTERVAL:
            with suppress(OSError):  # The cache may be read-only.
                os.utime(fd)  # An eviction removes the files with the oldest times first.
        return fd

    def _existence(self) -> Callable[[bytes], bool]:
        """Return a function that tells whether a data file exists, and asks once for each."""
        return cache(lambda file: os.access(self._folder.path(data_file(file)), os.F_OK))


def object_key(key: str) -> bytes:
    """Return the cache's key for a copy of the store's object with this key."""
    return chunk_id(key.encode())


def _charge(size: int) -> int:
    return max(size, MIN_CHARGE)


def _batches(items: Iterable[Item], limit: int) -> Iterator[list[Item]]:
    """Group items into batches of at most `limit` bytes. A larger item is alone in its batch."""
    batch: list[Item] = []
    size = 0
    for item in items:
        if batch and (size + _charge(len(item[1])) > limit or len(batch) == _MAX_BUFFERS):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += _charge(len(item[1]))
    if batch:
        yield batch
