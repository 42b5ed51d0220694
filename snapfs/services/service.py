"""A service from its start to its end, and what its caller and later commands may ask of it."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from snapfs import protocol
from snapfs.errors import SnapfsError
from snapfs.protocol import Outcome
from snapfs.replicas import control
from snapfs.replicas.caller import Caller
from snapfs.replicas.messages import DETACH, Announcement, ControlRequest
from snapfs.restore.defaults import STOP_GRACE
from snapfs.restore.registry import RegistryEntry
from snapfs.services import handover, pinning
from snapfs.services.pool import NoReplicaError, ReplicaPool
from snapfs.services.proxy import Proxy
from snapfs.settings import Settings

log = logging.getLogger(__name__)

# How long a replaced version may take to finish its requests. A long generation fits in it, and a
# connection that never rests doesn't keep the old replicas for ever.
DRAIN_TIMEOUT = 600.0
# How long the last responses may take to leave, once the replicas have ended.
FLUSH_TIMEOUT = 2.0
# The caller takes a start for stalled unless this process runs now and then.
HEARTBEAT = 0.25
_STOP_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM
_BLOCK = 1 << 16

T = TypeVar("T")


class Service:
    def __init__(
        self,
        settings: Settings,
        entry: RegistryEntry,
        caller: Caller,
        pool: ReplicaPool,
        proxy: Proxy,
    ) -> None:
        self._settings, self._entry, self._caller = settings, entry, caller
        self._pool, self._proxy = pool, proxy
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._predecessor: asyncio.Task[None] | None = None  # It lasts until that has ended.
        self.is_announced = False

    async def run(self, began: float, predecessor: socket.socket | None) -> None:
        """Return once every replica has ended. Raise if the service could not start."""
        for number in _STOP_SIGNALS:
            self._loop.add_signal_handler(number, self.stop)
        self._spawn(self._follow_caller())
        self._spawn(self._serve_control())
        try:
            first = await self._start(predecessor)
            started = first.started.copy()
            started["replica"], started["supervisor_pid"] = self._entry.replica, os.getpid()
            started["seconds"] = round(time.monotonic() - began, 4)
            self._caller.send(replace(first, started=started))
            self.is_announced = True
            self._spawn(pinning.keep_pinned(self._settings, self._entry))
            await self._pool.run()
        finally:
            self._proxy.stop_accepting()
            await self._pool.end()
            await self._proxy.close(FLUSH_TIMEOUT)

    def stop(self, grace: float = STOP_GRACE) -> None:
        self._proxy.stop_accepting()
        self._pool.close(grace)

    async def _start(self, predecessor: socket.socket | None) -> Announcement:
        first = await _with_heartbeat(self._pool.start())
        if self._pool.is_closed:
            return first
        if predecessor and not self._pool.choose():
            raise SnapfsError("the new version ended at once, so the running one stays.")
        self._proxy.start()
        if predecessor:
            has_retired = asyncio.Event()
            taking = handover.take_over(predecessor, has_retired.set, self._proxy.adopt)
            self._predecessor = self._spawn(taking)
            with suppress(TimeoutError):
                await asyncio.wait_for(has_retired.wait(), control.ANSWER_TIMEOUT)
        return first

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _follow_caller(self) -> None:
        """The caller's socket must stay blocking for sends, so it is read only when it is ready."""
        bytes_read: asyncio.Queue[int | None] = asyncio.Queue()
        self._loop.add_reader(self._caller, lambda: bytes_read.put_nowait(self._caller.receive()))
        while (number := await bytes_read.get()) not in (None, DETACH):
            if number in _STOP_SIGNALS:
                self.stop()
            else:
                for member in self._pool.members:
                    member.signal(number)
        self._loop.remove_reader(self._caller)
        if number is None:
            self.stop()

    # Requests on the control socket.

    async def _serve_control(self) -> None:
        with control.listen(self._entry.folder) as listener:
            listener.setblocking(False)
            while True:
                self._spawn(self._answer((await self._loop.sock_accept(listener))[0]))

    async def _answer(self, channel: socket.socket) -> None:
        with channel, suppress(OSError, ValueError):
            try:
                line = await self._loop.sock_recv(channel, _BLOCK)
                request: ControlRequest = protocol.decode(line, ControlRequest)
                match request.request:
                    case "stop":
                        grace = request.arguments.grace
                        self.stop(STOP_GRACE if grace is None else grace)
                        await self._reply(channel)
                    case "wake":
                        await self._keep_awake(channel)
                    case "replace":
                        await self._be_replaced(channel)
                    case _:
                        raise SnapfsError(f"{self._entry.replica} is a service. Name a replica.")
            except SnapfsError as error:
                await self._reply(channel, Outcome.of(error))

    async def _reply(self, channel: socket.socket, outcome: Outcome | None = None) -> None:
        await self._loop.sock_sendall(channel, protocol.encode(outcome or Outcome()))

    async def _keep_awake(self, channel: socket.socket) -> None:
        """Reply once a replica runs, and stay awake until the channel closes."""
        self._pool.add_busy(1)
        try:
            await _with_heartbeat(self._pool.acquire())
            await self._reply(channel)
            await self._loop.sock_recv(channel, 1)
        except NoReplicaError as error:
            raise SnapfsError(f"{error}. `snapfs logs` has the cause.") from None
        finally:
            self._pool.add_busy(-1)

    async def _be_replaced(self, channel: socket.socket) -> None:
        if self._pool.is_closed or self._pool.is_retired:
            raise SnapfsError(f"{self._entry.name} is stopping. Run this again once it has ended.")
        await self._reply(channel)
        if await self._loop.sock_recv(channel, 1) != handover.LEND:
            return
        for listener in self._proxy.listeners:
            await handover.send(channel, handover.SOCKET, listener)
        await handover.send(channel, handover.DONE)
        if await self._loop.sock_recv(channel, 1) != handover.RETIRE:
            return
        self._pool.retire()
        given: asyncio.Queue[socket.socket] = asyncio.Queue()
        self._proxy.hand_over(given.put_nowait)
        self._spawn(self._drain(given))
        with suppress(OSError):
            await handover.send(channel, handover.DONE)
        while True:
            with await given.get() as sock, suppress(OSError):
                await handover.send(channel, handover.SOCKET, sock)
            given.task_done()

    async def _drain(self, given: "asyncio.Queue[socket.socket]") -> None:
        try:
            async with asyncio.timeout(DRAIN_TIMEOUT):
                if self._predecessor:  # Its connections pass through this process.
                    await asyncio.wait([self._predecessor])
                await self._pool.until(lambda: not self._pool.busy)
                await given.join()
        except TimeoutError:
            log.warning("after %g s, the last connections are closed.", DRAIN_TIMEOUT)
        self.stop()


async def _with_heartbeat(work: Coroutine[Any, Any, T]) -> T:
    task = asyncio.create_task(work)
    while not task.done():
        await asyncio.wait([task], timeout=HEARTBEAT)
    return task.result()
