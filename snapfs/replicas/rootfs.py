"""What container runtimes need from snapshots: a mount, small files, and a checkpoint's tree.

FUSE and the publisher are slow to load, so each method imports the one that it needs.
"""

import posixpath
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from snapfs.format.ref import Ref
from snapfs.reader import Reader, Snapshot
from snapfs.repository import Repository
from snapfs.restore.registry import RegistryEntry
from snapfs.settings import Settings

if TYPE_CHECKING:
    from snapfs.publish.tree import Tree

ROOTFS = b"rootfs"
# The limit for /etc/passwd and /etc/group, which has room for a hundred thousand accounts.
MAX_READ_BYTES = 16 << 20
MAX_SYMLINKS = 40


class SnapshotRootfs:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def mount(self, source: Snapshot, path: str) -> AbstractContextManager[None]:
        from snapfs.mount.embedded import serving

        return serving(source.reader, source, path)

    def attributes(self, source: Snapshot) -> tuple[int, int, int] | None:
        node = source.find(ROOTFS)
        if node is None or not stat.S_ISDIR(node.entry.mode):
            return None
        return stat.S_IMODE(node.entry.mode), node.entry.uid, node.entry.gid

    def read(self, source: Snapshot, path: str) -> bytes:
        name = path.encode()
        for _ in range(MAX_SYMLINKS):
            node = source.find(ROOTFS + name)
            if node and stat.S_ISREG(node.entry.mode):
                return bytes(source.file(node).read(0, MAX_READ_BYTES))
            if not (node and node.entry.target):
                break
            name = posixpath.normpath(posixpath.join(posixpath.dirname(name), node.entry.target))
        return b""

    @contextmanager
    def overlaid(self, entry: RegistryEntry, upper: str) -> Iterator["Tree"]:
        from snapfs.oci.upper import overlaid

        # The lower snapshot is opened by its id and in its own store, because its name may have
        # moved, and this checkpoint may go to another store.
        settings = self._settings._replace(store=entry.store)
        if settings.has_key and entry.store != self._settings.store:
            # The id vouches for every byte, so a plain store will do even though a key is set.
            with Repository.open(settings) as repository:
                if not repository.encryption.has_marker():
                    settings = settings.with_key()
        with Reader(settings) as reader:
            lower = reader.open(Ref.parse(f"lower@{entry.snapshot}"), hot=False)
            yield overlaid(lower, ROOTFS, upper)

    def scanned(
        self, root: str, changing: Collection[int], stored: Callable[[], str | None]
    ) -> AbstractContextManager["Tree"]:
        from snapfs.oci.rescan import rescanned

        return rescanned(self._settings, root, ROOTFS, changing, stored)
