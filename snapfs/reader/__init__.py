"""Reading snapshots lazily. One reader serves all of a process: its mount and its pager."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

from snapfs import records, refs
from snapfs.cache.disk import DiskCache, object_key
from snapfs.cache.memory import MemoryCache
from snapfs.chunker.ids import Bytes
from snapfs.errors import CorruptError, NotFoundError, SnapfsError, UnavailableError
from snapfs.format import keys, limits
from snapfs.format.block import MetadataBlock
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.ref import Ref, Target
from snapfs.format.workset import WorkingSet
from snapfs.reader.direct import Direct
from snapfs.reader.fetcher import Fetcher, NotReady
from snapfs.reader.snapshot import File, Node, Snapshot
from snapfs.settings import Settings
from snapfs.store import store_of
from snapfs.telemetry import trace

__all__ = ["File", "Node", "NotReady", "Reader", "Snapshot"]

log = logging.getLogger(__name__)

# By stored size. Decoded blocks take about six times as much.
BLOCK_BYTES = 12 << 20

# Seconds to wait for an object that a start can do without, or has a cached copy of.
PATIENCE = 2.0


class _Mode(threading.local):
    wait = True


class Reader:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = store_of(settings)
        self.blocks: MemoryCache[MetadataBlock] = MemoryCache(BLOCK_BYTES)
        self._disk = DiskCache(settings.cache, settings.cache_size)
        self.fetcher = Fetcher(self.store, self._disk)
        self.direct = Direct(self.store, self._disk, self.fetcher)
        self._mode = _Mode()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.fetcher.close()
        self.store.close()

    def open(
        self,
        ref: Ref,
        *,
        record: bool = False,
        hot: bool = True,
        at_once: Callable[[Head], bool] = bool,
    ) -> Snapshot:
        """Open a snapshot in two round trips, and start to stream its working set.

        With `record`, the snapshot notes what is read from it instead. Without `hot`, nothing is
        fetched until it is read. Unless `at_once`, the stream waits for `stream_working_set`.
        """
        with trace.span("phase", "open"):
            target = refs.resolve(self.store, ref)
            found: list[WorkingSet] = []
            beside = threading.Thread(
                target=lambda: found.extend(self._workset(target.id)), name="workset", daemon=True
            )
            if hot and not record:
                beside.start()
            snapshot = Snapshot(self, self._head(target), record=record)
            if beside.ident:
                beside.join()
            for workset in found:
                snapshot.workset = workset
            if at_once(snapshot.head):
                snapshot.stream_working_set()
            return snapshot

    @contextmanager
    def nowait(self) -> Iterator[None]:
        """Make this thread's reads raise `NotReady` where they would wait for the store."""
        self._mode.wait = False
        try:
            yield
        finally:
            self._mode.wait = True

    def chunks(self, chunks: Sequence[Chunk], rank: int) -> list[Bytes]:
        return (self.fetcher.get if self._mode.wait else self.fetcher.peek)(chunks, rank)

    def reopener(self, head: Head) -> Callable[[], Snapshot]:
        return partial(_reopen, self.settings, head.serialized)

    def current_head(self, id: str) -> Head:
        return self._head(Target(bytes.fromhex(id)))

    def _head(self, target: Target) -> Head:
        # The store's copy comes first: publishing again may have moved the chunks.
        key = keys.SNAPSHOTS + target.id
        cached = self._cached(key)
        try:
            head = refs.head(self.store, target, PATIENCE if cached else None)
        except UnavailableError:
            with suppress(CorruptError):
                if cached:
                    return Head(cached, target.id)
            if not cached:
                raise
            head = refs.head(self.store, target)
        except NotFoundError:
            with suppress(CorruptError):
                if cached and self.store.local:  # As when its filesystem isn't mounted.
                    return Head(cached, target.id)
            raise
        self._cache(key, head.serialized, cached)
        return head

    def _workset(self, id: str) -> list[WorkingSet]:
        key = keys.WORKSETS + id
        cached = self._cached(key)

        def parse(data: bytes, what: str) -> WorkingSet:
            workset = WorkingSet.parse(data, what)
            self._cache(key, data, cached)
            return workset

        try:
            return [records.read(self.store, key, parse, PATIENCE)]
        except NotFoundError:
            return []
        except SnapfsError as error:
            with suppress(SnapfsError):
                if cached:
                    return [WorkingSet.parse(cached, key)]
            log.info("starting without the working set: %s", error)
            return []

    def _cached(self, key: str) -> bytes | None:
        return self._disk.read(object_key(key), limits.RECORD)

    def _cache(self, key: str, data: bytes, cached: bytes | None) -> None:
        if data != cached:
            self._disk.write([(object_key(key), data)])


def _reopen(settings: Settings, head: bytes) -> Snapshot:
    snapshot = Snapshot(Reader(settings), Head(head))
    snapshot.read_memory_directly()
    return snapshot
