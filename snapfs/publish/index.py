"""A store's index segments, copied into SQLite so that memory doesn't grow with the store.

It holds only hints. If the file is damaged, locked or can't be written, a temporary one takes over.
"""

import logging
import os
import sqlite3
import struct
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import TypeVar

from snapfs.chunker.ids import chunk_id
from snapfs.errors import CorruptError, NotFoundError, UnsupportedError
from snapfs.format import keys, segment
from snapfs.format.segment import PREFIX, Hints
from snapfs.publish.pipeline import in_order
from snapfs.repository import Repository

log = logging.getLogger(__name__)

T = TypeVar("T")

# Packs are numbered from old to new. A `shared` pack is in a segment, where other workers find it.
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA cache_size = -24000; -- In KiB. This holds a million chunks.
CREATE TABLE IF NOT EXISTS segments (key TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS packs (number INTEGER PRIMARY KEY, id TEXT UNIQUE, shared INTEGER);
CREATE TABLE IF NOT EXISTS chunks (prefix INTEGER, pack INTEGER, PRIMARY KEY (prefix, pack))
    WITHOUT ROWID;
"""

_LOCK_WAIT = 10.0


class Index:
    def __init__(self, repository: Repository, network: Executor) -> None:
        self._repository, self._network = repository, network
        cache = repository.settings.cache
        folder = os.path.join(cache, "index")
        self._path = os.path.join(folder, chunk_id(os.fsencode(repository.url)).hex()[:32])
        try:
            for level in (cache, folder):
                os.makedirs(level, 0o700, exist_ok=True)
            self._open(self._path)
        except (OSError, sqlite3.Error) as error:
            self._start_over(error)

    def close(self) -> None:
        with suppress(AttributeError):
            self._db.close()

    def find(self, ids: Sequence[bytes]) -> list[list[str]]:
        """For each id, return the packs that may hold it, newest first."""
        query = """SELECT id FROM chunks JOIN packs ON pack = number WHERE prefix = ?
                   ORDER BY pack DESC LIMIT 4"""
        numbers = [_numbers(id[:PREFIX])[0] for id in ids]

        def look_up() -> list[list[str]]:
            with self._db:  # Outside a transaction, each query would lock and recheck the file.
                self._db.execute("BEGIN")
                return [self._packs(query, number) for number in numbers]

        return self._use(look_up)

    def after(self, pack: str, count: int) -> list[str]:
        """Return up to `count` packs that were written just after this one."""
        query = """SELECT id FROM packs WHERE number > (SELECT number FROM packs WHERE id = ?)
                   ORDER BY number LIMIT ?"""
        return self._use(lambda: self._packs(query, pack, count))

    def unshared(self) -> set[str]:
        return self._use(lambda: set(self._packs("SELECT id FROM packs WHERE NOT shared")))

    def add(self, packs: Sequence[Hints], segment: str | None = None) -> None:
        """Add packs' hints. `segment` is the key of the segment that holds them, if one does."""
        self._use(lambda: self._insert(packs, segment))

    def _open(self, path: str) -> None:
        self._db = sqlite3.connect(path, timeout=_LOCK_WAIT, check_same_thread=False)
        try:
            self._db.executescript(_SCHEMA)
            self._import()
        except BaseException:
            self._db.close()
            raise

    def _import(self) -> None:
        segments = sorted(self._repository.list(keys.INDEX), key=lambda listed: listed.modified)
        known = {key for (key,) in self._db.execute("SELECT key FROM segments")}
        if not known <= {listed.key for listed in segments}:  # `gc` has merged some segments.
            with self._db:
                for table in ("segments", "packs", "chunks"):
                    self._db.execute(f"DELETE FROM {table}")
            known = set()
        new = [listed.key for listed in segments if listed.key not in known]
        for key, packs in zip(new, in_order(self._network, self._read, new, 32), strict=True):
            if packs is not None:
                self._insert(packs, key)

    def _read(self, key: str) -> list[Hints] | None:
        try:
            return self._repository.records.read(key, segment.parse)
        except (NotFoundError, CorruptError, UnsupportedError) as error:
            log.info("an index segment is left out: %s", error)
            return None

    def _insert(self, packs: Iterable[Hints], segment: str | None) -> None:
        with self._db:
            for hints in packs:
                (number,) = self._db.execute(
                    """INSERT INTO packs (id, shared) VALUES (?, ?) ON CONFLICT (id)
                       DO UPDATE SET shared = shared OR excluded.shared RETURNING number""",
                    (hints.pack, segment is not None),
                ).fetchone()
                rows = ((prefix, number) for prefix in sorted(_numbers(hints.prefixes)))
                self._db.executemany("INSERT OR IGNORE INTO chunks VALUES (?, ?)", rows)
            if segment:
                self._db.execute("INSERT OR IGNORE INTO segments VALUES (?)", (segment,))

    def _packs(self, query: str, *values: object) -> list[str]:
        found = [id for (id,) in self._db.execute(query, values)]
        if not all(isinstance(id, str) and len(id) == 32 and id.isalnum() for id in found):
            raise sqlite3.DatabaseError("a pack's id is damaged")
        return found

    def _use(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except sqlite3.Error as error:
            self._start_over(error)
            return action()

    def _start_over(self, error: Exception) -> None:
        log.info("can't use the cached index %s: %s", self._path, error)
        self.close()
        if not isinstance(error, sqlite3.OperationalError) or "locked" not in str(error):
            with suppress(OSError):
                os.unlink(self._path)
        self._open(":memory:")


def _numbers(prefixes: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(prefixes) // PREFIX}q", prefixes)
