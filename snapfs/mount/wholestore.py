"""A whole store as NAME/TAG/, above the snapshots' own trees.

Each name, and each snapshot that a tag has pointed at, gets a tree number for the life of the
mount. So a moved tag is a new directory, and whoever is inside the old one keeps their snapshot.
"""

import logging
import os
import stat
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FUSEError, ReaddirToken, RequestContext

from snapfs.errors import (
    CorruptError,
    NotFoundError,
    ReadOnlyError,
    SnapfsError,
    UnsupportedError,
    UntrustedError,
    UsageError,
)
from snapfs.format.head import Head
from snapfs.format.ref import Ref, Target
from snapfs.mount.filesystem import (
    INODE_BITS,
    NODE_BITS,
    ROOT,
    Filesystem,
    MountedTree,
    attributes,
    failure,
    list_dots,
)
from snapfs.mount.journal import Journal
from snapfs.reader import Reader, Snapshot

log = logging.getLogger(__name__)

# How long the kernel caches a tag. Each time that it asks again, one path lookup waits for the
# store. But a deployment that moves a tag expects to see the change almost at once.
TAG_CACHE_SECONDS = 1.0
# A tag that was seen before keeps its snapshot if the store takes longer than this to answer.
KNOWN_TAG_TIMEOUT = 2.0
# Open snapshots hold their metadata in memory. One that is dropped is opened again when needed.
MAX_OPEN = 64
# Tags are resolved this many at a time for a listing: enough to hide the round trips.
RESOLVERS = 16
# A snapshot with no open file counts as in use for this long after a request. After that it is no
# longer pinned.
IN_USE_SECONDS = 86_400.0


class ManyTrees(Filesystem):
    """A mount that opens snapshots as they are asked for. Tree 0 is the root."""

    _reader: Reader

    def __init__(self, reader: Reader, journal: Journal) -> None:
        super().__init__(reader, None)
        self._journal = journal
        self._asked: dict[int, float] = {}  # When each tree last had a request.

    def in_use(self) -> list[Head]:
        since = time.monotonic() - IN_USE_SECONDS
        trees = self._trees.copy().items()
        return [tree.snapshot.head for n, tree in trees if self._asked.get(n, since) > since]


class StoreFilesystem(ManyTrees):
    """The journal labels each tree as NAME, NAME:TAG@ID or NAME@ID."""

    def __init__(self, reader: Reader, journal: Journal) -> None:
        super().__init__(reader, journal)
        self._tags: dict[Ref, Target] = {}  # The latest answer for each tag.
        self._used: set[str] = set()  # The snapshots in which a file has been opened.
        self._listings: dict[int, list[tuple[bytes, int]]] = {}
        self._opened: dict[int, Snapshot] = {}  # The snapshot of each open file, by its handle.

    def in_use(self) -> list[Head]:
        heads = (*super().in_use(), *(one.head for one in self._opened.copy().values()))
        # After a repair, two heads with the same id may be in use, each with its own packs.
        return list({head.serialized: head for head in heads}.values())

    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        if not self._is_above_snapshots(parent_inode):
            return await super().lookup(parent_inode, name, ctx)
        word = os.fsdecode(name)
        try:
            if parent_inode == ROOT:
                return self._attributes(await self._find_name(word))
            return self._attributes(await self._find_tag(self._label(parent_inode), word))
        except (NotFoundError, UsageError):
            return attributes(0, 0, TAG_CACHE_SECONDS)
        except FUSEError:
            raise
        except Exception as error:
            raise failure(f"can't look up {word!r}", error) from None

    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        if self._is_above_snapshots(inode):
            return self._attributes(inode)
        return await super().getattr(inode, ctx)

    async def opendir(self, inode: int, ctx: RequestContext) -> int:
        return self._handle(inode)

    async def readdir(self, fh: int, start_id: int, token: ReaddirToken) -> None:
        inode = fh & (1 << INODE_BITS) - 1
        if not self._is_above_snapshots(inode):
            return await super().readdir(inode, start_id, token)
        if start_id == 0 or fh not in self._listings:
            try:
                found = await self._in_thread(partial(self._list, self._label(inode)))
                self._listings[fh] = [(name.encode(), self._inode(label)) for name, label in found]
            except FUSEError:
                raise
            except Exception as error:
                raise failure("can't list the store", error) from None
        list_dots(token, start_id, inode, ROOT)
        listing = self._listings[fh]
        for index in range(max(start_id - 2, 0), len(listing)):
            name, child = listing[index]
            if not pyfuse3.readdir_reply(token, name, self._attributes(child), index + 3):
                break
        return None

    async def open(self, inode: int, flags: int, ctx: RequestContext) -> pyfuse3.FileInfo:
        # The working set is streamed only once a file is opened. Otherwise `ls -l` on a name would
        # fetch that of each of its tags.
        if (label := self._label(inode)) not in self._used:
            self._used.add(label)
            stream = partial(self._reader.open, Ref.parse(label))
            trio.lowlevel.start_thread_soon(stream, lambda _: None)
        snapshot = await self._answer("open", inode, lambda tree, _: tree.snapshot)
        opened = await super().open(inode, flags, ctx)
        self._opened[opened.fh] = snapshot
        return opened

    async def release(self, fh: int) -> None:
        self._opened.pop(fh, None)
        await super().release(fh)

    async def releasedir(self, fh: int) -> None:
        self._listings.pop(fh, None)

    async def _xattrs(self, inode: int) -> dict[bytes, bytes]:
        return {} if self._is_above_snapshots(inode) else await super()._xattrs(inode)

    async def _tree(self, inode: int) -> MountedTree:
        number = inode >> NODE_BITS
        if number not in self._trees:
            ref = Ref.parse(self._journal[number])
            tree = await self._in_thread(partial(self._open, ref, number, self._inode(ref.name)))
            self._trees.setdefault(number, tree)
            if len(self._trees) > MAX_OPEN:
                del self._trees[next(other for other in self._trees if other != number)]
        self._trees[number] = self._trees.pop(number)  # The least recently used comes first.
        self._asked[number] = time.monotonic()
        return self._trees[number]

    def _open(self, ref: Ref, number: int, parent: int) -> MountedTree:
        snapshot = self._reader.open(ref, hot=False)
        return MountedTree(snapshot, snapshot.node(ROOT), number << NODE_BITS, parent)

    async def _find_name(self, name: str) -> int:
        if Ref.parse(name).name != name:
            raise NotFoundError(name)
        # A name that was seen before isn't checked again, because each lookup of a tag in it is.
        if name not in self._journal and await self._in_thread(partial(self._names, name)) == []:
            raise NotFoundError(name)
        return self._inode(name)

    async def _find_tag(self, name: str, word: str) -> int:
        if word.startswith("@"):
            ref = Ref.parse(name + word)
            if str(ref) not in self._journal:
                await self._in_thread(partial(self._reader.open, ref, hot=False))
            return self._inode(str(ref))
        ref = Ref.parse_name(f"{name}:{word}")
        try:
            resolve = partial(self._reader.repository.refs.resolve, ref)
            target = await self._in_thread(
                resolve, KNOWN_TAG_TIMEOUT if ref in self._tags else None
            )
            self._tags[ref] = target
        except NotFoundError as error:
            if isinstance(error, UntrustedError):
                log.warning("%s", error)
            self._tags.pop(ref, None)
            raise
        except (SnapfsError, trio.TooSlowError) as error:
            last = self._tags.get(ref)
            if not last or self._reader.repository.refs.trust.objection(ref, last):
                raise
            log.warning("%s stays on its last snapshot: %s", ref, str(error) or "the store is slow")
        return self._inode(f"{ref}@{self._tags[ref].id}")

    def _names(self, name: str) -> Sequence[Ref] | None:
        """List all refs or one name's tags. Return None where the store can't be listed."""
        try:
            return self._reader.repository.refs.names(name or None)
        except ReadOnlyError:
            return None

    def _list(self, name: str) -> list[tuple[str, str]]:
        """Return the names and labels in the root, or in one name's directory."""
        found = self._names(name) or []
        if not name:
            return [(word, word) for word in sorted({ref.name for ref in found})]

        def resolve(ref: Ref) -> tuple[str, str] | None:
            try:
                return ref.tag, f"{ref}@{self._reader.repository.refs.resolve(ref).id}"
            except (CorruptError, UnsupportedError, UntrustedError) as error:
                log.warning("%s is left out of its listing: %s", ref, error)
                return None
            except NotFoundError:  # Removed since the listing.
                return None

        with ThreadPoolExecutor(RESOLVERS) as pool:
            return list(filter(None, pool.map(resolve, found)))

    def _inode(self, label: str) -> int:
        if (number := self._journal.number(label)) >> INODE_BITS - NODE_BITS:
            raise SnapfsError("this mount has used up its inode numbers. Mount the store again.")
        return number << NODE_BITS | ROOT

    def _label(self, inode: int) -> str:
        return self._journal[inode >> NODE_BITS]

    def _is_above_snapshots(self, inode: int) -> bool:
        """Say whether this is the root or a name's directory, and not part of a snapshot."""
        return "@" not in self._label(inode)

    def _attributes(self, inode: int) -> EntryAttributes:
        found = attributes(inode, stat.S_IFDIR | 0o555, TAG_CACHE_SECONDS)
        found.st_uid, found.st_gid = os.getuid(), os.getgid()
        if not self._is_above_snapshots(inode):
            found.attr_timeout = 0  # These are placeholders, so the kernel must not cache them.
        return found
