"""Telling systemd that a `Type=notify` service is ready, as sd_notify(3) describes."""

import os
from contextlib import suppress


def notify_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        import socket  # Importing this at the top would slow every command's start.

        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
