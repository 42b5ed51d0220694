"""What the open snapshots of a process share: the repository, the caches and the fetcher."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from snapfs.cache.disk import DiskCache, object_key
from snapfs.cache.memory import MemoryCache
from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError, NoStoreError, NotFoundError, SnapfsError, UnavailableError
from snapfs.format import keys, limits
from snapfs.format.block import MetadataBlock
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.ref import Target
from snapfs.format.workset import WorkingSet
from snapfs.reader.fetcher import Fetcher
from snapfs.repository import Repository
from snapfs.settings import Settings

log = logging.getLogger(__name__)

# The limit of the in-memory cache of metadata blocks, counted by their serialized size. Decoded
# blocks take about six times as much.
BLOCK_CACHE_BYTES = 12 << 20

# Seconds to wait for a record that a start can do without, or has a cached copy of.
OPTIONAL_READ_TIMEOUT = 2.0


class _ThreadMode(threading.local):
    may_wait = True


class BaseReader:
    """Reads heads, working sets and chunks through the caches. `Reader` adds opening by ref."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.repository = Repository.open(settings)
        self.blocks: MemoryCache[MetadataBlock] = MemoryCache(BLOCK_CACHE_BYTES)
        self.disk = DiskCache(settings.cache, settings.cache_size)
        self.disk.clear_old_layout()
        self.fetcher = Fetcher(self.repository, self.disk)
        self._writers: list[threading.Thread] = []
        self._mode = _ThreadMode()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.fetcher.close()
        for writer in self._writers:
            writer.join(1.0)
        self.repository.close()

    def flush(self) -> None:
        """Wait until everything that was read is in the disk cache, as far as it can be."""
        self.fetcher.flush()
        for writer in self._writers:
            writer.join()

    @contextmanager
    def nowait(self) -> Iterator[None]:
        """Make this thread's reads raise `NotReady` where they would wait for the store."""
        self._mode.may_wait = False
        try:
            yield
        finally:
            self._mode.may_wait = True

    @property
    def may_wait(self) -> bool:
        """False while the calling thread is inside `nowait`."""
        return self._mode.may_wait

    def chunks(self, chunks: Sequence[Chunk], rank: int) -> list[Bytes]:
        return (self.fetcher.get if self._mode.may_wait else self.fetcher.peek)(chunks, rank)

    def head(self, target: Target) -> Head:
        """Return a snapshot's head from the store, or from the cache if the store is down.

        The store comes first, because publishing again may have moved the chunks to other packs.
        """
        key = keys.SNAPSHOTS + target.id
        cached = self._cached(key)
        try:
            head = self.repository.refs.head(target, OPTIONAL_READ_TIMEOUT if cached else None)
        except UnavailableError:
            with suppress(CorruptError):
                if cached:
                    return Head(cached, target.id)
            if not cached:
                raise
            head = self.repository.refs.head(target)
        except (NotFoundError, NoStoreError):
            with suppress(CorruptError):
                # A directory store looks empty while its filesystem isn't mounted.
                if cached and self.repository.is_local:
                    return Head(cached, target.id)
            raise
        self._cache(key, head.serialized, cached)
        return head

    def workset(self, id: str) -> WorkingSet | None:
        """Return a snapshot's working set, or None if it has none that can be read in time."""
        key = keys.WORKSETS + id
        cached = self._cached(key)

        def parse(data: bytes, what: str) -> WorkingSet:
            workset = WorkingSet.parse(data, what)
            self._cache(key, data, cached)
            return workset

        try:
            return self.repository.records.read(key, parse, OPTIONAL_READ_TIMEOUT)
        except NotFoundError:
            return None
        except SnapfsError as error:
            with suppress(SnapfsError):
                if cached:
                    return WorkingSet.parse(cached, key)
            log.info("starting without the working set: %s", error)
            return None

    def cached_records(self, id: str) -> tuple[Head, WorkingSet] | None:
        """Return a snapshot's head and working set without a request, if the cache has both."""
        head, workset = self._cached(keys.SNAPSHOTS + id), self._cached(key := keys.WORKSETS + id)
        with suppress(SnapfsError):
            if head and workset:
                return Head(head, id), WorkingSet.parse(workset, key)
        return None

    def _cached(self, key: str) -> bytes | None:
        return self.disk.read(object_key(key), limits.RECORD)

    def _cache(self, key: str, data: bytes, cached: bytes | None) -> None:
        if data != cached:
            # A start must not wait for the cache's lock.
            items = [(object_key(key), data)]
            writer = threading.Thread(target=self.disk.write, args=[items], daemon=True)
            writer.start()
            self._writers = [*filter(threading.Thread.is_alive, self._writers), writer]
