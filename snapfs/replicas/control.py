"""The control socket in a replica's private folder: one request and one outcome a connection."""

import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from snapfs import protocol
from snapfs.errors import SnapfsError
from snapfs.protocol import Outcome
from snapfs.replicas.failures import explained
from snapfs.replicas.messages import Action, Arguments, ControlRequest
from snapfs.restore.linux import deadlines, sockets
from snapfs.restore.registry import RegistryEntry

# A supervisor that is alive takes a request at once.
ANSWER_TIMEOUT = 5.0

_SOCKET = "control"


def ask(
    entry: RegistryEntry,
    action: Action,
    *,
    grace: float | None = None,
    timeout: float | None = None,
) -> None:
    """Have a replica's supervisor do something, and wait until it is done.

    Without a `timeout`, that may take as long as the supervisor shows signs of life.
    """
    open_request(entry, action, grace=grace, timeout=timeout).close()


def open_request(
    entry: RegistryEntry,
    action: Action,
    *,
    grace: float | None = None,
    timeout: float | None = None,
) -> socket.socket:
    """Do as `ask`, and return the socket, for a request that goes on after its outcome."""
    with explained(), ExitStack() as on_failure:
        try:
            channel = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            channel.settimeout(timeout or deadlines.stall_seconds())
            with sockets.address(entry.folder, _SOCKET) as path:
                channel.connect(path)
            channel.sendall(protocol.encode(ControlRequest(action, Arguments(grace))))
            if timeout is None:
                entry.watchdog().readable(channel.fileno())
            with channel.makefile("rb") as lines:
                outcome: Outcome = protocol.decode(lines.readline(), Outcome)
        except (OSError, ValueError):
            raise SnapfsError(
                f"replica {entry.replica} doesn't answer. `snapfs ps` shows whether it has ended."
            ) from None
        outcome.check()
        on_failure.pop_all()
    return channel


def listen(folder: str) -> socket.socket:
    return sockets.listen(folder, _SOCKET)


def serve(folder: str, handle: Callable[[ControlRequest], None]) -> None:
    """Answer requests from now on, each on a thread of its own."""
    listener = listen(folder)

    def outcome_of(line: bytes) -> Outcome:
        try:
            with explained():
                handle(protocol.decode(line, ControlRequest))
        except SnapfsError as error:
            return Outcome.of(error)
        except Exception as error:
            return Outcome(error=f"the supervisor can't carry out the request: {error!r}")
        return Outcome()

    def answer(channel: socket.socket) -> None:
        with suppress(OSError), channel, channel.makefile("rb") as lines:
            channel.settimeout(deadlines.stall_seconds())
            channel.sendall(protocol.encode(outcome_of(lines.readline())))

    def accept() -> None:
        while True:
            threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, name="control", daemon=True).start()
