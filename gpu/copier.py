"""The copier: a child process that moves weights between video memory and a ring of host memory.

The ring is a memfd that the child has pinned, so the GPU reaches it directly. It is divided into
slots, and each slot has a socket of its own, so that any number of threads can copy at once. Like
the driver's other calls, these run in a child because they can hang.
"""

import json
import os
import socket
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

from snapfs.gpu.driver import SHORT_DEADLINE, crashed, overdue, python, value_of
from snapfs.gpu.errors import DriverError, GpuError

# A larger ring takes longer to pin, and a smaller one makes more pieces to keep track of.
RING = 384 << 20
MAX_SLOT = 32 << 20
MAX_REPLY = 4096
# How long to wait for the killed child's exit, which frees the video memory of its contexts.
EXIT_SECONDS = 5.0


class Window(NamedTuple):
    """Slabs that the child has mapped end to end."""

    gpu: str
    address: int


class Slot(NamedTuple):
    offset: int  # In the ring.
    line: socket.socket

    def upload(self, window: Window, offset: int, size: int) -> None:
        _ask(self.line, "upload", [window.gpu, window.address + offset, self.offset, size])

    def download(self, window: Window, offset: int, size: int) -> None:
        _ask(self.line, "download", [window.gpu, window.address + offset, self.offset, size])


class Copier:
    """Any thread may take a slot, or `kill` the child. The other methods are for one thread."""

    def __init__(self, ring: int, slots: int, deadline: float) -> None:
        """Start the child, without waiting for it. `ring` is an empty memfd, and is now ours."""
        self.ring = ring
        self._lines: list[socket.socket] = []
        self.slot_size = min(RING // slots >> 20 << 20, MAX_SLOT)
        os.ftruncate(ring, slots * self.slot_size)
        with ExitStack() as stack:
            fds = [ring]
            for _ in range(slots + 1):
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                ours.settimeout(min(deadline, SHORT_DEADLINE))
                theirs.setblocking(True)  # The program may have set a default timeout.
                self._lines.append(ours)
                fds.append(stack.enter_context(theirs).fileno())
            null = subprocess.DEVNULL
            self._child = python("snapfs.gpu.copies", *fds, pass_fds=fds, stdin=null, stdout=null)
        self._control, *lines = self._lines
        self._free: SimpleQueue[Slot] = SimpleQueue()
        for index, line in enumerate(lines):
            self._free.put(Slot(index * self.slot_size, line))

    def create(self, gpu: str, size: int) -> int:
        """Return a descriptor of new video memory, which lives as long as any holder or mapping."""
        return _ask(self._control, "create", [gpu, size])[1][0]

    def map(self, gpu: str, sizes: list[int], fds: Iterable[int]) -> Window:
        """Map slabs for copies. The first call for a GPU makes a context on it."""
        start = at = _ask(self._control, "reserve", [gpu, sum(sizes)])[0]
        for size, fd in zip(sizes, fds, strict=True):
            _ask(self._control, "attach", [gpu, at, size], [fd])
            at += size
        return Window(gpu, start)

    def clear(self, window: Window, size: int) -> None:
        _ask(self._control, "clear", [*window, size])

    @contextmanager
    def slot(self) -> Iterator[Slot]:
        slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)

    def kill(self) -> None:
        """End the child. Calls that are under way fail."""
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(EXIT_SECONDS)

    def close(self) -> None:
        """Call this once no other thread uses the ring or a slot."""
        self.kill()
        if self._lines:
            os.ftruncate(self.ring, 0)  # This frees it, even where it is still mapped.
            os.close(self.ring)
        while self._lines:
            self._lines.pop().close()


def explain(error: GpuError) -> str:
    """Return the message of a failed call of the copier, with the way out."""
    if not isinstance(error, DriverError):
        return str(error)
    if error.code == "CUDA_ERROR_OUT_OF_MEMORY":
        return f"{error}. Stop another workload: `nvidia-smi` lists them."
    return f"{error}. `dmesg` may show why."


def _ask(
    line: socket.socket, name: str, arguments: list[Any], fds: Sequence[int] = ()
) -> tuple[Any, list[int]]:
    try:
        socket.send_fds(line, [json.dumps([name, arguments]).encode()], fds)
        reply, made, flags, _ = socket.recv_fds(line, MAX_REPLY, 1)
    except TimeoutError:
        line.shutdown(socket.SHUT_RDWR)  # A late reply would be mistaken for the next one.
        raise overdue(name, line.gettimeout() or 0) from None
    except ConnectionError:
        raise crashed(name) from None
    if not reply:
        raise crashed(name)
    if flags & socket.MSG_CTRUNC:
        raise GpuError("snapfs has too many open files. Raise its limit with `ulimit -n`.")
    return value_of(reply), made
