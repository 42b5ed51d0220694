"""snapfs's end of the protocol by which a process lends out its weights and scratch memory.

The process's end is `snapfs.app._lender`, and docs/gpu.md lists the messages. Everything that is
read here was written by the workload, so it is treated as untrusted input.
"""

import os
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Literal, NamedTuple

import msgspec

from snapfs.gpu import footprint
from snapfs.gpu.errors import GpuError

# A million tensors take less than this to describe.
MAX_LAYOUT = 64 << 20
MAX_MESSAGE = 4096
# A process's threads are at rest once all were asleep in two looks that are this far apart.
REST_INTERVAL = 0.005

Kind = Literal["weights", "shared", "scratch"]
Number = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class LentArea(msgspec.Struct):
    """The memory of a process's blocks of one kind on one GPU."""

    kind: Kind
    gpu: str  # Its UUID.
    slabs: list[tuple[Number, Number]]  # The address and size of each allocation.
    # The offset and size of each part that a tensor uses, if the slabs are laid end to end.
    used: list[tuple[Number, Number]]


class Delivery(NamedTuple):
    """One slab for a process to map."""

    address: int
    fd: int
    zeros: int = 0  # How many of its bytes the process is to clear.


class Backup(NamedTuple):
    """What another process needs to give back the slabs, should the borrower be killed."""

    control: int
    slabs: list[Delivery]
    # All descriptors to keep open. They include a pipe, whose closing tells the process that it has
    # lost its memory.
    fds: list[int]


class Borrower:
    """Takes the slabs of one process. Closing it frees those that no process has mapped."""

    def __init__(self, pid: int, control: int, seconds: float) -> None:
        """`control` is a copy of the process's socket, and is now ours. Waits get `seconds`."""
        self._pid, self._control, self._seconds = pid, control, seconds
        self.areas: list[tuple[LentArea, list[int]]] = []  # Each with its slabs' descriptors.
        self._fds = [control]
        self._is_lent = False
        self._line, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.settimeout(seconds)

    @property
    def backup(self) -> Backup:
        slabs = [
            Delivery(address, fd)
            for area, fds in self.areas
            for (address, _), fd in zip(area.slabs, fds, strict=True)
        ]
        return Backup(self._control, slabs, self._fds)

    def export(self) -> None:
        """Get the slabs' descriptors. The process still has its memory, and still runs."""
        with _explained(self._pid, "lend"):
            with self._theirs, _opened(self._control, self._seconds) as control:
                socket.send_fds(control, [b"lend"], [self._theirs.fileno()])
            text = os.pread(self._expect(b"layout", 3)[0], MAX_LAYOUT, 0)
            for area in msgspec.json.decode(text, type=list[LentArea]):
                size = sum(size for _, size in area.slabs)
                if not area.slabs or any(sum(part) > size for part in area.used):
                    raise GpuError("its tensors lie outside its slabs")
                self.areas.append((area, [self._expect(b"slab", 1)[0] for _ in area.slabs]))

    def take(self) -> None:
        """Have the process stop its threads and unmap the slabs, if it has any.

        This also waits until it has closed its end of the line, which CRIU couldn't dump.
        """
        with _explained(self._pid, "lend"), self._line:
            if not self.areas:
                self._line.shutdown(socket.SHUT_WR)
                self._line.recv(1)
                return
            self._line.send(b"hold")
            self._expect(b"held")
            self._await_rest()
            self._is_lent = True
            self._line.send(b"go")
            self._expect(b"released")
            self._line.recv(1)

    def give_back(self) -> None:
        """Undo `take`, even if that failed half-way."""
        if self._is_lent:
            self._is_lent = False
            deliver(self._pid, self._control, self.backup.slabs, self._seconds)

    def close(self) -> None:
        self._line.close()
        self._theirs.close()
        while self._fds:
            os.close(self._fds.pop())

    def _expect(self, word: bytes, count: int = 0) -> list[int]:
        message, fds, _, _ = socket.recv_fds(self._line, MAX_MESSAGE, count)
        self._fds += fds
        if message.startswith(b"error "):
            self._is_lent = False
        _check(message, word)
        if len(fds) < count:
            raise GpuError("too few descriptors came. Raise snapfs's limit of open files")
        return fds

    def _await_rest(self) -> None:
        """Wait until no thread is in the middle of a call that may still start work on the GPU."""
        deadline, looks = time.monotonic() + self._seconds, 0
        while (looks := 0 if (busy := footprint.busy_threads(self._pid)) else looks + 1) < 2:
            if busy and time.monotonic() > deadline:
                raise GpuError(
                    f"its thread {busy[0]} has kept running outside Python for {self._seconds:g} s."
                    " Stop that thread in a before_snapshot hook"
                )
            time.sleep(REST_INTERVAL)


def deliver(pid: int, control: int, slabs: Iterable[Delivery], seconds: float) -> None:
    """Have a process map its slabs, in the order in which it lent them. Its threads then run on."""
    with _explained(pid, "map"), _opened(control, seconds) as channel:
        with suppress(ConnectionError):  # The process has ended, and its last message says why.
            send(control, slabs, seconds)
        _check(channel.recv(MAX_MESSAGE), b"mapped")


def send(control: int, slabs: Iterable[Delivery], seconds: float) -> None:
    """Like `deliver`, but don't wait for the outcome."""
    with socket.socket(fileno=os.dup(control)) as channel:
        channel.settimeout(seconds)
        for address, fd, zeros in slabs:
            socket.send_fds(channel, [struct.pack("=QQ", address, zeros)], [fd])


def _check(message: bytes, expected: bytes) -> None:
    if message.startswith(b"error "):
        raise GpuError(message.removeprefix(b"error ").decode(errors="replace"))
    if not message:
        raise GpuError("it has ended. See its output")
    if message != expected:
        raise GpuError("its answer is unknown. Give it the worker's release of snapfs")


@contextmanager
def _opened(control: int, seconds: float) -> Iterator[socket.socket]:
    with socket.socket(fileno=os.dup(control)) as channel:
        channel.setblocking(False)
        with suppress(BlockingIOError):
            while channel.recv(MAX_MESSAGE):  # A checkpoint that was killed has left its answer.
                pass
        channel.settimeout(seconds)
        yield channel


@contextmanager
def _explained(pid: int, verb: str) -> Iterator[None]:
    what = f"process {pid} can't {verb} its weights and scratch memory"
    try:
        yield
    except TimeoutError as error:
        raise GpuError(f"{what}: it didn't answer in time. Try when it is idle.") from error
    except (GpuError, OSError, msgspec.MsgspecError) as error:
        raise GpuError(f"{what}: {error}.") from error
