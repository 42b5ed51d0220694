"""A folder that is checkpointed again and again, with no overlay to say what changed.

A note on the worker says how each file looked to `stat`, and which snapshot holds it. A file
that looks the same is taken over by its chunks' names. Without the note, everything is read.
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
from snapfs.publish.tree import Scan, Tree
from snapfs.publish.writer import Content, Writer
from snapfs.reader import Node, Reader, Snapshot
from snapfs.settings import Settings

# A file that changed this recently can change again under the same coarse time stamp.
SETTLED_NS = 1_000_000_000


@contextmanager
def rescanned(
    settings: Settings,
    root: str,
    below: bytes,
    changing: Collection[int],
    stored: Callable[[], str | None],
) -> Iterator[Tree]:
    """Give the tree of `root`, which the block stores as `below` in the snapshot `stored()`.

    The inodes in `changing` may change without a sign, so they are neither trusted nor noted.
    """
    name = hashlib.sha256(os.fsencode(f"{settings.store}\0{root}")).hexdigest()
    note = os.path.join(settings.state, "scans", name)
    looks: dict[str, list[int]] = {}
    settled = time.time_ns() - SETTLED_NS

    def tree(earlier: Snapshot | None, looked: dict[str, list[int]]) -> Tree:
        for entry, load in Scan(root):
            if stat.S_ISREG(entry.mode):
                path = os.fsdecode(entry.path)
                found = os.lstat(os.path.join(root, path))
                if found.st_ino not in changing and found.st_ctime_ns < settled:
                    looks[path] = [
                        found.st_ino,
                        found.st_size,
                        found.st_mtime_ns,
                        found.st_ctime_ns,
                    ]
                    same = earlier and looked.get(path) == looks[path]
                    if earlier and same and (node := earlier.find(below + b"/" + entry.path)):
                        load = partial(_reuse, earlier, node)
            yield entry, load

    with Reader(settings) as reader:
        yield tree(*_recall(reader, note))
    if snapshot := stored():
        with suppress(OSError):
            os.makedirs(os.path.dirname(note), 0o700, exist_ok=True)
            with open(note, "w", encoding="ascii") as file:
                json.dump([snapshot, looks], file)


def _recall(reader: Reader, note: str) -> tuple[Snapshot | None, dict[str, list[int]]]:
    try:
        with open(note, "rb") as file:
            snapshot, looked = json.load(file)
        return reader.open(Ref.parse(f"earlier@{snapshot}"), hot=False), looked
    except (OSError, ValueError, SnapfsError):
        return None, {}


def _reuse(snapshot: Snapshot, node: Node, writer: Writer) -> Content:
    return writer.reuse(snapshot.file(node))
