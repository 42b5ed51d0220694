"""Pointing a dump's standard streams at the replica's pipes.

The terminal, pipe, socket or log file that a stream was connected to is gone, or still belongs to
the original process. CRIU's `--inherit-fd` alone can't replace it, because that option can't tell
stdin from stdout on one terminal, nor one /dev/null from another. So this module edits the staged
images: each such descriptor, in every process, becomes a file with a made-up name, and CRIU is then
told to inherit that file. The snapshot itself is not changed.
"""

import os
import stat

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import (
    CTTY_INDEX,
    USK_EXTERN,
    FdinfoEntry,
    FdTypes,
    FifoEntry,
    FileEntry,
    FownEntry,
    PipeEntry,
    RegFileEntry,
    TtyFileEntry,
    UnixSkEntry,
)
from snapfs.restore.criu.images import OpenFile
from snapfs.restore.criu.protobuf import Message, encode
from snapfs.restore.description import Description, Files

NAMES = ("snapfs/stdin", "snapfs/stdout", "snapfs/stderr")

_NO_OWNER = encode(
    dict.fromkeys(
        (FownEntry.UID, FownEntry.EUID, FownEntry.SIGNUM, FownEntry.PID_TYPE, FownEntry.PID), 0
    )
)


def redirect(folder: str, files: list[OpenFile], described: Description) -> None:
    """Edit the images in `folder`, whose open files are `files`."""
    carried = described.files or Files()
    # A stream that a replica's workload has pointed at a log of its own stays there.
    logs = {os.fsencode(log.path) for log in carried.logs if carried.keeps_streams}
    standard = images.descriptors(folder, images.tree(folder).pids[0])
    streams = _leading_outside(standard, [file for file in files if file.path not in logs])
    streams |= _terminals(files) | _replicas_pipes(files, described.pipes)
    first_id = max((file.id for file in files), default=0) + 1

    def repoint(descriptor: Message) -> bytes:
        choices = streams.get(descriptor.number(FdinfoEntry.ID))
        number = descriptor.number(FdinfoEntry.FD)
        if not choices or (number == 0 and 0 not in choices):
            return descriptor.raw
        stream = number if number in choices else min(choices - {0}, default=0)
        changes = {FdinfoEntry.ID: first_id + stream, FdinfoEntry.TYPE: FdTypes.REG}
        return encode(descriptor.fields | changes)

    for name in os.listdir(folder):
        if name.startswith("fdinfo-"):
            with images.reading(folder, name) as data:
                images.write(folder, name, "fdinfo", map(repoint, images.entries("fdinfo", data)))
    # CRIU rejects an entry that no descriptor refers to, so the replaced entries are dropped.
    # Regular files are the exception, and they stay because a mapping may refer to them too.
    kept = [file.raw for file in files if file.id not in streams or file.type == FdTypes.REG]
    added = [_named(first_id + stream, name) for stream, name in enumerate(NAMES)]
    images.write(folder, "files.img", "files", kept + added)


def _leading_outside(standard: dict[int, int], files: list[OpenFile]) -> dict[int, set[int]]:
    """Return the ids of the files to replace, each with the stream numbers that it served as."""
    by_id = {file.id: file for file in files}
    streams: dict[int, set[int]] = {}
    for stream in range(3):
        if file := by_id.get(standard.get(stream, -1)):
            for same in _outside(file, stream, files):
                streams.setdefault(same.id, set()).add(stream)
    return streams


def _outside(file: OpenFile, stream: int, files: list[OpenFile]) -> list[OpenFile]:
    """Return the entries to replace for one stream: all that lead to the same place as `file`.

    There are none if the other end of its pipe or socket is in the dump too.
    """
    alike = [other for other in files if other.type == file.type]
    if file.type == FdTypes.REG:
        # A file on stdin is not replaced, so the replica goes on reading at the same position.
        return [file, *(other for other in alike if _reopens(other, file))] if stream else []
    if file.type == FdTypes.UNIXSK:
        inode = file.details.number(UnixSkEntry.PEER)
        peers = [other.details for other in alike if other.details.number(UnixSkEntry.INO) == inode]
        return [file] if all(peer.number(UnixSkEntry.UFLAGS) & USK_EXTERN for peer in peers) else []
    if file.type == FdTypes.FIFO:
        fifo = file.details.number(FifoEntry.PIPE_ID)
        return [other for other in alike if other.details.number(FifoEntry.PIPE_ID) == fifo]
    if file.type == FdTypes.PIPE:
        pipe = file.details.number(PipeEntry.PIPE_ID)
        ends = [other for other in alike if other.details.number(PipeEntry.PIPE_ID) == pipe]
        modes = {end.details.number(PipeEntry.FLAGS) & os.O_ACCMODE for end in ends}
        return [] if len(modes) > 1 else ends
    return []


def _reopens(other: OpenFile, log: OpenFile) -> bool:
    """Tell whether `other` writes to the same file as `log`, as it does if it is /dev/stderr."""
    return (
        other.details.text(RegFileEntry.NAME) == log.details.text(RegFileEntry.NAME)
        and other.details.number(RegFileEntry.FLAGS) & os.O_ACCMODE == os.O_WRONLY
        # Two opens of a device, such as /dev/null, have nothing to do with each other.
        and stat.S_ISREG(other.details.number(RegFileEntry.MODE))
    )


def _replicas_pipes(files: list[OpenFile], inodes: list[int]) -> dict[int, set[int]]:
    """Return the ids of snapfs's own pipes, which `exec > >(tee log)` leaves only with a child."""
    return {
        file.id: {inodes.index(inode)}
        for file in files
        if file.type == FdTypes.PIPE and (inode := file.details.number(PipeEntry.PIPE_ID)) in inodes
    }


def _terminals(files: list[OpenFile]) -> dict[int, set[int]]:
    """Return the ids of terminals whose master is outside the dump, with the streams each may be.

    CRIU can't reopen such a terminal, so it is replaced on every descriptor, not only on 0 to 2.
    """
    terminals = [
        (file, *divmod(file.details.number(TtyFileEntry.TTY_INFO_ID), 2))
        for file in files
        if file.type == FdTypes.TTY
    ]
    internal = {index for _, index, is_master in terminals if is_master}
    if internal:  # /dev/tty may then refer to one of these, so it is left alone too.
        internal.add(CTTY_INDEX)
    return {
        file.id: {0} if mode == os.O_RDONLY else {0, 1, 2}
        for file, index, _ in terminals
        if index not in internal
        for mode in [file.details.number(TtyFileEntry.FLAGS) & os.O_ACCMODE]
    }


def _named(identifier: int, name: str) -> bytes:
    """Return an entry of files.img for a regular file with a made-up name."""
    details = encode(
        {
            RegFileEntry.ID: identifier,
            RegFileEntry.FLAGS: os.O_RDWR,
            RegFileEntry.POS: 0,
            RegFileEntry.FOWN: _NO_OWNER,
            RegFileEntry.NAME: f"/{name}".encode(),
        }
    )
    return encode({FileEntry.TYPE: FdTypes.REG, FileEntry.ID: identifier, FileEntry.REG: details})
