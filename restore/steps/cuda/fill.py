"""Bringing GPU state back into a replica's memory on all cores.

The driver needs every byte, and within one process the GIL holds decoding to a fraction of what
the cores can do. So the pager lends these ranges to filler processes, each with its own reader,
which place what they decode straight through the replica's userfaultfd.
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
from typing import TYPE_CHECKING

from snapfs.gpu.driver import python
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines

if TYPE_CHECKING:
    from snapfs.restore.replica import Replica
    from snapfs.restore.steps.cuda.step import ProcessState

# A filler's threads keep about this many busy. More fillers finish no sooner, and they hold up
# the driver's one copying thread and the pager, which set the pace.
FILLER_CORES = 2
# This many decode faster than the driver copies, and than most networks deliver.
MAX_FILLERS = 16
# Less than this is not worth another process.
FILLER_BYTES = 32 << 20


class Fill:
    def __init__(self, replica: "Replica", states: Sequence["ProcessState"], fillers: int) -> None:
        """Have the fillers load their libraries. They fetch nothing until `start`."""
        self._replica = replica
        self._states = states
        self._loans = ExitStack()
        self._staged = threading.Event()
        self._failure: Exception | None = None
        self._lending = threading.Thread(target=self._lend, name="lender", daemon=True)
        size = sum(size for state in states for _, size in state["ranges"])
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
        """Fetch now, and place as soon as CRIU has mapped the memory, which is before it ends."""
        self._replica.on_staged.append(self._staged.set)
        self._lending.start()

    def _lend(self) -> None:
        ranges = [(os.fsencode(s["path"]), *span) for s in self._states for span in s["ranges"]]
        assert self._child.stdin
        with suppress(BrokenPipeError), self._child.stdin as job:  # The lack of a reply tells.
            pickle.dump((self._replica.source.reopener(), ranges), job)
        self._staged.wait()
        try:
            self._place()
        except (RestoreError, OSError) as error:
            self._failure = error  # Kept for later: if CRIU has failed, that is the one to tell.

    def _place(self) -> None:
        pager = self._replica.pager
        assert pager
        loans = [
            self._loans.enter_context(pager.lend(state["pid"], start, end))
            for state in self._states
            for start, end in state["mappings"]
        ]
        loans = [loan for loan in loans if loan.fd >= 0]  # The others lack no page.
        places = pickle.dumps([(loan.path, loan.ranges) for loan in loans])
        for filler in self._busy.values():
            with suppress(ConnectionError):  # Its reply, or the lack of one, tells why.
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
                    error, details, usage = pickle.load(reply)
                except (EOFError, ConnectionError):
                    error = "a process that fetched it was killed. Is the worker out of memory?"
            if error:
                raise RestoreError(f"can't fetch the GPU state: {error}")
            self._replica.source.add_usage(usage)
            with self._replica.span("gpu", "filled", **details):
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
        # By an exception, or the pager would take what is still missing for filled.
        self._loans.__exit__(RestoreError, RestoreError("the fill was cut short."), None)
