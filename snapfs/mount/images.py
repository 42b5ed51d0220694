"""A node's mount: the root filesystem of each image in the store, in a folder named by its id.

No other kind of snapshot is shown, since those hold the memory of pods. The root lists nothing, so
a program that walks the node's disk doesn't download the images.

An overlay passes its lower folder's inode numbers on, and a 32-bit `stat` refuses large ones. So
each image takes only as many numbers as it has entries, right after those of the one before.
"""

import errno
import os
import stat
import time
from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import trio
from pyfuse3 import EntryAttributes, FUSEError, ReaddirToken, RequestContext

from snapfs import protocol
from snapfs.errors import CorruptError, NotFoundError, SnapfsError, UnavailableError, UsageError
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.mount import orders
from snapfs.mount.filesystem import (
    FOREVER,
    ROOT,
    MountedTree,
    attributes,
    failure,
    list_dots,
)
from snapfs.mount.journal import Journal
from snapfs.mount.nearby import Nearby
from snapfs.mount.wholestore import MAX_OPEN, ManyTrees
from snapfs.reader import Node, Reader, Snapshot
from snapfs.reader.queue import AHEAD

# The caller of an order can't be killed until it has its answer, so it gets one after this time.
ORDER_TIMEOUT = 5.0
# How much longer than for its head an order waits for the list of damaged packs. A node that reads
# through a cache may be unable to reach the bucket, which alone can be listed.
MARKS_TIMEOUT = 1.0
# An image with up to this many entries has all of its metadata fetched ahead: a few MiB at most.
MAX_ENTRIES_AHEAD = 200_000


class ImagesFilesystem(ManyTrees):
    """The journal labels each tree as "ID ENTRIES"."""

    def __init__(self, reader: Reader, journal: Journal) -> None:
        super().__init__(reader, journal)
        self._numbers: dict[str, int] = {}  # The trees, by their snapshots' ids.
        self._ends = [ROOT]  # The last inode number of each tree.
        self._marks: Future[set[str]] | None = None
        for number in range(1, len(journal)):
            id, entries = journal[number].split()
            self._number(id, int(entries))

    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        if parent_inode != ROOT:
            return await super().lookup(parent_inode, name, ctx)
        try:
            tree = await self._opened(os.fsdecode(name))
            return tree.attributes(tree.root)
        except (NotFoundError, UsageError):
            return attributes(0, 0, 0)
        except FUSEError:
            raise
        except Exception as error:
            raise failure(f"can't open the image {os.fsdecode(name)!r}", error) from None

    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        if inode != ROOT:
            return await super().getattr(inode, ctx)
        return attributes(ROOT, stat.S_IFDIR | 0o500, FOREVER)

    async def readdir(self, fh: int, start_id: int, token: ReaddirToken) -> None:
        if fh != ROOT:
            return await super().readdir(fh, start_id, token)
        return list_dots(token, start_id, ROOT, ROOT)

    async def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[bytes]:
        return [] if inode == ROOT else await super().listxattr(inode, ctx)

    async def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        if inode != ROOT:
            return await super().getxattr(inode, name, ctx)
        if not name.startswith(orders.PREFIX):
            raise FUSEError(errno.ENODATA)
        verb, _, ref = os.fsdecode(name.removeprefix(orders.PREFIX)).partition(".")
        try:
            return protocol.encode(orders.Answer(id=await self._carry_out(verb, Ref.parse(ref))))
        except SnapfsError as error:
            return protocol.encode(orders.Answer.of(error))
        except trio.TooSlowError:
            slow = f"{self._reader.repository.url} didn't answer within {ORDER_TIMEOUT:g} s."
            return protocol.encode(orders.Answer.of(UnavailableError(slow)))
        except FUSEError:
            raise
        except Exception as error:
            raise failure(f"can't {verb} {ref!r}", error) from None

    async def _carry_out(self, verb: str, ref: Ref) -> str:
        marks = self._damaged_packs()
        if verb == "find":
            return await self._in_thread(partial(self._find, ref, marks), ORDER_TIMEOUT)
        snapshot, root = await self._in_thread(partial(self._stream, ref, marks), ORDER_TIMEOUT)
        tree = self._keep(snapshot, root)
        if snapshot.workset and tree.snapshot is not snapshot:  # It may have been added since.
            tree.snapshot.workset = snapshot.workset
            tree.nearby = Nearby(tree.snapshot)
        return snapshot.id

    def _damaged_packs(self) -> Future[set[str]]:
        """List the marks of `verify` while the ref is read. The orders of one pull share a list."""

        def run() -> None:
            found: set[str] = set()
            try:
                with suppress(SnapfsError):  # Not every store can be listed.
                    found = self._reader.repository.records.damaged_packs()
            finally:
                marks.set_result(found)

        if self._marks is None or self._marks.done():
            marks = self._marks = Future[set[str]]()
            trio.lowlevel.start_thread_soon(run, lambda _: None)
        return self._marks

    def _find(self, ref: Ref, marks: Future[set[str]]) -> str:
        refs = self._reader.repository.refs  # The cache would hide that the store is down.
        return _undamaged(_image(refs.head(refs.resolve(ref))), marks).id

    def _stream(self, ref: Ref, marks: Future[set[str]]) -> tuple[Snapshot, Node]:
        snapshot = self._reader.open(ref, at_once=lambda _: False)
        if _image(snapshot.head).entries <= MAX_ENTRIES_AHEAD:
            trio.lowlevel.start_thread_soon(partial(_fetch_metadata, snapshot), lambda _: None)
        snapshot.stream_working_set()
        _undamaged(snapshot.head, marks)
        return snapshot, _rootfs(snapshot)

    async def _tree(self, inode: int) -> MountedTree:
        number = bisect_left(self._ends, inode)
        tree = self._trees.get(number) or await self._opened(self._journal[number].split()[0])
        self._asked[number] = time.monotonic()
        return tree

    async def _opened(self, id: str) -> MountedTree:
        def open_image() -> tuple[Snapshot, Node]:
            snapshot = self._reader.open(Ref.parse(f"image@{id}"), hot=False)
            return snapshot, _rootfs(snapshot)

        tree = self._trees.get(self._numbers.get(id, 0))
        return tree or self._keep(*await self._in_thread(open_image))

    def _keep(self, snapshot: Snapshot, root: Node) -> MountedTree:
        """Return the tree of this snapshot, which may be open already."""
        number = self._number(snapshot.id, snapshot.head.entries)
        if number not in self._trees:
            if len(self._trees) >= MAX_OPEN:
                oldest = min(self._asked, key=self._asked.__getitem__)
                del self._trees[oldest], self._asked[oldest]
            self._trees[number] = MountedTree(snapshot, root, self._ends[number - 1])
        self._asked[number] = time.monotonic()
        return self._trees[number]

    def _number(self, id: str, entries: int) -> int:
        if id not in self._numbers:
            self._numbers[id] = self._journal.number(f"{id} {entries}")
            self._ends.append(self._ends[-1] + entries)
        return self._numbers[id]


def _image(head: Head) -> Head:
    if head.kind != "image":
        raise UsageError(f"snapshot {head.id} is of the kind {head.kind}, and not an image.")
    return head


def _undamaged(head: Head, marks: Future[set[str]]) -> Head:
    with suppress(TimeoutError):
        if marks.result(MARKS_TIMEOUT).intersection(head.packs):
            raise CorruptError(f"`snapfs verify` has found damage in the packs of {head.id}.")
    return head


def _rootfs(snapshot: Snapshot) -> Node:
    _image(snapshot.head)
    root = snapshot.find(b"rootfs")
    if root is None or not stat.S_ISDIR(root.entry.mode):
        raise CorruptError(f"the image {snapshot.id} has no rootfs/. Remove its ref.")
    return root


def _fetch_metadata(snapshot: Snapshot) -> None:
    """Fetch the table of entries a level at a time, so that no lookup waits for a round trip."""
    blocks = [snapshot.head.root]
    with suppress(SnapfsError):  # The lookup that needs a block reports the error.
        while blocks and blocks[0].level:
            links = [(block, index) for block in blocks for index in range(len(block.items))]
            chunks = filter(None, (block.chunk(index) for block, index in links))
            snapshot.reader.fetcher.prefetch(chunks, AHEAD)
            blocks = [snapshot.below(*link) for link in links] if blocks[0].level > 1 else []
