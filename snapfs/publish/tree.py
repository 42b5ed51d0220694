"""Trees: entries in the table's order, each with a way to load its content."""

import heapq
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from snapfs.format.entry import Entry, order
from snapfs.format.ref import Ref
from snapfs.publish.content import Content
from snapfs.publish.files import DiskFile
from snapfs.publish.scan import DiskLoad, Load, Scan
from snapfs.publish.writer import Writer
from snapfs.reader.snapshot import Node, Snapshot
from snapfs.results import Published
from snapfs.telemetry import trace

__all__ = [
    "Load",
    "Scan",
    "Tree",
    "add_tree",
    "merge",
    "of_files",
    "private",
    "publish_tree",
    "subtree",
]

Tree = Iterable[tuple[Entry, Load | None]]


def subtree(snapshot: Snapshot, path: bytes = b"") -> Tree:
    """Return a directory of an existing snapshot. Its hard links must all stay inside it."""

    def loader(node: Node) -> Callable[[Writer], Content]:
        return lambda writer: writer.reuse(snapshot.file(node))

    skip = len(path) + 1 if path else 0
    for node in snapshot.walk(path):
        entry = node.entry._replace(path=node.entry.path[skip:], link=node.entry.link[skip:])
        yield entry, loader(node) if stat.S_ISREG(entry.mode) else None


def of_files(files: Mapping[str, tuple[str, os.stat_result]]) -> Tree:
    """Return a tree of files that lie elsewhere. Each absolute path has its source and status."""
    entries: dict[bytes, tuple[Entry, Load | None]] = {}
    for name, (source, found) in files.items():
        path = os.fsencode(name).lstrip(b"/")
        entry = Entry(path, found.st_mode, found.st_uid, found.st_gid, found.st_mtime_ns)
        entries[path] = entry, DiskLoad(DiskFile.of(os.fsencode(source), found))
        while path:
            path = os.path.dirname(path)
            entries[path] = Entry(path, stat.S_IFDIR | 0o755), None
    return [entries[path] for path in sorted(entries, key=order)]


def merge(trees: Mapping[bytes, Tree]) -> Tree:
    """Put trees side by side, each under its own name."""
    yield Entry(b"", stat.S_IFDIR | 0o755), None
    moved = [_below(name, tree) for name, tree in trees.items()]
    yield from heapq.merge(*moved, key=lambda item: order(item[0].path))


def private(tree: Tree) -> Tree:
    """Give a tree's root the mode 0700, because a process's memory may hold secrets."""
    for entry, load in tree:
        yield entry if entry.path else entry._replace(mode=stat.S_IFDIR | 0o700), load


def add_tree(writer: Writer, tree: Tree) -> None:
    linked: dict[bytes, Content] = {}
    with trace.span("phase", "read"):
        for entry, load in tree:
            content = linked.get(entry.link) or (load(writer) if load else None)
            if content and entry.nlink > 1 and not entry.link:
                linked[entry.path] = content
            writer.add(entry, content)


def publish_tree(
    writer: Writer, ref: Ref, tree: Tree, description: Mapping[str, Any] | None = None
) -> Published:
    add_tree(writer, tree)
    return writer.commit(ref, description)


def _below(name: bytes, tree: Tree) -> Iterator[tuple[Entry, Load | None]]:
    for entry, load in tree:
        path = name + b"/" + entry.path if entry.path else name
        yield entry._replace(path=path, link=entry.link and name + b"/" + entry.link), load
