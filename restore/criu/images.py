"""Reading and writing CRIU's image files.

An image is two magic numbers followed by protobuf messages, each preceded by its length. The
parsers take bytes and do no I/O. `reading` loads an image from a folder for them.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from snapfs.restore.addresses import PAGE, Range
from snapfs.restore.criu.fields import (
    IMG_COMMON_MAGIC,
    MAGIC,
    PE_LAZY,
    PE_PARENT,
    PE_PRESENT,
    FdTypes,
    FileEntry,
    PagemapEntry,
    PagemapHead,
    PstreeEntry,
    RegFileEntry,
    UnixSkEntry,
)
from snapfs.restore.criu.protobuf import Message
from snapfs.restore.errors import ImageError

# The limit for an image that snapfs parses. A pagemap of this size lists millions of runs of pages.
MAX_IMAGE_SIZE = 64 << 20
MAX_PID = 1 << 22  # The kernel's own limit.

# For each type of open file, the field of its entry that holds its details.
_DETAILS_FIELD = {
    FdTypes.REG: FileEntry.REG,
    FdTypes.PIPE: FileEntry.PIPE,
    FdTypes.FIFO: FileEntry.FIFO,
    FdTypes.INETSK: FileEntry.ISK,
    FdTypes.UNIXSK: FileEntry.USK,
    FdTypes.TTY: FileEntry.TTY,
}
# For each type that can have a path, the field of its details that holds the path.
_PATH_FIELD = {FdTypes.REG: RegFileEntry.NAME, FdTypes.UNIXSK: UnixSkEntry.NAME}


class Memory(NamedTuple):
    """Where the pages of one process lie in its pages file."""

    name: str  # The name of the pages file.
    size: int  # The size that the pages file must have.
    lazy: list[Range]  # The pages that the pager places. CRIU reads all others itself.

    @property
    def path(self) -> bytes:
        return b"memory/" + self.name.encode()


class ProcessTree(NamedTuple):
    pids: list[int]  # The root comes first, and each parent comes before its children.
    last_pid: int  # The highest id of any process, thread, process group or session.
    parents: dict[int, int]  # The parent of each process, in the order of `pids`.


class OpenFile(NamedTuple):
    """One entry of files.img."""

    id: int
    type: int  # One of `FdTypes`.
    details: Message  # The message for that type. It is empty for types that snapfs doesn't read.
    raw: bytes  # The whole entry, as it is encoded.

    @property
    def path(self) -> bytes | None:
        """The path of a regular file or a Unix socket, and None for any other type.

        It is empty for a socket that is unbound or has an abstract name.
        """
        if self.type not in _PATH_FIELD:
            return None
        return self.details.text(_PATH_FIELD[self.type]).partition(b"\0")[0]


def entries(kind: str, data: bytes) -> Iterator[Message]:
    if data[:8] != struct.pack("=II", IMG_COMMON_MAGIC, MAGIC[kind]):
        raise ImageError(f"it is not a {kind} image")
    at = 8
    while at < len(data):
        start = at + 4
        at = start + int.from_bytes(data[at:start], "little")
        if at > len(data):
            raise ImageError("it is cut short")
        yield Message(data[start:at])


def build(kind: str, messages: Iterable[bytes]) -> bytes:
    head = struct.pack("=II", IMG_COMMON_MAGIC, MAGIC[kind])
    return head + b"".join(struct.pack("=I", len(raw)) + raw for raw in messages)


def write(folder: str, name: str, kind: str, messages: Iterable[bytes]) -> None:
    data = build(kind, messages)
    with open(os.path.join(folder, name), "wb") as file:
        file.write(data)


def parse_tree(data: bytes) -> ProcessTree:
    pids, last, parents = [], 0, {}
    for entry in entries("pstree", data):
        pids.append(entry.number(PstreeEntry.PID))
        parents[pids[-1]] = entry.number(PstreeEntry.PPID)
        # Skip the first thread: its id is the pid, except in a zombie, where CRIU writes garbage.
        threads = entry.numbers(PstreeEntry.THREADS)[1:]
        group, session = entry.number(PstreeEntry.PGID), entry.number(PstreeEntry.SID)
        last = max(last, pids[-1], group, session, *threads)
        if not pids[-1] or max(last, len(pids)) > MAX_PID:
            raise ImageError("it names a pid that can't exist")
    if not pids:
        raise ImageError("it names no process")
    return ProcessTree(pids, last, parents)


def parse_pagemap(data: bytes) -> Memory:
    runs = entries("pagemap", data)
    head = next(runs, None)
    if head is None:
        raise ImageError("it is empty")
    lazy: list[Range] = []
    offset = end = 0
    for run in runs:
        address, size = run.number(PagemapEntry.VADDR), page_count(run) * PAGE
        flags = run.number(PagemapEntry.FLAGS)
        if flags & PE_PARENT or run.number(PagemapEntry.IN_PARENT):
            raise ImageError("it builds on an earlier dump (--prev-images-dir)")
        # `NR_PAGES` is the last field that CRIU 4.2 defines.
        if flags & ~(PE_LAZY | PE_PRESENT) or max(run.fields, default=0) > PagemapEntry.NR_PAGES:
            raise ImageError("it uses a feature of a later CRIU, such as compressed pages")
        if not flags & PE_PRESENT:
            raise ImageError("it was dumped without its pages (--lazy-pages)")
        if address % PAGE or not size or address < end or address + size > 1 << 64:
            raise ImageError("its pages are misaligned or out of order")
        if flags & PE_LAZY:
            lazy.append(Range(address, size, offset))
        offset, end = offset + size, address + size
    return Memory(pages_file_name(head), offset, lazy)


def pages_file_name(head: Message) -> str:
    """Return the name of the pages file that a pagemap's first entry refers to."""
    return f"pages-{head.number(PagemapHead.PAGES_ID)}.img"


def page_count(run: Message) -> int:
    """Return the number of pages in an entry of a pagemap."""
    return run.number(PagemapEntry.NR_PAGES) or run.number(PagemapEntry.COMPAT_NR_PAGES)


def parse_files(data: bytes) -> list[OpenFile]:
    return [
        OpenFile(entry.number(FileEntry.ID), kind, details, entry.raw)
        for entry in entries("files", data)
        for kind in [entry.number(FileEntry.TYPE)]
        for details in [entry.message(_DETAILS_FIELD.get(kind, 0))]  # No field has the number 0.
    ]


@contextmanager
def reading(folder: str, name: str) -> Iterator[bytes]:
    """Yield an image's bytes. If parsing them in the block fails, the error names the image."""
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


def tree(folder: str) -> ProcessTree:
    with reading(folder, "pstree.img") as data:
        return parse_tree(data)


def files(folder: str) -> list[OpenFile]:
    with reading(folder, "files.img") as data:
        return parse_files(data)
