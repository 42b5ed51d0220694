"""Reading and writing CRIU's image files.

An image is two magic numbers followed by protobuf messages, each preceded by its length. The
parsers take bytes and do no I/O. `reading` loads an image from a folder for them.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from snapfs.restore.addresses import PAGE, Range
from snapfs.restore.criu.fields import (
    IMG_COMMON_MAGIC,
    IMG_SERVICE_MAGIC,
    MAGIC,
    PE_LAZY,
    PE_PARENT,
    PE_PRESENT,
    FdinfoEntry,
    FdTypes,
    FileEntry,
    PagemapEntry,
    PagemapHead,
    PstreeEntry,
    RegFileEntry,
    TaskKobjIdsEntry,
    UnixSkEntry,
)
from snapfs.restore.criu.protobuf import Change, Message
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

    def edited(self, changes: Mapping[int, Change]) -> "OpenFile":
        """Return this entry with some fields of its details replaced."""
        details = self.details.edited(changes)
        raw = Message(self.raw).edited({_DETAILS_FIELD[self.type]: details})
        return self._replace(details=Message(details), raw=raw)


def header(kind: str) -> bytes:
    """Return the magic numbers with which an image starts."""
    first = {"inventory": [], "irmap-cache": [IMG_SERVICE_MAGIC]}.get(kind, [IMG_COMMON_MAGIC])
    return struct.pack(f"={len(first) + 1}I", *first, MAGIC[kind])


def entries(kind: str, data: bytes) -> Iterator[Message]:
    at = first_entry(kind, data)
    while at < len(data):
        entry, at = entry_at(data, at)
        yield entry


def first_entry(kind: str, data: bytes) -> int:
    """Return the offset of an image's first entry."""
    if not data.startswith(magic := header(kind)):
        raise ImageError(f"it is not a {kind} image")
    return len(magic)


def entry_at(data: bytes, at: int) -> tuple[Message, int]:
    """Return an entry and its end. In some kinds of image, plain bytes follow there."""
    start = at + 4
    end = start + int.from_bytes(data[at:start], "little")
    if end > len(data):
        raise ImageError("it is cut short")
    return Message(data[start:end]), end


def build(kind: str, messages: Iterable[bytes]) -> bytes:
    return header(kind) + b"".join(struct.pack("=I", len(raw)) + raw for raw in messages)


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


def write_files(folder: str, edited: Iterable[OpenFile]) -> None:
    write(folder, "files.img", "files", (file.raw for file in edited))


def optional(folder: str, kind: str) -> list[Message]:
    """Return the entries of an image that CRIU leaves out if it has none."""
    if not os.path.exists(os.path.join(folder, name := f"{kind}.img")):
        return []
    with reading(folder, name) as data:
        return list(entries(kind, data))


def descriptors(folder: str, pid: int) -> dict[int, int]:
    """Return the `OpenFile.id` of each descriptor of a process."""
    with reading(folder, f"ids-{pid}.img") as data:
        tables = [entry.number(TaskKobjIdsEntry.FILES_ID) for entry in entries("ids", data)]
    with reading(folder, f"fdinfo-{tables[0] if tables else 0}.img") as data:
        return {
            entry.number(FdinfoEntry.FD): entry.number(FdinfoEntry.ID)
            for entry in entries("fdinfo", data)
        }
