"""Refusing to restore a listener whose address is taken.

CRIU binds with SO_REUSEPORT and unlinks old socket files, so it could take an address away from a
running process and report no error.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import TCP_LISTEN, USK_EXTERN, FdTypes, InetSkEntry, UnixSkEntry
from snapfs.restore.criu.images import OpenFile
from snapfs.restore.criu.protobuf import Message
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux.namespaces import Namespaces

_ADVICE = "Stop what holds it, or give the replica a network namespace of its own with --netns."
# The kernel doesn't show whether it or the program chose a port, so such a socket keeps its port.
_UDP_ADVICE = (
    " If the workload only sends from this UDP port, have it `connect` the socket, or open it in "
    "an `after_restore` hook."
)


@contextmanager
def reserved(
    folder: str, inside: Namespaces, files: list[OpenFile] | None = None
) -> Iterator[None]:
    """Check that the listeners in the images in `folder` can bind their addresses.

    Until the block ends, any other restore that needs one of the same ports is refused.
    """
    files = images.files(folder) if files is None else files
    with ExitStack() as claims:
        inside.call(partial(_check, files, claims))
        yield


def _check(files: list[OpenFile], claims: ExitStack) -> None:
    claimed = set()
    for file in files:
        details = file.details
        if file.type == FdTypes.UNIXSK and not details.number(UnixSkEntry.UFLAGS) & USK_EXTERN:
            _check_path(file)
        elif file.type == FdTypes.INETSK and (address := _bound(details)):
            kind, (host, port) = details.number(InetSkEntry.TYPE), address
            try:
                # An abstract socket name serves as the lock on a port. Like the port, it belongs
                # to the network namespace, and the kernel releases it if its holder dies.
                if (name := f"\0snapfs/{kind}/{host}/{port}") not in claimed:
                    claimed.add(name)
                    claims.enter_context(socket.socket(socket.AF_UNIX)).bind(name)
                _try_binding(details, address)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    advice = _ADVICE + (_UDP_ADVICE if kind == socket.SOCK_DGRAM else "")
                    raise RestoreError(f"port {port} on {host} is taken. {advice}") from None
                raise RestoreError(
                    f"the workload listens on port {port} of {host}, which this worker can't bind: "
                    f"{error.strerror}. Take the snapshot with it bound to 0.0.0.0 or 127.0.0.1."
                ) from None


def _bound(details: Message) -> tuple[str, int] | None:
    """Return the address of a TCP listener, or of a UDP socket that has no peer."""
    kind, port = details.number(InetSkEntry.TYPE), details.number(InetSkEntry.SRC_PORT)
    serves = details.number(InetSkEntry.STATE) == TCP_LISTEN or (
        kind == socket.SOCK_DGRAM and not details.number(InetSkEntry.DST_PORT)
    )
    return (host(details, InetSkEntry.SRC_ADDR), port) if serves and port else None


def host(details: Message, field: int) -> str:
    """Return an Internet socket's own address or its peer's."""
    family, words = details.number(InetSkEntry.FAMILY), details.numbers(field)
    try:
        return socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words))
    except (ValueError, OverflowError, struct.error):
        raise images.unusable("files.img", "a socket has no valid address") from None


def trial_socket(details: Message) -> socket.socket:
    """Return a new socket that competes for the same addresses as this one."""
    trial = socket.socket(details.number(InetSkEntry.FAMILY), details.number(InetSkEntry.TYPE))
    if trial.family == socket.AF_INET6:
        v6_only = details.number(InetSkEntry.V6ONLY)
        trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, v6_only)
    return trial


def _try_binding(details: Message, address: tuple[str, int]) -> None:
    with trial_socket(details) as trial:
        if trial.type == socket.SOCK_STREAM:  # Ignore old connections, such as those in TIME_WAIT.
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.bind(address)


def _check_path(file: OpenFile) -> None:
    """Raise if a running process has bound the path on which this Unix socket serves."""
    details = file.details
    datagrams = details.number(UnixSkEntry.TYPE) == socket.SOCK_DGRAM
    name, deleted = file.path, details.number(UnixSkEntry.DELETED)
    if not name or deleted or not (datagrams or details.number(UnixSkEntry.STATE) == TCP_LISTEN):
        return
    path = os.path.join(details.text(UnixSkEntry.NAME_DIR), name)
    # Connecting with the wrong socket type always fails, so a listener never sees this probe. The
    # error is EPROTOTYPE only if a live socket is bound to the path.
    wrong = socket.SOCK_STREAM if datagrams else socket.SOCK_DGRAM
    # A path that is too long for an address is left unchecked.
    with socket.socket(socket.AF_UNIX, wrong) as trial, suppress(OSError):
        if trial.connect_ex(path) == errno.EPROTOTYPE:
            raise RestoreError(f"the socket {os.fsdecode(path)} is taken. Stop what listens on it.")
