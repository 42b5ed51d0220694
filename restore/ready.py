"""Ready checks: `http://...` answers 2xx, `tcp:PORT` accepts, or `exec:COMMAND` exits with 0.

They run in the replica's network namespace, so 127.0.0.1 is the replica's own.
"""

import os
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, syscalls
from snapfs.restore.linux.namespaces import Namespaces

# The pause between tries is a twentieth of the time waited so far, within these bounds in seconds.
# So polling adds little to the duration of any start.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 0.25
# An error shows this much of a failed command's output.
MAX_OUTPUT = 1000
SHELL = "/bin/sh"

_FORMS = "Give http://HOST:PORT/PATH, tcp:PORT or exec:COMMAND."


class Check(NamedTuple):
    text: str
    address: tuple[str, int] | None = None
    request: bytes = b""
    command: Sequence[str] = ()

    @property
    def does_work(self) -> bool:
        """Tell whether it makes the workload touch what a request needs. `tcp` doesn't."""
        return bool(self.request or self.command)


def parse(text: str) -> Check:
    kind, _, rest = text.strip().partition(":")
    kind = kind.lower()
    if kind == "exec" and rest.strip() and "\0" not in rest:
        return Check(text, command=(SHELL, "-c", rest))
    with suppress(ValueError):
        if kind == "tcp" and 0 < int(rest) < 65_536:
            return Check(text, ("localhost", int(rest)))
        url = urlsplit(text.strip())
        if kind == "http" and url.hostname and url.port != 0:
            target = quote((url.path or "/") + (url.query and f"?{url.query}"), "/?&=%+:,;@$!*'()")
            host = url.netloc.rpartition("@")[2].encode("idna").decode()
            request = f"GET {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n"
            return Check(text, (url.hostname, url.port or 80), request.encode())
    raise RestoreError(f"{text[:200]!r} is not a ready check. {_FORMS}")


def wait(check: Check, inside: Namespaces, timeout: float, watch: Callable[[], None]) -> None:
    """Try until the check passes. `watch` is called between tries, and raises to give up."""
    start, earlier = time.monotonic(), None
    while problem := probe(check, inside, max(start + timeout - time.monotonic(), LONGEST_PAUSE)):
        watch()
        waited = time.monotonic() - start
        # The previous try's problem is reported, since the last try may just have timed out.
        if waited > timeout:
            raise RestoreError(
                f"the workload was not ready after {timeout:g} s: {check.text}: "
                f"{earlier or problem}. "
                "Correct the check, or raise --ready-timeout."
            )
        earlier = problem
        pause(waited)


def pause(waited: float) -> None:
    """Sleep between two tries, after `waited` seconds of trying."""
    time.sleep(min(max(waited / 20, SHORTEST_PAUSE), LONGEST_PAUSE))


def probe(check: Check, inside: Namespaces, timeout: float) -> str | None:
    """Run the check once. Return why it failed, or None if it passed."""
    try:
        if check.address is None:
            return _run(check.command, inside, timeout)
        address = check.address
        with inside.call(lambda: _connect(address, timeout)) as connection:
            if connection.getsockname() == connection.getpeername():
                # The kernel picked the workload's port as the source port, so the socket has
                # connected to itself. Closing it with a reset frees that port at once.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                raise ConnectionRefusedError("Connection refused")
            return _get(connection, check.request, timeout) if check.request else None
    except OSError as error:
        return error.strerror or str(error)


def _connect(address: tuple[str, int], timeout: float) -> socket.socket:
    try:
        return socket.create_connection(address, timeout)
    except ConnectionRefusedError:
        # The server may listen only on IPv6, and many hosts files don't map localhost to ::1.
        if address[0] == "localhost":
            with suppress(OSError):
                return socket.create_connection(("::1", address[1]), timeout)
        raise


def _get(connection: socket.socket, request: bytes, timeout: float) -> str | None:
    from http.client import HTTPException, HTTPResponse

    deadline = time.monotonic() + timeout
    connection.sendall(request)
    try:
        with HTTPResponse(connection) as response:
            response.begin()
            # The whole body is read, so that a recorded working set covers the entire response.
            while response.read1(1 << 16):
                if time.monotonic() > deadline:
                    return "the answer doesn't end"
    except HTTPException as error:
        return f"no HTTP answer ({type(error).__name__})"
    return None if 200 <= response.status < 300 else f"HTTP status {response.status}"


def _run(command: Sequence[str], inside: Namespaces, timeout: float) -> str | None:
    with open(syscalls.memfd_create("check"), "rb", buffering=0) as output:
        child = inside.spawn(command, stdout=output, stderr=output)
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            deadlines.abandon(child)
            return "it didn't finish"
        text = os.pread(output.fileno(), MAX_OUTPUT, 0).decode(errors="replace").strip()
    # Both runc and gVisor report a missing program in these words.
    if status and f"{SHELL}: no such file or directory" in text:
        raise RestoreError(
            f"an exec: check needs {SHELL}, which this container lacks. Use an http: or tcp: check."
        )
    return f"exit status {status}{text and f' ({text})'}" if status else None
