"""Refusing to restore a listener whose address is taken.

CRIU binds with SO_REUSEPORT and unlinks old socket files, so it can take an address over from a
living process without a word.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from snapfs.restore.criu import images
from snapfs.restore.criu.images import OpenFile
from snapfs.restore.criu.protobuf import Message
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux.namespaces import Namespaces

_WAY_OUT = "Stop what holds it, or give the replica a network namespace of its own with --netns."


@contextmanager
def reserved(
    folder: str, inside: Namespaces, files: list[OpenFile] | None = None
) -> Iterator[None]:
    """Check the listeners of the images in `folder`, and keep other restores off their ports."""
    files = images.files(folder) if files is None else files
    with ExitStack() as claims:
        inside.call(partial(_check, files, claims))
        yield


def _check(files: list[OpenFile], claims: ExitStack) -> None:
    claimed = set()
    for file in files:
        details = file.details
        if file.type == images.UNIX and not details.number(6) & images.UNIX_EXTERNAL:
            _check_path(details)
        elif file.type == images.INET and (address := _bound(details)):
            kind, (host, port) = details.number(4), address
            try:
                # An abstract name belongs to the network namespace, and goes with its holder.
                if (name := f"\0snapfs/{kind}/{host}/{port}") not in claimed:
                    claimed.add(name)
                    claims.enter_context(socket.socket(socket.AF_UNIX)).bind(name)
                _try_binding(details, address)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise RestoreError(f"port {port} on {host} is taken. {_WAY_OUT}") from None
                raise RestoreError(
                    f"the workload listens on port {port} of {host}, which this worker can't: "
                    f"{error.strerror}. Take the snapshot with it bound to 0.0.0.0 or 127.0.0.1."
                ) from None


def _bound(details: Message) -> tuple[str, int] | None:
    """Return the address of a TCP listener, or of a UDP socket that has no peer."""
    family, kind, port = details.number(3), details.number(4), details.number(7)
    serves = details.number(6) == images.LISTENING or (
        kind == socket.SOCK_DGRAM and not details.number(8)
    )
    if not serves or not port:
        return None
    words = details.numbers(11)
    try:
        return socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words)), port
    except (ValueError, OverflowError, struct.error):
        raise images.unusable("files.img", "a socket has no valid address") from None


def _try_binding(details: Message, address: tuple[str, int]) -> None:
    with socket.socket(details.number(3), details.number(4)) as trial:
        if trial.type == socket.SOCK_STREAM:  # Connections that are winding down don't count.
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if trial.family == socket.AF_INET6:
            trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, details.number(15))
        trial.bind(address)


def _check_path(details: Message) -> None:
    datagrams = details.number(3) == socket.SOCK_DGRAM
    name, deleted = details.text(11).partition(b"\0")[0], details.number(15)
    if not name or deleted or not (datagrams or details.number(4) == images.LISTENING):
        return
    path = os.path.join(details.text(14), name)  # A relative name comes with its folder.
    # The wrong type is refused either way, but differently, and the listener sees nothing.
    wrong = socket.SOCK_STREAM if datagrams else socket.SOCK_DGRAM
    # A path that is too long for an address is left unchecked.
    with socket.socket(socket.AF_UNIX, wrong) as trial, suppress(OSError):
        if trial.connect_ex(path) == errno.EPROTOTYPE:
            raise RestoreError(f"the socket {os.fsdecode(path)} is taken. Stop what listens on it.")
