"""Bringing GPU state back into a replica's memory on all cores.

The driver needs every byte, and within one process the GIL limits decoding to a fraction of what
the cores can do. So the pager hands these address ranges over ("lends" them) to filler processes.
Each filler has its own reader, and copies what it decodes directly into the replica through the
replica's userfaultfd.
"""

import os
import pickle
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from snapfs.gpu.driver import python
from snapfs.restore.description import GpuProcess
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines
from snapfs.restore.replica import Replica
from snapfs.restore.steps.cuda.report import Report

# One filler's threads keep about this many cores busy. Starting more fillers than that allows
# doesn't finish sooner, and takes CPU time from the bottlenecks: the driver's single copying thread
# and the pager.
FILLER_CORES = 2
# This many fillers already decode faster than the driver copies and than most networks deliver.
MAX_FILLERS = 16
# One filler is started for each this many bytes, since less isn't worth another process.
FILLER_BYTES = 32 << 20

_KILLED = "a process that fetched it was killed. Is the worker out of memory?"


class GpuFill:
    def __init__(self, replica: Replica, states: Sequence[GpuProcess], fillers: int) -> None:
        """Start the process that imports the fillers' libraries. Fetching begins with `start`."""
        self._replica = replica
        self._states = states
        self._loans = ExitStack()
        self._staged = threading.Event()
        self._failure: Exception | None = None
        self._lending = threading.Thread(target=self._lend, name="lender", daemon=True)
        size = sum(size for state in states for _, size in state.ranges)
        cores = min(len(os.sched_getaffinity(0)) // FILLER_CORES, MAX_FILLERS)
        count = fillers or max(1, min(cores, size // FILLER_BYTES))
        pairs = [socket.socketpair() for _ in range(count)]
        self._busy = {ours.fileno(): ours for ours, _ in pairs}
        with ExitStack() as theirs:
            fds = [theirs.enter_context(end).fileno() for _, end in pairs]
            self._child = python(
                "snapfs.restore.steps.cuda.filler", *fds, stdin=subprocess.PIPE, pass_fds=fds
            )
        self._watchdog = deadlines.Watchdog(
            "the fetching of the GPU state", deadlines.trees(self._child.pid)
        )

    def start(self) -> None:
        """Make the fillers start fetching. They place no page until `allow_placing` is called."""
        self._lending.start()

    def allow_placing(self) -> None:
        """Let the fillers place pages once CRIU has mapped the memory, even before CRIU exits."""
        self._staged.set()

    def _lend(self) -> None:
        ranges = [(os.fsencode(s.path), *span) for s in self._states for span in s.ranges]
        assert self._child.stdin
        # If the filler has died, its missing report shows that later.
        with suppress(BrokenPipeError), self._child.stdin as job:
            pickle.dump((self._replica.source.reopener(), ranges), job)
        self._staged.wait()
        try:
            self._place()
        except (RestoreError, OSError) as error:
            # The error is raised later. If CRIU has failed too, that is the real cause and must be
            # reported first.
            self._failure = error

    def _place(self) -> None:
        pager = self._replica.pager
        assert pager
        loans = [
            self._loans.enter_context(pager.lend(state.pid, start, end))
            for state in self._states
            for start, end in state.mappings
        ]
        # A loan has no descriptor if the pager has finished with its process, which then lacks no
        # page.
        loans = [loan for loan in loans if loan.fd >= 0]
        places = pickle.dumps([(loan.path, loan.ranges) for loan in loans])
        for filler in self._busy.values():
            # If the filler has died, `arriving` reports the cause later.
            with suppress(ConnectionError):
                socket.send_fds(filler, [b"\0"], [loan.fd for loan in loans])
                filler.sendall(places)

    def arriving(self, timeout: float = 0) -> bool:
        """Tell whether any filler is still at work. Raise if one has failed or stalled."""
        self._lending.join(deadlines.INTERVAL)
        while self._lending.is_alive():
            self._watchdog.check()
            self._lending.join(deadlines.INTERVAL)
        if self._failure:
            raise self._failure
        poller = select.poll()
        for fd in self._busy:
            poller.register(fd, select.POLLIN)
        for fd, _ in poller.poll(timeout * 1000):
            with self._busy.pop(fd) as filler, filler.makefile("rb") as reply:
                try:
                    report: Report = pickle.load(reply)
                except (EOFError, ConnectionError):
                    report = Report(error=_KILLED)
            if report.error:
                self._replica.source.is_damaged |= report.is_damaged
                raise RestoreError(f"can't fetch the GPU state: {report.error}")
            self._replica.source.add_usage(report.usage)
            with self._replica.span("gpu", "filled", **report.times):
                pass
        if self._busy:
            self._watchdog.check()
        else:
            self._loans.close()
        return bool(self._busy)

    def wait(self) -> None:
        while self._busy:
            self.arriving(deadlines.INTERVAL)

    def close(self) -> None:
        if self._child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            deadlines.abandon(self._child)
        for filler in self._busy.values():
            filler.close()
        # The loans are ended with an exception, because after a normal exit the pager would treat
        # their pages as filled.
        self._loans.__exit__(RestoreError, RestoreError("the fill was cut short."), None)
