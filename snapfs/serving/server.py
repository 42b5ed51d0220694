"""A uvicorn server that starts completely before the snapshot, and binds its port afterwards.

The snapshot is taken once the object is built, the app's lifespan has begun and the event loop is
running. Binding the port is the last `after_restore` hook. So each replica has a port of its own,
and no request reaches a replica whose other hooks failed.
"""

import asyncio
import logging.config
import os
import signal
import socket
import sys
import threading
from functools import partial

import uvicorn

from snapfs.app import _hooks, _listener
from snapfs.serving import target
from snapfs.serving.asgi import App, Front
from snapfs.serving.connection import ConnectionProtocol
from snapfs.serving.methods import Methods

# How long requests in flight may take to finish at a stop or a checkpoint. It is less than the ten
# seconds after which `snapfs stop` kills the process.
DRAIN_SECONDS = 8
# How long the generators that are then cut short may take for their `finally` blocks.
CLEAN_UP_SECONDS = 1


class Server(uvicorn.Server):
    def __init__(self, app: App, thread: _hooks.Thread | None) -> None:
        """Sync hooks will run on `thread`, or else on the event loop."""
        self._front = Front(app, self._note_served)
        self._thread = thread
        self._has_served = False
        config = uvicorn.Config(
            self._front,
            http=ConnectionProtocol if isinstance(app, Methods) else "auto",
            interface="asgi3",
            lifespan="off" if thread else "auto",
            log_config=None,
            log_level="warning",
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        super().__init__(config)

    def run_here(self) -> None:
        # uvloop can't be used, because its libuv opens an io_uring, which CRIU can't dump.
        if not hasattr(asyncio, "Runner"):  # A container may have Python 3.10.
            asyncio.set_event_loop_policy(None)
            asyncio.run(self.serve(sockets=[]))
            return
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self.serve(sockets=[]))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.should_exit:
            return
        listener, loop = _listener.current, asyncio.get_running_loop()
        listener.thread, listener.loop = self._thread or loop.call_soon_threadsafe, loop
        listener.outermost = [
            _hooks.Hook("before_snapshot", self._unbind),
            _hooks.Hook("after_restore", self._bind),
        ]
        listener.announce_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if cancelled := self.server_state.tasks:
            await asyncio.wait(cancelled, timeout=CLEAN_UP_SECONDS)

    async def _bind(self) -> None:
        if self.servers or "SNAPFS_PORT" not in os.environ:
            return
        host, port = os.environ["SNAPFS_HOST"], os.environ["SNAPFS_PORT"]
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listening = socket.create_server((host, int(port)), family=family)
        except (OSError, ValueError, OverflowError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (")[0]
            raise OSError(f"can't listen on {host}:{port}: {cause}. Choose another port.") from None
        # asyncio sets TCP_NODELAY only on sockets that it creates. Without the option, replies wait
        # 40 ms for a delayed ACK.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._front.max_body = int(os.environ["SNAPFS_MAX_BODY"])
        self._has_served = False
        await self.on_tick(0)  # Refresh the cached Date header, which dates from the snapshot.
        protocol = partial(
            self.config.http_protocol_class,  # type: ignore[call-arg]
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        loop = asyncio.get_running_loop()
        self.servers = [
            await loop.create_server(protocol, sock=listening, backlog=self.config.backlog)
        ]

    async def _unbind(self) -> None:
        """Finish the requests in flight. A connection can't follow a replica to another worker."""
        for server in self.servers:
            server.close()
        self.servers = []
        for connection in list(self.server_state.connections):
            connection.shutdown()
        while self.server_state.connections or self.server_state.tasks:
            await asyncio.sleep(0.01)

    def _note_served(self) -> None:
        if not self._has_served:
            self._has_served = True
            _listener.current.announce(served=True)


def serve(path: str, name: str) -> None:
    # `snapfs logs` should show each line as soon as it is printed.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _listener.current.require_channel()  # snapfs sends the port through this channel.
    # The server decides when the snapshot is taken, so `app.ready()` in the file must do nothing.
    _listener.current.past_ready = True
    # This closes all existing log handlers, so it must run before the served file sets up its own.
    logging.config.dictConfig(uvicorn.config.LOGGING_CONFIG)
    served = target.load(path, name)
    # A `dictConfig` call in the served file disables this logger.
    logging.getLogger("uvicorn.error").disabled = False
    methods = target.methods(served)
    jobs = _hooks.Jobs()
    server = Server(Methods(type(served), methods, jobs), jobs) if methods else Server(served, None)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    if methods:
        running = _hooks.submit(lambda job: threading.Thread(target=job).start(), server.run_here)
        running.add_done_callback(lambda _: jobs.finish())
        jobs.work()
        running.result()
    else:
        server.run_here()
    if not server.started:
        sys.exit(1)
