"""What changed between two snapshots. Their tables are in one order, so one pass compares them."""

import os
import stat
from collections.abc import Iterator
from heapq import merge
from itertools import groupby, zip_longest

from snapfs.format.entry import Entry, order
from snapfs.maintenance.inspect import chunks, extents
from snapfs.maintenance.results import Change, Difference
from snapfs.reader import Node, Snapshot


def diff(old: Snapshot, new: Snapshot) -> Difference:
    known = {chunk.id for chunk in chunks(old)}
    fresh: dict[bytes, int] = {}
    changes = []
    for before, after in _pairs(old, new):
        what = _what(old, before, new, after) if before and after else []
        if before and after and not what:
            continue
        node = after or before
        assert node
        found = (extent.chunk for extent in extents(new, after)) if after else ()
        added = {chunk.id: chunk.size for chunk in found if chunk and chunk.id not in known}
        fresh |= added
        changes.append(
            Change(
                path=os.fsdecode(node.entry.path) or ".",
                change="changed" if what else "added" if after else "removed",
                what=what,
                new_bytes=sum(added.values()),
            )
        )
    keys = old.description.keys() | new.description.keys()
    return Difference(
        old=old.id,
        new=new.id,
        changes=sorted(changes, key=lambda change: change["path"].split("/")),
        description=sorted(k for k in keys if old.description.get(k) != new.description.get(k)),
        new_bytes=sum(fresh.values()),
    )


def _pairs(old: Snapshot, new: Snapshot) -> Iterator[tuple[Node | None, Node | None]]:
    def rows(side: int, snapshot: Snapshot) -> Iterator[tuple[bytes, int, Node]]:
        return ((order(node.entry.path), side, node) for node in snapshot.walk())

    for _, same in groupby(merge(rows(0, old), rows(1, new)), key=lambda row: row[0]):
        sides = {side: node for _, side, node in same}
        yield sides.get(0), sides.get(1)


def _what(old: Snapshot, before: Node, new: Snapshot, after: Node) -> list[str]:
    if stat.S_IFMT(before.entry.mode) != stat.S_IFMT(after.entry.mode):
        return ["type"]
    was, now = _attributes(before.entry), _attributes(after.entry)
    same = all(a == b for a, b in zip_longest(_content(old, before), _content(new, after)))
    return ["content"] * (not same) + [name for name in was if was[name] != now[name]]


def _content(snapshot: Snapshot, node: Node) -> Iterator[tuple[int, bytes | None]]:
    return ((size, chunk.id if chunk else None) for _, size, chunk in extents(snapshot, node))


def _attributes(entry: Entry) -> dict[str, object]:
    return {
        "target": entry.target,
        "device": entry.device,
        "mode": entry.mode,
        "owner": (entry.uid, entry.gid),
        "xattrs": entry.xattrs,
        "links": (entry.nlink, entry.link),
        "mtime": entry.mtime_ns,
    }
