"""A folder that is checkpointed again and again, with no overlay to say what changed.

A file in the worker's state folder notes each file's `stat` values, and which snapshot holds it.
If those values are unchanged, the file's chunks are reused from that snapshot without being read.
Without that note, everything is read.
"""

import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from snapfs.errors import SnapfsError
from snapfs.format.ref import Ref
from snapfs.publish.content import Content
from snapfs.publish.tree import Scan, Tree
from snapfs.publish.writer import Writer
from snapfs.reader import Node, Reader, Snapshot
from snapfs.settings import Settings

# Time stamps are coarse, so a file that changed this recently could change again and keep its own.
SETTLED_NS = 1_000_000_000


@contextmanager
def rescanned(
    settings: Settings,
    root: str,
    below: bytes,
    changing: Collection[int],
    stored: Callable[[], str | None],
) -> Iterator[Tree]:
    """Give the tree of `root`. The caller stores it under the path `below` of a new snapshot.

    After the block, `stored()` must return that snapshot's id, or None if there is none. The inodes
    in `changing` can change without `stat` showing it, so they are always read and never noted.
    """
    name = hashlib.sha256(os.fsencode(f"{settings.store}\0{root}")).hexdigest()
    note = os.path.join(settings.state, "scans", name)
    new_stats: dict[str, list[int]] = {}
    settled = time.time_ns() - SETTLED_NS

    def tree(earlier: Snapshot | None, old_stats: dict[str, list[int]]) -> Tree:
        for entry, load in Scan(root):
            if stat.S_ISREG(entry.mode):
                path = os.fsdecode(entry.path)
                found = os.lstat(os.path.join(root, path))
                if found.st_ino not in changing and found.st_ctime_ns < settled:
                    new_stats[path] = [
                        found.st_ino,
                        found.st_size,
                        found.st_mtime_ns,
                        found.st_ctime_ns,
                    ]
                    same = earlier and old_stats.get(path) == new_stats[path]
                    if earlier and same and (node := earlier.find(below + b"/" + entry.path)):
                        load = partial(_reuse, earlier, node)
            yield entry, load

    with Reader(settings) as reader:
        yield tree(*_read_note(reader, note))
    if snapshot := stored():
        with suppress(OSError):
            os.makedirs(os.path.dirname(note), 0o700, exist_ok=True)
            with open(note, "w", encoding="ascii") as file:
                json.dump([snapshot, new_stats], file)


def _read_note(reader: Reader, note: str) -> tuple[Snapshot | None, dict[str, list[int]]]:
    try:
        with open(note, "rb") as file:
            snapshot, old_stats = json.load(file)
        return reader.open(Ref.parse(f"earlier@{snapshot}"), hot=False), old_stats
    except (OSError, ValueError, SnapfsError):
        return None, {}


def _reuse(snapshot: Snapshot, node: Node, writer: Writer) -> Content:
    return writer.reuse(snapshot.file(node))
