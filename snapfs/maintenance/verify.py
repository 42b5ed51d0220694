"""Verifying snapshots: walk their metadata, check the packs, then list what any damage affects.

A damaged pack is marked in the store. Publishers then store its chunks anew, and the head that
they write replaces the damaged one under the same id: that is how publishing again repairs.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing, suppress
from typing import NamedTuple

from snapfs.errors import CorruptError, NotFoundError, PlainObjectError, StoreError
from snapfs.format import keys
from snapfs.format.head import Head
from snapfs.format.pack import Chunk
from snapfs.format.ref import Ref, Target
from snapfs.format.slot import MARKER
from snapfs.maintenance import packs, segments
from snapfs.maintenance.mark import names_below
from snapfs.maintenance.usage import Usage
from snapfs.maintenance.walk import Walk
from snapfs.publish.offload import Offload
from snapfs.publish.pipeline import in_order
from snapfs.repository import Repository
from snapfs.repository.records import CONNECTIONS
from snapfs.results import Progress

log = logging.getLogger(__name__)


class SnapshotDamage(NamedTuple):
    """What damage does to one snapshot."""

    refs: list[Ref]
    id: str | None  # None where the ref itself is damaged.
    files: list[bytes]
    metadata: bool  # Whether some metadata is unreadable, so that more files may be lost.


class Verification:
    def __init__(self, repository: Repository, pool: Executor, ref: Ref | None) -> None:
        self._repository, self._pool, self._only = repository, pool, ref
        self._usage = Usage(repository, pool, strict=True)
        self._offload = Offload(repository, packs.JOB_MODULES)
        self._targets: dict[str, Target] = {}
        self._refs: defaultdict[str, list[Ref]] = defaultdict(list)
        self._hot: dict[str, dict[str, set[int]]] = {}  # Each working set's chunks, by pack.
        self._cold: set[str] = set()
        self._damage: dict[str, packs.PackDamage] = {}
        self._counting = threading.Lock()
        self.problems: dict[str, str] = {}  # By key.
        self.damaged: list[SnapshotDamage] = []
        self.snapshots = self.packs = self.bytes = self.reindexed = 0

    def run(self, quick: bool, progress: Progress | None = None) -> None:
        self._repository.encryption.check()
        self._read_refs()
        self.snapshots = len(self._targets)
        for head in self._heads():
            self._usage.add_head(head)
            self._cold.update(head.packs)
        list(self._pool.map(self._read_workset, self._targets))
        for hot in self._hot.values():
            for pack, chunks in hot.items():
                self._usage.packs[pack] |= chunks

        whole = self._repository if self._repository.is_writable and not self._only else None
        if whole:
            list(self._pool.map(self._read_pin, whole.list_own(keys.PINS)))
        if whole and whole.settings.has_key:
            self._check_encryption()
        index = whole.list_own(keys.INDEX) if whole else {}
        # Unused packs are checked too, because the next publish may reuse their chunks.
        listed = names_below(keys.PACKS, whole.list_own(keys.PACKS)) if whole else set()
        with closing(self._offload):
            self._check_packs(sorted(listed | self._usage.packs.keys()), quick, progress)
            if self._damage or self._usage.unreadable:
                self._find_affected()
        if packs.PLAIN in self.problems.values():
            log.warning(
                "the store has objects that are not encrypted, as an earlier release writes them. "
                "Upgrade it, and `snapfs rm` each such ref. `snapfs gc` then deletes the others."
            )
        try:
            self._mark_damaged()
            if self.problems.get(MARKER.key):
                self._repository.slots().restore_marker()
            if whole:
                only_hot = {pack for hot in self._hot.values() for pack in hot} - self._cold
                indexed = listed - only_hot
                merged = segments.merge(whole, self._pool, index, indexed, only_to_repair=True)
                self.reindexed = merged.rebuilt
        except StoreError as error:
            log.warning("a repair needs `snapfs verify` to write to the store: %s", error)

    def _read_refs(self) -> None:
        def read(ref: Ref) -> Target | None:
            try:
                target = self._repository.refs.read(ref)
                if not ref.id and (why := self._repository.refs.trust.objection(ref, target)):
                    self.problems[ref.key] = f"it is refused, because {why}"
                return target
            except NotFoundError:
                if self._only:
                    raise
            except CorruptError as error:
                is_plain = isinstance(error, PlainObjectError)
                self.problems[ref.key] = packs.PLAIN if is_plain else "it is damaged"
                self.damaged.append(SnapshotDamage([ref], None, [], metadata=True))
            return None

        names = [self._only] if self._only else self._repository.refs.names()
        for ref, target in zip(names, self._pool.map(read, names), strict=True):
            if target:
                self._refs[target.id].append(ref)
                self._targets[target.id] = target

    def _heads(self) -> Iterator[Head]:
        """Yield the heads that can be read. None is kept, as they may be many and large."""

        def read(id: str) -> Head | None:
            try:
                return self._repository.refs.head(self._targets[id])
            except (NotFoundError, CorruptError) as error:
                missing = isinstance(error, NotFoundError)
                if missing and self._only and self._only.id:
                    raise
                self.problems[keys.SNAPSHOTS + id] = packs.MISSING if missing else "it is damaged"
                self.damaged.append(SnapshotDamage(self._refs[id], id, [], metadata=True))
                del self._targets[id]
                return None

        return filter(None, in_order(self._pool, read, list(self._targets), CONNECTIONS))

    def _read_workset(self, id: str) -> None:
        try:
            for chunk in self._repository.records.read_workset(id).chunks:
                self._hot.setdefault(id, {}).setdefault(chunk.pack, set()).add(hash(chunk))
        except NotFoundError:
            pass
        except CorruptError:
            self.problems[keys.WORKSETS + id] = _RECORD_AGAIN

    def _read_pin(self, key: str) -> None:
        try:
            self._repository.records.read_key_list(key, "pin")
        except NotFoundError:
            pass
        except PlainObjectError:
            self.problems[key] = packs.PLAIN
        except CorruptError:
            self.problems[key] = "it is damaged, which stops `snapfs gc` until it is past --grace"

    def _check_encryption(self) -> None:
        """Check the marker and the key slots, and name the plain objects that no ref leads to."""
        repository = self._repository

        def read(key: str) -> None:
            with suppress(NotFoundError, CorruptError):
                try:
                    repository.records.read(key, lambda *_: None)
                except PlainObjectError:
                    self.problems[key] = packs.PLAIN

        if not repository.slots().is_marker_whole():
            self.problems[MARKER.key] = "the mark of an encrypted store is missing or damaged"
        for id, slot in repository.slots().every().items():
            if not slot:
                self.problems[keys.SLOTS + id] = "it is damaged: add that key again, or remove it"
        self.problems |= dict.fromkeys(repository.list_plain_names(), packs.PLAIN)
        for prefix in (keys.INDEX, keys.DOOMED, keys.DAMAGED):
            list(self._pool.map(read, repository.list_own(prefix)))

    def _check_packs(self, names: list[str], quick: bool, progress: Progress | None) -> None:
        def check(pack: str) -> packs.PackDamage | None:
            used = self._usage.packs.get(pack, ())

            def choose(contents: list[Chunk]) -> list[Chunk]:
                chosen = [] if quick else [c for c in contents if not self._only or hash(c) in used]
                with self._counting:
                    self.bytes += sum(chunk.stored for chunk in chosen)
                return chosen

            damage = packs.check(self._repository, self._offload, pack, used, choose)
            collected = damage and damage.problem == packs.MISSING and not used
            return None if collected else damage

        for pack, damage in zip(names, self._pool.map(check, names), strict=True):
            self.packs += 1
            if damage:
                self._damage[pack] = damage
            if progress:
                progress(self.bytes, None)

    def _find_affected(self) -> None:
        for head in self._heads():
            if self._usage.unreadable or not self._damage.keys().isdisjoint(head.packs):
                self._find_files(head)
        for id, hot in self._hot.items():
            for pack in hot.keys() & self._damage.keys():
                if self._damage[pack].of_whole_pack or self._damage[pack].chunks & hot[pack]:
                    self.problems[keys.WORKSETS + id] = _RECORD_AGAIN
        self.problems |= {keys.PACKS + p: found.problem for p, found in self._damage.items()}

    def _find_files(self, head: Head) -> None:
        files: set[bytes | None] = set()
        untried: defaultdict[Chunk, list[bytes | None]] = defaultdict(list)
        listed, is_affected = set(head.packs), False
        walk = Walk(self._repository, self._pool, strict=True)
        for chunk, _, path, unreadable in walk.uses(head.root):
            damage = self._damage.get(chunk.pack) if chunk else None
            if chunk is None or chunk.pack not in listed:
                self.problems[keys.SNAPSHOTS + head.id] = "its metadata breaks the format's rules"
                files.add(path)
            elif unreadable or (damage and hash(chunk) in damage.chunks):
                self._damage.setdefault(
                    chunk.pack, packs.PackDamage("a metadata block is damaged", set())
                )
                files.add(path)
            elif damage and damage.of_whole_pack:
                is_affected = True
                untried[chunk].append(path)
        bad = packs.unreadable(self._offload, untried)
        files.update(path for chunk in untried if hash(chunk) in bad for path in untried[chunk])
        if files or is_affected:
            named = sorted(path for path in files if path is not None)
            self.damaged.append(SnapshotDamage(self._refs[head.id], head.id, named, None in files))

    def _mark_damaged(self) -> None:
        # Publishers find out for themselves that a pack is missing.
        for pack, damage in self._damage.items():
            if damage.problem != packs.MISSING:
                if not self._repository.is_writable:
                    raise StoreError(f"{self._repository.url} is read-only. Use the URL behind it.")
                self._repository.records.mark_damaged(pack, damage.problem)


_RECORD_AGAIN = "it is damaged, which only slows a start: record it again"
