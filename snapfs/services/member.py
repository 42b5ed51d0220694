"""One replica as its service sees it: the socket to its starter, its network, and its load."""

import asyncio
import math
import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from snapfs import launcher, protocol
from snapfs.errors import SnapfsError
from snapfs.replicas import messages
from snapfs.replicas.failures import explained
from snapfs.replicas.messages import Announcement, Ended
from snapfs.services import starter
from snapfs.services.network import Network

# A workload that seems to be dying for over this many seconds has only ended its main thread.
DYING_TIMEOUT = 5.0

_NAME = "the replica's starter"
_MAX_EVENT = 1 << 24  # An error can quote the workload's output and CRIU's log.
# Indexes into /proc/PID/stat after the name, and the kernel's PF_EXITING and PF_SIGNALED.
_FLAGS, _PENDING, _DYING = 6, 28, 0x4 | 0x400


class PoolMember:
    network: Network
    announcement: Announcement

    def __init__(self) -> None:
        self.load = 0  # How many connections have a request under way on it.
        self.ready_at = math.inf
        self.is_running = False
        self.is_stopping = False
        self._dying_since = math.inf
        self._held = ExitStack()
        self._channel: socket.socket | None = None
        self._stat: int | None = None

    @property
    def id(self) -> str:
        return self.announcement.started["replica"]

    def takes_requests(self) -> bool:
        """A killed process frees its memory before it closes its sockets, so /proc is asked too."""
        if self.is_stopping or not self.is_running or self._stat is None:
            return False
        if not _is_dying(self._stat):
            return True
        self._dying_since = min(self._dying_since, now := time.monotonic())
        return now - self._dying_since >= DYING_TIMEOUT

    async def start(
        self, request: starter.Start, is_published: bool, streams: Sequence[int]
    ) -> None:
        """Return once the replica is ready. Whatever happens, `close` must follow."""
        with explained():
            self.network = Network(request.plan, is_published)
            self._held.callback(self.network.close)
            self._channel, its = socket.socketpair()
            self._held.enter_context(self._channel)
            with its:
                request = replace(request, plan=self.network.plan)
                launcher.launch(starter.main, request, [its.fileno(), *streams], _NAME)
            self._events, writer = await asyncio.open_unix_connection(
                sock=self._channel.dup(), limit=_MAX_EVENT
            )
            self._held.callback(writer.close)
        event = await self._receive()
        assert isinstance(event, Announcement)
        self.announcement, self.is_running, self.ready_at = event, True, time.monotonic()
        with suppress(FileNotFoundError, ProcessLookupError):
            self._stat = os.open(
                "/proc/{0}/task/{0}/stat".format(event.started["pid"]), os.O_RDONLY
            )
            self._held.callback(os.close, self._stat)

    async def wait(self) -> int | None:
        """Return the workload's exit status, or raise the error for which snapfs ended it."""
        event = await self._receive()
        assert isinstance(event, Ended)
        return event.status

    def stop(self, grace: float) -> None:
        self.is_stopping = True
        with suppress(OSError):
            if self._channel:
                self._channel.send(protocol.encode(starter.Stop(grace)), socket.MSG_NOSIGNAL)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if self.takes_requests():
                os.kill(self.announcement.started["pid"], number)

    def close(self) -> None:
        self.is_running = False
        self._held.close()

    async def _receive(self) -> Announcement | Ended:
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                event = messages.receive(await self._events.readuntil())
                if isinstance(event, Announcement | Ended):
                    return event
        raise SnapfsError(f"{_NAME} was killed.")


def _is_dying(stat: int) -> bool:
    """Any fatal signal shows as a pending SIGKILL, until the thread has begun to exit."""
    try:
        fields = os.pread(stat, 1024, 0).rpartition(b")")[2].split()
    except ProcessLookupError:
        return True
    return bool(int(fields[_FLAGS]) & _DYING or int(fields[_PENDING]) >> (signal.SIGKILL - 1) & 1)
