"""The fork server, which imports the libraries once, and the workers that it forks.

The deciding process has threads, so it can't fork safely. It starts this module in a new
interpreter, with a control socket as its standard input. Each message there carries the lines of
one new worker. When that socket closes, for whatever reason, the server kills its workers and ends.
"""

import gc
import os
import pickle
import signal
import socket
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from mmap import mmap
from typing import Any, NoReturn

from snapfs import tuning
from snapfs.errors import UnavailableError
from snapfs.repository import Repository
from snapfs.restore.linux import deadlines, syscalls
from snapfs.telemetry import trace
from snapfs.version import __version__
from snapfs.workers.job import LINES, Context, Greeting, Order, Reply, Setup

# Workers give way to the workload, CRIU, the GPU's driver and the deciding process. Each of those
# has a single thread that everything else waits for.
NICENESS = 10
MAX_JOB_FDS = 4
MAX_SETUP = 1 << 20

_PR_SET_PDEATHSIG = 1


class _ThreadSpans(threading.local):
    def __init__(self) -> None:
        self.spans: list[trace.Span] = []


class WorkerProcess:
    def __init__(self, setup: Setup, memory: memoryview, number: int) -> None:
        self._repository = Repository.open(setup.settings)
        self._memory, self._number = memory, number
        self._own = _ThreadSpans()
        trace.listeners.append(lambda span: self._own.spans.append(span))

    def serve(self, line: socket.socket) -> NoReturn:
        """Do the jobs of one line. Whatever ends that also ends the worker, as callers expect."""
        try:
            orders = open(line.fileno(), "rb", closefd=False)  # noqa: SIM115
            while True:
                _, fds, _, _ = socket.recv_fds(line, 1, MAX_JOB_FDS)
                self._do(pickle.load(orders), line, fds)
        finally:
            os._exit(1)

    def _do(self, order: Order, line: socket.socket, fds: list[int]) -> None:
        def reply(kind: Any, value: object) -> None:
            spans, self._own.spans = self._own.spans if order.wants_spans else [], []
            line.sendall(pickle.dumps(Reply(kind, value, trace.take_counters(), spans)))

        report = partial(reply, "report")
        context = Context(self._repository, self._memory, fds, report, self._number)
        try:
            self._repository.adopt(order.grant)
            outcome = "result", order.job(context, *order.arguments)
        except UnavailableError as error:
            outcome = "unavailable", str(error)
        except Exception as error:
            outcome = "failed", repr(error)
        for fd in fds:
            os.close(fd)
        reply(*outcome)


def main() -> None:
    gc.disable()  # Garbage collection during imports frees nothing and delays the start.
    control = socket.socket(fileno=0)
    control.setblocking(True)
    message, (arena,), _, _ = socket.recv_fds(control, MAX_SETUP, 1)
    setup: Setup = pickle.loads(message)
    tuning.for_any_process()
    os.chdir("/")  # The caller's working directory may be a mount that someone wants to unmount.
    for module in setup.modules:
        import_module(module)
    Repository.open(setup.settings).close()  # This imports the store's own modules.
    if setup.settings.has_key:
        import_module("snapfs.crypto.cipher")
    gc.freeze()
    memory, children, server = memoryview(mmap(arena, 0)), [], os.getpid()
    try:
        while (order := socket.recv_fds(control, 16, LINES))[0]:
            if not (child := os.fork()):
                _work(setup, memory, int(order[0]), order[1], server)
            children.append(child)
            for fd in order[1]:
                os.close(fd)
    finally:
        # No child has been reaped yet, so each pid is still its own.
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            with suppress(ChildProcessError):
                os.waitpid(child, 0)


def _work(setup: Setup, memory: memoryview, number: int, fds: list[int], server: int) -> NoReturn:
    try:
        syscalls.libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == server:
            gc.enable()
            os.nice(NICENESS)
            # Waiting for the store can last until the retry deadline, and is no stall.
            deadlines.start_heartbeat()
            worker = WorkerProcess(setup, memory, number)
            first, *others = (socket.socket(fileno=fd) for fd in fds)
            for line in others:
                threading.Thread(target=worker.serve, args=[line], daemon=True).start()
            first.sendall(pickle.dumps(Greeting(os.getpid(), __version__)))
            worker.serve(first)
    finally:
        os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The caller may have been ignoring it.
    main()
    os._exit(0)
