"""Editing the Unix sockets in a dump, so that a replica doesn't depend on the first worker.

A connection to a process outside the dump is closed, and a socket whose file was renamed gets its
present name. Both happen at the checkpoint, so stock CRIU restores the result too. Whether the peer
of a datagram socket exists differs between workers, so that is decided at each restore.
"""

import os
import socket
from collections.abc import Callable, Collection
from contextlib import suppress

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import (
    SK_SHUTDOWN_BOTH,
    TCP_CLOSE,
    TCP_ESTABLISHED,
    USK_EXTERN,
    FdTypes,
    SkPacketEntry,
    UnixSkEntry,
)
from snapfs.restore.criu.images import OpenFile
from snapfs.restore.criu.protobuf import Change

_MAX_ADDRESS = 107  # The longest path that fits a socket's address.
_QUEUES = "sk-queues.img"

_NAMELESS: dict[int, Change] = {
    UnixSkEntry.NAME: b"",
    UnixSkEntry.NAME_DIR: None,
    UnixSkEntry.DELETED: None,
    UnixSkEntry.FILE_PERMS: None,
}
# This is how CRIU describes a connection whose other end was closed.
_CLOSED: dict[int, Change] = {UnixSkEntry.PEER: 0, UnixSkEntry.SHUTDOWN: SK_SHUTDOWN_BOTH}
_UNCONNECTED: dict[int, Change] = {UnixSkEntry.PEER: 0, UnixSkEntry.STATE: TCP_CLOSE}


def detach(folder: str, new_name: Callable[[int, bytes], bytes | None]) -> None:
    """Close the connections that lead out of the dump in `folder`, and update the sockets' names.

    `new_name` gets a socket's inode and the path that it was bound to. It returns the path that the
    socket has now, or None if there is no other.
    """
    files = images.files(folder)
    inside = {_inode(file) for file in files if _is_inside(file)}
    edited, closed = [], set()
    for file in files:
        if not _is_inside(file):
            edited.append(file)
        elif not _is_connection(file):
            edited.append(_renamed(file, new_name))
        else:
            # CRIU never binds a connection to its name, which is usually that of its listener. But
            # it unlinks that name, which may belong to another process by then.
            edited.append(file.edited(_NAMELESS))
            if _peer(file) and _peer(file) not in inside:
                edited[-1] = edited[-1].edited(_CLOSED)
                closed.add(file.id)
    # Only an absolute or an abstract name can lead to the same peer in a replica.
    edited = keep_peers(edited, lambda name: name.startswith((b"/", b"\0")))
    if [file.raw for file in edited] != [file.raw for file in files]:
        images.write_files(folder, edited)
    if closed:
        _drop_unread(folder, closed)


def is_outside(file: OpenFile) -> bool:
    """Tell whether this entry stands for a socket outside the dump, to which one inside sends."""
    is_unix = file.type == FdTypes.UNIXSK
    return is_unix and bool(file.details.number(UnixSkEntry.UFLAGS) & USK_EXTERN)


def keep_peers(files: list[OpenFile], is_there: Callable[[bytes], bool]) -> list[OpenFile]:
    """Disconnect each datagram socket from a peer outside whose name fails `is_there`."""
    needed = {_peer(file) for file in files if _is_inside(file)}
    gone = {
        _inode(file)
        for file in filter(is_outside, files)
        if _inode(file) not in needed or not is_there(file.details.text(UnixSkEntry.NAME))
    }
    return [
        file.edited(_UNCONNECTED) if _is_inside(file) and _peer(file) in gone else file
        for file in files
        if not (is_outside(file) and _inode(file) in gone)
    ]


def takes_datagrams(address: bytes) -> bool:
    """Tell whether a datagram socket is bound to this address. Nothing is sent to it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as trial, suppress(OSError):
        trial.connect(address)
        return True
    return False


def _is_inside(file: OpenFile) -> bool:
    return file.type == FdTypes.UNIXSK and not is_outside(file)


def _is_connection(file: OpenFile) -> bool:
    kind, state = file.details.number(UnixSkEntry.TYPE), file.details.number(UnixSkEntry.STATE)
    return kind != socket.SOCK_DGRAM and state == TCP_ESTABLISHED


def _inode(file: OpenFile) -> int:
    return file.details.number(UnixSkEntry.INO)


def _peer(file: OpenFile) -> int:
    return file.details.number(UnixSkEntry.PEER)


def _renamed(file: OpenFile, new_name: Callable[[int, bytes], bytes | None]) -> OpenFile:
    if not file.path:
        return file
    old = os.path.join(file.details.text(UnixSkEntry.NAME_DIR), file.path)
    if not (path := new_name(_inode(file), old)):
        return file
    folder, name = os.path.split(path) if len(path) > _MAX_ADDRESS else (None, path)
    return file.edited(
        {UnixSkEntry.NAME: name + b"\0", UnixSkEntry.NAME_DIR: folder, UnixSkEntry.DELETED: None}
    )


def _drop_unread(folder: str, closed: Collection[int]) -> None:
    """Remove what these sockets had not read, since every replica would act on it once more."""
    if not os.path.exists(path := os.path.join(folder, _QUEUES)):
        return
    packets, passing = [], set()
    with open(path, "rb") as file:
        data = file.read()
    at = images.first_entry("sk-queues", data)
    while at < len(data):
        entry, end = images.entry_at(data, start := at)
        at, receiver = end + entry.number(SkPacketEntry.LENGTH), entry.number(SkPacketEntry.ID_FOR)
        packets.append((receiver, data[start:at]))
        # CRIU rejects an open file that nothing refers to, so a queue with descriptors must stay.
        if SkPacketEntry.SCM in entry.fields:
            passing.add(receiver)
    with open(path, "wb") as file:
        file.write(images.header("sk-queues"))
        file.writelines(raw for owner, raw in packets if owner not in closed or owner in passing)
