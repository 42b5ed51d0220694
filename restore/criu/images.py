"""CRIU's image files: a magic number, then protobuf messages, each behind its length.

The parsers take bytes and do no I/O; `reading` is the one way from a folder to them. Field
numbers are those of CRIU's `images/*.proto`.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from snapfs.restore.addresses import PAGE, Range
from snapfs.restore.criu.protobuf import Message
from snapfs.restore.errors import ImageError

# An image that is parsed here, such as a pagemap: room for millions of separate runs of pages.
MAX_IMAGE_SIZE = 64 << 20
MAX_PID = 1 << 22  # The kernel's own limit.

_COMMON_MAGIC = 0x54564319
_MAGIC = {
    "fdinfo": 0x56213732,
    "files": 0x56303138,
    "ids": 0x54432030,
    "mm": 0x57492820,
    "pagemap": 0x56084025,
    "pstree": 0x50273030,
}
PARENT, LAZY, PRESENT = 1, 2, 4

# The types of entries in files.img, and the field that holds the details of each.
REGULAR, PIPE, FIFO, INET, UNIX, TTY = 1, 2, 3, 4, 5, 11
LISTENING = 10  # The state of a socket.
UNIX_EXTERNAL = 1  # A flag of a socket that is only a peer of the workload's.
_DETAILS = {REGULAR: 3, PIPE: 18, FIFO: 17, INET: 4, UNIX: 16, TTY: 19}


class Memory(NamedTuple):
    """Where the pages of one process lie in its pages file."""

    name: str  # Of that file.
    size: int
    lazy: list[Range]  # What the pager places. CRIU reads all the rest itself.

    @property
    def path(self) -> bytes:
        return b"memory/" + self.name.encode()


class Tree(NamedTuple):
    pids: list[int]  # Of the processes, the first one first.
    last_pid: int  # The highest that any thread, group or session needs.
    parents: dict[int, int]  # Of each process, in the same order.


class OpenFile(NamedTuple):
    id: int
    type: int
    details: Message
    raw: bytes


def entries(kind: str, data: bytes) -> Iterator[Message]:
    if data[:8] != struct.pack("=II", _COMMON_MAGIC, _MAGIC[kind]):
        raise ImageError(f"it is not a {kind} image")
    at = 8
    while at < len(data):
        start = at + 4
        at = start + int.from_bytes(data[at:start], "little")
        if at > len(data):
            raise ImageError("it is cut short")
        yield Message(data[start:at])


def build(kind: str, messages: Iterable[bytes]) -> bytes:
    head = struct.pack("=II", _COMMON_MAGIC, _MAGIC[kind])
    return head + b"".join(struct.pack("=I", len(raw)) + raw for raw in messages)


def write(folder: str, name: str, kind: str, messages: Iterable[bytes]) -> None:
    data = build(kind, messages)
    with open(os.path.join(folder, name), "wb") as file:
        file.write(data)


def parse_tree(data: bytes) -> Tree:
    pids, last, parents = [], 0, {}
    for entry in entries("pstree", data):
        pids.append(entry.number(1))
        parents[pids[-1]] = entry.number(2)
        # The first is the process itself, and for a zombie CRIU writes any number there.
        threads = entry.numbers(5)[1:]
        last = max(last, pids[-1], entry.number(3), entry.number(4), *threads)
        if not pids[-1] or max(last, len(pids)) > MAX_PID:
            raise ImageError("it names a pid that can't exist")
    if not pids:
        raise ImageError("it names no process")
    return Tree(pids, last, parents)


def parse_pagemap(data: bytes) -> Memory:
    runs = entries("pagemap", data)
    head = next(runs, None)
    if head is None:
        raise ImageError("it is empty")
    lazy: list[Range] = []
    offset = end = 0
    for run in runs:
        address, size, flags = run.number(1), (run.number(5) or run.number(2)) * PAGE, run.number(4)
        if flags & PARENT or run.number(3):
            raise ImageError("it builds on an earlier dump (--prev-images-dir)")
        if flags & ~(LAZY | PRESENT) or max(run.fields, default=0) > 5:
            raise ImageError("it uses a feature of a later CRIU, such as compressed pages")
        if not flags & PRESENT:
            raise ImageError("it was dumped without its pages (--lazy-pages)")
        if address % PAGE or not size or address < end or address + size > 1 << 64:
            raise ImageError("its pages are misaligned or out of order")
        if flags & LAZY:
            lazy.append(Range(address, size, offset))
        offset, end = offset + size, address + size
    return Memory(f"pages-{head.number(1)}.img", offset, lazy)


def parse_files(data: bytes) -> list[OpenFile]:
    return [
        OpenFile(entry.number(2), kind, entry.message(_DETAILS.get(kind, 0)), entry.raw)
        for entry in entries("files", data)
        for kind in [entry.number(1)]
    ]


@contextmanager
def reading(folder: str, name: str) -> Iterator[bytes]:
    """Give an image's bytes to a block that parses them, and name the image if that fails."""
    try:
        try:
            with open(os.path.join(folder, name), "rb") as file:
                if os.fstat(file.fileno()).st_size > MAX_IMAGE_SIZE:
                    raise ImageError(f"it is over the limit of {MAX_IMAGE_SIZE >> 20} MiB")
                data = file.read()
        except FileNotFoundError:
            raise ImageError("it is missing") from None
        yield data
    except ImageError as error:
        raise unusable(name, str(error)) from None


def unusable(name: str, why: str) -> ImageError:
    return ImageError(
        f"can't use memory/{name}: {why}. "
        "Take the snapshot again, with `snapfs checkpoint` or a plain `criu dump` of CRIU 4.2."
    )


def tree(folder: str) -> Tree:
    with reading(folder, "pstree.img") as data:
        return parse_tree(data)


def files(folder: str) -> list[OpenFile]:
    with reading(folder, "files.img") as data:
        return parse_files(data)
