"""A mount that a thread of the calling process serves, from the reader that it already has."""

import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from snapfs.errors import NotFoundError
from snapfs.mount import mountinfo
from snapfs.mount.connection import Connection, load_libfuse
from snapfs.reader import BaseReader, Snapshot
from snapfs.text import printable

if TYPE_CHECKING:
    from snapfs.mount.filesystem import Filesystem


@contextmanager
def serving(
    reader: BaseReader, snapshot: Snapshot, path: str | os.PathLike[str], subtree: bytes = b""
) -> Iterator[None]:
    """Serve a directory of `snapshot` at `path` while the block runs. One at a time per process.

    Every user who can reach `path` may use the mount, as far as its modes allow. An overlay on top
    decides for itself about setuid programs and devices. This process must not map the mount's
    files, or touch them in any call that keeps the GIL: it would wait for itself.
    """
    filesystem = filesystem_of(reader, snapshot, subtree)
    from snapfs.mount.loop import RequestLoop

    with closing(Connection(mountinfo.resolve(path), snapshot.id, allow_other=True)) as connection:
        loop = RequestLoop(connection.fd, filesystem)
        try:
            yield
        finally:
            loop.stop()
            loop.wait()


def filesystem_of(reader: BaseReader, snapshot: Snapshot, subtree: bytes) -> "Filesystem":
    load_libfuse()  # This comes first, to explain a missing library before an import trips on it.
    from snapfs.mount.filesystem import Filesystem, MountedTree

    root = snapshot.find(subtree)
    if root is None or not stat.S_ISDIR(root.entry.mode):
        raise NotFoundError(f"snapshot {snapshot.id} has no {printable(subtree)}/ to mount.")
    return Filesystem(reader, MountedTree(snapshot, root))
