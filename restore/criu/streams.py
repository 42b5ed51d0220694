"""Pointing a dump's standard streams at the replica's pipes.

What they led to (a terminal, a pipe, a socket, a log file) is gone or belongs to the original.
CRIU's `--inherit-fd` alone can't tell stdin from stdout on one terminal, nor one /dev/null from
another. So the staged images are edited: each such descriptor, in every process, becomes a file
with a made-up name, which CRIU is then told to inherit. The snapshot itself stays as dumped.
"""

import os
import stat

from snapfs.restore.criu import images
from snapfs.restore.criu.images import FIFO, PIPE, REGULAR, TTY, UNIX, UNIX_EXTERNAL, OpenFile
from snapfs.restore.criu.protobuf import Message, encode

NAMES = ("snapfs/stdin", "snapfs/stdout", "snapfs/stderr")

_DEV_TTY = 1006  # The index that CRIU gives it among terminals.
_NO_OWNER = encode(dict.fromkeys(range(1, 6), 0))


def redirect(folder: str, root: int, files: list[OpenFile]) -> None:
    """Edit the images in `folder`, in which `root` is the first process."""
    with images.reading(folder, f"ids-{root}.img") as data:
        tables = [entry.number(2) for entry in images.entries("ids", data)]
    with images.reading(folder, f"fdinfo-{tables[0] if tables else 0}.img") as data:
        standard = {entry.number(4): entry.number(1) for entry in images.entries("fdinfo", data)}
    streams = _leading_outside(standard, files) | _terminals(files)
    first_id = max((file.id for file in files), default=0) + 1

    def repoint(descriptor: Message) -> bytes:
        choices, number = streams.get(descriptor.number(1)), descriptor.number(4)
        if not choices or (number == 0 and 0 not in choices):
            return descriptor.raw
        stream = number if number in choices else min(choices - {0}, default=0)
        return encode(descriptor.fields | {1: first_id + stream, 3: REGULAR})

    for name in os.listdir(folder):
        if name.startswith("fdinfo-"):
            with images.reading(folder, name) as data:
                images.write(folder, name, "fdinfo", map(repoint, images.entries("fdinfo", data)))
    # CRIU insists on a descriptor for every entry but a regular file's, which mappings share.
    kept = [file.raw for file in files if file.id not in streams or file.type == REGULAR]
    added = [_named(first_id + stream, name) for stream, name in enumerate(NAMES)]
    images.write(folder, "files.img", "files", kept + added)


def _leading_outside(standard: dict[int, int], files: list[OpenFile]) -> dict[int, set[int]]:
    """Return the ids of the files to replace, each with the streams that it stood for."""
    by_id = {file.id: file for file in files}
    streams: dict[int, set[int]] = {}
    for stream in range(3):
        if file := by_id.get(standard.get(stream, -1)):
            for same in _outside(file, stream, files):
                streams.setdefault(same.id, set()).add(stream)
    return streams


def _outside(file: OpenFile, stream: int, files: list[OpenFile]) -> list[OpenFile]:
    """Return the entries that share a stream's far end, or none if that end is in the dump."""
    alike = [other for other in files if other.type == file.type]
    if file.type == REGULAR:
        # Input from a file goes on where it was.
        return [file, *(other for other in alike if _reopens(other, file))] if stream else []
    if file.type == UNIX:
        peers = [
            other.details for other in alike if other.details.number(2) == file.details.number(8)
        ]
        return [file] if all(peer.number(6) & UNIX_EXTERNAL for peer in peers) else []
    if file.type not in (PIPE, FIFO):
        return []
    same = [other for other in alike if other.details.number(2) == file.details.number(2)]
    both_ends = len({other.details.number(3) & os.O_ACCMODE for other in same}) > 1
    return [] if file.type == PIPE and both_ends else same


def _reopens(other: OpenFile, log: OpenFile) -> bool:
    """Tell whether an entry writes to the same log, as after opening /dev/stderr."""
    return (
        other.details.text(6) == log.details.text(6)
        and other.details.number(2) & os.O_ACCMODE == os.O_WRONLY
        and stat.S_ISREG(other.details.number(10))  # Each /dev/null stands for itself.
    )


def _terminals(files: list[OpenFile]) -> dict[int, set[int]]:
    """Do the same for terminals outside the dump, on any descriptor: CRIU can't reopen one."""
    terminals = [file for file in files if file.type == TTY]
    # A terminal's own id is even, and that of its master side is the next.
    mastered = {file.details.number(2) // 2 for file in terminals if file.details.number(2) % 2}
    if mastered:  # Then /dev/tty may stand for one of those.
        mastered.add(_DEV_TTY)
    return {
        file.id: {0} if file.details.number(3) & os.O_ACCMODE == os.O_RDONLY else {0, 1, 2}
        for file in terminals
        if file.details.number(2) // 2 not in mastered
    }


def _named(identifier: int, name: str) -> bytes:
    details = encode({1: identifier, 2: os.O_RDWR, 3: 0, 5: _NO_OWNER, 6: f"/{name}".encode()})
    return encode({1: REGULAR, 2: identifier, 3: details})
