"""Serves a class from this process, on uvicorn and a real socket, without a snapshot."""

import asyncio
import http.client
import json
import socket
import threading
from contextlib import ExitStack, closing

import pytest
import uvicorn

from snapfs.app import _hooks
from snapfs.serving import target
from snapfs.serving.methods import Methods
from snapfs.serving.server import Server


class Unhooked(Server):
    """The server, without its reports to snapfs."""

    startup = uvicorn.Server.startup
    served = 0

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._front.max_body = 1 << 20
        self.config.timeout_graceful_shutdown = 0.1

    def _note_served(self):
        self.served += 1


class Hosted:
    def __init__(self, kind, stack):
        self._stack, self._jobs = stack, _hooks.Jobs()
        self.queued = threading.Semaphore(0)  # It is released for each call that is queued.
        self.thread = self._start(self._jobs.work, self._jobs.finish)
        self.model = _hooks.submit(self._jobs, kind).result()
        self.server = Unhooked(Methods(kind, target.methods(self.model), self._queue), self._jobs)
        listening = socket.create_server(("127.0.0.1", 0))
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listening.getsockname()[1]
        self.loop_thread = self._start(
            lambda: asyncio.run(self.server.serve([listening])), self.stop
        )

    def send(self, path, body=b"", method="POST", **headers):
        """Send a request, and return its connection without waiting for the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self._stack.enter_context(closing(connection))
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, f"/{path}", body, headers)
        return connection

    def open(self, *arguments, **options):
        return self._stack.enter_context(self.send(*arguments, **options).getresponse())

    def json(self, *arguments, **options):
        response = self.open(*arguments, **options)
        assert response.headers["content-type"] == "application/json"
        return response.status, json.load(response)

    def stop(self):
        self.server.should_exit = True

    def _start(self, work, stop):
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(stop)
        return thread

    def _queue(self, job):
        self._jobs(job)
        self.queued.release()


@pytest.fixture
def host():
    with ExitStack() as stack:
        yield lambda kind: Hosted(kind, stack)


@pytest.fixture(scope="module")
def shared(request):
    """One server of the module's `Model`, for tests that leave no state in it."""
    with ExitStack() as stack:
        yield Hosted(request.module.Model, stack)
