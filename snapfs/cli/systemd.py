"""What snapfs does as a systemd service, as sd_listen_fds(3) and sd_notify(3) describe."""

import os
from contextlib import suppress

_FIRST_SOCKET = 3


def take_sockets() -> list[int]:
    """Return the sockets that were passed to this very process, and hide them from workloads."""
    count = os.environ.get("LISTEN_FDS", "")
    if os.environ.get("LISTEN_PID") != str(os.getpid()) or not count.isdecimal() or len(count) > 4:
        return []
    for name in ("LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"):
        os.environ.pop(name, None)
    return list(range(_FIRST_SOCKET, _FIRST_SOCKET + int(count)))


def notify_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        import socket  # Importing this at the top would slow every command's start.

        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
