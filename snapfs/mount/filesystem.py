"""The answers to the kernel's requests, for one snapshot or one directory of it.

Snapshots never change, so the kernel may keep every answer for good, and no answer depends on an
earlier one: inode numbers and file handles mean the same to a server that has just taken over.
A request that the reader's caches can serve is answered at once, on the same thread. Any other
suspends its task until the reader calls back, so a thousand waiting reads cost no threads.
"""

import errno
import itertools
import logging
import os
import stat
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import lru_cache, partial
from typing import TypeVar

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FUSEError, ReaddirToken, RequestContext

from snapfs.errors import SnapfsError
from snapfs.format import limits
from snapfs.format.head import Head
from snapfs.mount.dense import DenseReads
from snapfs.mount.nearby import Nearby
from snapfs.mount.push import Pusher
from snapfs.mount.stream import ReadStream
from snapfs.reader import BaseReader, File, Node, NotReady, Snapshot
from snapfs.telemetry import trace
from snapfs.text import printable

log = logging.getLogger(__name__)
T = TypeVar("T")

ROOT = 1
FOREVER = 365 * 86_400.0
NAME_MAX = 255
# Programs size their reads by this. It matches the kernel's read-ahead.
BLOCK_SIZE = 128 << 10

# An inode number has a node's number in its low bits, and its tree's number above those. A file
# handle adds a serial number above both, so that each opening of a file has its own read-ahead.
NODE_BITS = limits.ENTRIES.bit_length()
INODE_BITS = 54

# Requests come in bursts for one file or folder, so recent nodes are cached. There are only a few,
# because each keeps its metadata block in memory.
RECENT_NODES = 32


class MountedTree:
    """A directory of a snapshot, and its place among the mount's inode numbers."""

    def __init__(self, snapshot: Snapshot, root: Node, base: int = 0, parent: int = ROOT) -> None:
        self.snapshot = snapshot
        self.root = root
        self.base = base
        self.parent = parent
        self.nearby = Nearby(snapshot)
        self._numbered = lru_cache(RECENT_NODES)(snapshot.node)

    def node(self, inode: int) -> Node:
        return self.root if inode == self.base + ROOT else self._numbered(inode - self.base)

    def inode(self, node: Node) -> int:
        return self.base + (ROOT if node.ino == self.root.ino else self.snapshot.inode(node))

    def above(self, node: Node) -> int:
        if node.ino == self.root.ino:
            return self.parent
        return self.inode(self.snapshot.find(node.entry.path.rpartition(b"/")[0]) or self.root)

    def attributes(self, node: Node) -> EntryAttributes:
        entry = node.entry
        found = attributes(self.inode(node), entry.mode, FOREVER)
        found.st_nlink = entry.nlink
        found.st_uid = entry.uid
        found.st_gid = entry.gid
        found.st_size = entry.size or len(entry.target)
        found.st_blocks = (entry.size + 511) // 512
        found.st_atime_ns = found.st_mtime_ns = found.st_ctime_ns = entry.mtime_ns
        if entry.device != (0, 0):
            found.st_rdev = os.makedev(*entry.device)
        return found


def attributes(inode: int, mode: int, timeout: float) -> EntryAttributes:
    """Start an answer that holds for `timeout` seconds. Inode 0 says that a name is missing."""
    found = EntryAttributes()
    found.st_ino = inode
    found.st_mode = mode
    found.st_blksize = BLOCK_SIZE
    found.entry_timeout = found.attr_timeout = timeout
    return found


def list_dots(token: ReaddirToken, position: int, inode: int, parent: int) -> None:
    """List "." and "..", at positions 0 and 1, from `position` on. They fit in any empty reply."""
    for index, (name, number) in enumerate(((b".", inode), (b"..", parent))):
        if index >= position:
            pyfuse3.readdir_reply(token, name, attributes(number, stat.S_IFDIR, 0), index + 1)


class Filesystem(pyfuse3.Operations):
    """The mount is read-only, and the kernel stops sending the operations that are missing here."""

    on_init: Callable[[], None]
    pusher: Pusher | None = None  # Without one, the kernel has to ask for every byte.
    # Set where files are read through mappings, and not in sequence. It runs their read-ahead.
    dense_pool: Executor | None = None

    def __init__(self, reader: BaseReader, tree: MountedTree | None) -> None:
        self._reader = reader
        self._trees = {0: tree} if tree else {}
        self._files: dict[int, tuple[MountedTree, File, ReadStream | DenseReads]] = {}
        self._serials = itertools.cycle(range(1 << 64 - INODE_BITS))
        self._waits: set[trio.CancelScope] = set()
        self._abandoned = False
        self._is_shielded = True

    def init(self) -> None:
        self.on_init()

    def is_waiting(self) -> bool:
        return bool(self._waits)

    def in_use(self) -> list[Head]:
        """Name the snapshots that must not be collected. Any thread may ask."""
        return [self._trees[0].snapshot.head]

    def abandon(self) -> None:
        """Fail every request that waits for the store, so that the request loop can end now."""
        self._abandoned = True
        for scope in self._waits:
            scope.cancel()

    def hand_over(self) -> None:
        """Let the end of the request loop cancel the waiting requests, which then get no answer."""
        self._is_shielded = False
        for scope in self._waits:
            scope.shield = False

    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        def find(tree: MountedTree, parent: Node) -> EntryAttributes:
            path = parent.entry.path
            node = tree.snapshot.find(path + b"/" + name if path else name)
            if node is None and len(name) > NAME_MAX:
                raise FUSEError(errno.ENAMETOOLONG)
            return attributes(0, 0, FOREVER) if node is None else tree.attributes(node)

        return await self._answer("look in", parent_inode, find)

    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        return await self._answer("stat", inode, MountedTree.attributes)

    async def readlink(self, inode: int, ctx: RequestContext) -> bytes:
        return await self._answer("read", inode, lambda _, node: node.entry.target)

    async def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        if (value := (await self._xattrs(inode)).get(name)) is None:
            raise FUSEError(errno.ENODATA)
        return value

    async def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[bytes]:
        names = await self._xattrs(inode)
        return [name for name in names if ctx.uid == 0 or not name.startswith(b"trusted.")]

    async def opendir(self, inode: int, ctx: RequestContext) -> int:
        return inode

    async def readdir(self, fh: int, start_id: int, token: ReaddirToken) -> None:
        position = start_id

        def fill(tree: MountedTree, folder: Node) -> None:
            nonlocal position  # After a wait, go on from where it stopped.
            if position < 2:
                list_dots(token, position, fh, tree.above(folder))
                position = 2
            for node in tree.snapshot.children(folder, position - 2):
                found = tree.attributes(node)
                if not pyfuse3.readdir_reply(token, node.entry.name, found, position + 1):
                    break
                position += 1

        await self._answer("list", fh, fill)

    async def releasedir(self, fh: int) -> None:
        pass

    async def open(self, inode: int, flags: int, ctx: RequestContext) -> pyfuse3.FileInfo:
        if flags & os.O_ACCMODE != os.O_RDONLY:  # Root can remount anything read-write.
            raise FUSEError(errno.EROFS)
        return pyfuse3.FileInfo(fh=self._handle(inode), keep_cache=True)

    async def read(self, fh: int, off: int, size: int) -> bytes:
        noted = False

        def read(tree: MountedTree, node: Node) -> bytes:
            nonlocal noted
            # A mount of a whole store may have closed this snapshot and opened it again.
            if fh not in self._files or self._files[fh][0] is not tree:
                file = tree.snapshot.file(node)
                self._files[fh] = tree, file, self._follow(file, inode)
            _, file, stream = self._files[fh]
            if not noted:
                noted = True
                stream.note(off, size)
            try:
                return file.read(off, size)  # type: ignore[return-value]  # Any buffer will do.
            except NotReady:
                tree.nearby.missed(node)
                raise

        inode = fh & (1 << INODE_BITS) - 1
        with trace.span("read", "mount", inode=inode, offset=off, size=size):
            return await self._answer("read", inode, read)

    async def release(self, fh: int) -> None:
        if opened := self._files.pop(fh, None):
            opened[2].close()

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        heads = [tree.snapshot.head for tree in self._trees.values()]
        found = pyfuse3.StatvfsData()
        found.f_bsize = found.f_frsize = 4096
        found.f_blocks = (sum(head.bytes for head in heads) + 4095) // 4096
        found.f_files = sum(head.entries for head in heads)
        found.f_namemax = NAME_MAX
        return found

    def _follow(self, file: File, inode: int) -> ReadStream | DenseReads:
        if self.dense_pool:
            return DenseReads(file, self.dense_pool)
        return ReadStream(file, inode, self.pusher)

    def _handle(self, inode: int) -> int:
        return next(self._serials) << INODE_BITS | inode

    async def _xattrs(self, inode: int) -> dict[bytes, bytes]:
        return await self._answer("stat", inode, lambda _, node: dict(node.entry.xattrs))

    async def _tree(self, inode: int) -> MountedTree:
        return self._trees[0]

    async def _answer(self, verb: str, inode: int, work: Callable[[MountedTree, Node], T]) -> T:
        """Run `work` until the reader has what it needs. Any failure is EIO for this request."""
        node = None
        try:
            tree = await self._tree(inode)
            while True:
                try:
                    with self._reader.nowait():
                        node = node or tree.node(inode)
                        return work(tree, node)
                except NotReady as pending:
                    await self._wait(partial(_until_ready, pending))
                    if pending.failure:
                        raise pending.failure from None
        except FUSEError:
            raise
        except Exception as error:
            what = f"/{printable(node.entry.path)}" if node else f"inode {inode}"
            raise failure(f"can't {verb} {what}", error) from None

    async def _in_thread(self, call: Callable[[], T], timeout: float | None = None) -> T:
        async def wait() -> T:
            with trio.fail_after(timeout or float("inf")):
                return await trio.to_thread.run_sync(call, abandon_on_cancel=True)

        return await self._wait(wait)

    async def _wait(self, wait: Callable[[], Awaitable[T]]) -> T:
        """Wait, and let only `abandon` cancel it: an unanswered request hangs its caller."""
        if not self._abandoned:
            with trio.CancelScope(shield=self._is_shielded) as scope:
                self._waits.add(scope)
                try:
                    return await wait()
                finally:
                    self._waits.remove(scope)
        raise FUSEError(errno.ENOTCONN)


def failure(what: str, error: Exception) -> FUSEError:
    """Log the cause, and return the errno for the caller."""
    trace.count("mount_errors")
    log.error("%s: %s", what, error, exc_info=not isinstance(error, SnapfsError | OSError))
    return FUSEError(errno.EIO)


async def _until_ready(pending: NotReady) -> None:
    ready = trio.Event()
    token = trio.lowlevel.current_trio_token()

    def wake() -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(ready.set)

    pending.when_ready(wake)
    with trio.move_on_after(pending.timeout):
        await ready.wait()
