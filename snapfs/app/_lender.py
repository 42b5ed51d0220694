"""Lends the memory of `weights` and `scratch` blocks to snapfs, for the time of a snapshot.

The process passes a descriptor of each slab to snapfs, and unmaps it. The driver's checkpoint then
sees only reserved addresses. Later the process maps whichever slabs it is sent: the original gets
its own back, and a replica gets new ones. docs/gpu.md lists the messages.

In between, any kernel that touched those addresses would ruin the CUDA context. So the GIL is held
all that time, which stops each other Python thread at the end of its current call. Python code
can't keep the GIL, so that whole part is a list of C calls, which iterators written in C make.
"""

import fcntl
import gc
import json
import operator
import os
import select
import signal
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from ctypes import addressof, byref, c_int, c_size_t, c_uint64, c_void_p, sizeof
from functools import partial
from itertools import chain, compress, repeat, starmap, tee
from typing import NamedTuple

from snapfs.app import _cuda, _linux
from snapfs.app._cuda import BoundCall, Slab, bind_libc
from snapfs.app._regions import Region

# The kernel sends this signal to the lending thread once no process of snapfs holds the slabs.
_ABANDONED = signal.SIGRTMAX - 1
_F_SETOWN_EX, _F_OWNER_TID = 15, 0
# This stays in place of a descriptor that the process had no room for, so its import fails.
_NO_DESCRIPTOR = 2**31 - 1
# A slab that comes back keeps its descriptor, and the driver may open another.
_DESCRIPTORS_PER_SLAB = 2


class UsedRegion(NamedTuple):
    region: Region
    used: list[tuple[int, int]]  # The offset and size of each part that a tensor uses.


class Lender:
    def __init__(self, frozen: Callable[[], AbstractContextManager[list[UsedRegion]]]) -> None:
        self._frozen = frozen
        # Both ends of the control socket stay here, so that CRIU can dump them. snapfs copies the
        # second one.
        ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control, self.descriptor = _blocking(ends[0]), _blocking(ends[1]).detach()
        threading.Thread(target=self._listen, name="snapfs gpu", daemon=True).start()

    def _listen(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            message, fds, _, _ = socket.recv_fds(self._control, 16, 1)
            if message == b"lend" and fds:
                # Each loan has its own thread, so that a late signal can't reach the next loan.
                line = _blocking(socket.socket(fileno=fds.pop()))
                (thread := threading.Thread(target=self._answer, args=[line], daemon=True)).start()
                thread.join()
            # A checkpoint that was killed may return slabs that were never unmapped.
            for fd in fds:
                os.close(fd)

    def _answer(self, line: socket.socket) -> None:
        with line, suppress(OSError):
            try:
                with self._frozen() as regions:
                    is_mapped = self._lend(line, regions)
                if is_mapped:
                    self._control.send(b"mapped")
            except Exception as error:
                line.send(b"error " + os.fsencode(str(error)), socket.MSG_NOSIGNAL)

    def _lend(self, line: socket.socket, regions: list[UsedRegion]) -> bool:
        """Return whether the memory was given away and has been mapped again."""
        arrivals = [_Arrival(slab, region.kind) for region, _ in regions for slab in region.slabs]
        _require_descriptors(line.fileno(), _DESCRIPTORS_PER_SLAB * len(arrivals) + 8)
        _send(line, b"layout", _layout(regions), *_abandonment_pipe())
        for arrival in arrivals:
            _send(line, b"slab", arrival.slab.export())
        if line.recv(16) != b"hold":
            return False
        idle = [
            call for d in {region.device for region, _ in regions} for call in _cuda.synchronize(d)
        ]
        # snapfs answers "go" once the other threads have come to rest.
        answer = bind_libc("recv", line.fileno(), byref(c_int()), c_size_t(2), 0, expected=(2,))
        stopping = [*idle, _say(line, b"held"), answer, *idle]
        lending = [call for arrival in arrivals for call in arrival.slab.release()]
        lending += [_say(line, b"released"), bind_libc("close", line.fileno())]
        control = self._control.fileno()
        with self._waiter() as wait, _without_collections():
            for arrival in arrivals:
                lending += [wait, *arrival.calls(control)]
            # Once a slab is unmapped, a failure must end the process before any thread runs again.
            steps = chain(_failures(stopping), _ending(_failures([*lending, *idle]), control))
            if failure := next(steps, None):
                raise RuntimeError(failure)
            line.detach()
        for arrival in arrivals:
            arrival.slab.descriptor = arrival.descriptor.value
        for region, _ in regions:
            region.seal()  # A shared region's slabs are read-only now.
        return True

    @contextmanager
    def _waiter(self) -> Iterator[BoundCall]:
        """Yield a call that returns once a message has come, or snapfs has been killed."""
        mask = (c_uint64 * 16)(1 << _ABANDONED - 1)
        if (signals := _cuda.libc.signalfd(-1, mask, os.O_CLOEXEC)) < 0:
            raise RuntimeError("it can't open a signalfd. Raise its limit of open files")
        with open(signals, "rb"), select.epoll() as either:
            either.register(signals, select.EPOLLIN)
            either.register(self._control, select.EPOLLIN)
            waits = (c_int * 2)(either.fileno(), select.POLLIN)
            # Unlike `poll` and `epoll_wait`, this call starts again after a restore.
            yield bind_libc("ppoll", waits, c_size_t(1), None, None, expected=(1,))


class _Arrival:
    """Room for the message that brings a slab's memory."""

    def __init__(self, slab: Slab, kind: str) -> None:
        self.slab, self._is_read_only = slab, kind == "shared"
        self._message = (c_uint64 * 2)()  # The slab's address, and how many of its bytes to clear.
        self._vector = (c_uint64 * 2)(addressof(self._message), sizeof(self._message))
        self._rights = (c_uint64 * 3)()  # A cmsghdr, and then the descriptor.
        self.descriptor = c_void_p.from_buffer(self._rights, 16)

    def calls(self, control: int) -> list[BoundCall]:
        """Return the calls that take the next message, and map its memory."""
        message, rights = self._message, self._rights
        header = (c_uint64 * 7)(0, 0, addressof(self._vector), 1, addressof(rights), sizeof(rights))
        flags = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
        rights[2] = _NO_DESCRIPTOR
        receive = bind_libc("recvmsg", control, header, flags, expected=(sizeof(message),))
        check = bind_libc("memcmp", message, byref(c_uint64(self.slab.address)), c_size_t(8))
        return [
            receive._replace(failure="snapfs was killed"),
            check._replace(failure="snapfs sent the memory of another address"),
            *self.slab.adopt(self.descriptor, c_uint64.from_buffer(message, 8), self._is_read_only),
        ]


def _failures(calls: Sequence[BoundCall]) -> Iterator[str]:
    """Return an iterator that makes the calls, and yields the message of each that fails."""
    results, again = tee(map(operator.call, [call.run for call in calls]))
    successes = map(operator.contains, [call.expected for call in calls], results)
    outcomes = zip([call.failure for call in calls], again, strict=True)
    return starmap(str.format, compress(outcomes, map(operator.not_, successes)))


def _ending(causes: Iterator[str], control: int) -> Iterator[object]:
    """Return an iterator that reports the first cause, if there is one, and ends the process."""
    to_log, to_snapfs = tee(map(str.encode, causes))
    text = (
        b"snapfs: process %d ends, since it didn't get its weights and scratch memory back: %s.\n"
    )
    return zip(
        map(partial(_cuda.libc.dprintf, 2, text, os.getpid()), to_log),
        map(partial(_cuda.libc.dprintf, control, b"error %s"), to_snapfs),
        map(_cuda.libc._exit, repeat(1)),
        strict=False,
    )


def _require_descriptors(any_open: int, count: int) -> None:
    try:
        with ExitStack() as stack:
            for _ in range(count):
                stack.callback(os.close, os.dup(any_open))
    except OSError as error:
        raise RuntimeError(
            f"it has no room for {count} more open files. Start it with a higher `ulimit -n`"
        ) from error


@contextmanager
def _without_collections() -> Iterator[None]:
    """A garbage collection could run Python code, and so release the GIL."""
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def _say(line: socket.socket, word: bytes) -> BoundCall:
    """If snapfs has gone, the next wait finds that out. So this call may fail."""
    flags, size = int(socket.MSG_NOSIGNAL), len(word)
    return bind_libc("send", line.fileno(), word, c_size_t(size), flags, expected=(size, -1))


def _send(line: socket.socket, word: bytes, *fds: int) -> None:
    """Send descriptors, and close them here."""
    with ExitStack() as stack:
        for fd in fds:
            stack.callback(os.close, fd)
        socket.send_fds(line, [word], fds)


def _layout(regions: list[UsedRegion]) -> int:
    """Return a memfd that describes the regions. A message would be too small for that."""
    described = [
        {
            "kind": region.kind,
            "gpu": _cuda.gpu_uuid(region.device),
            "slabs": [(slab.address, slab.size) for slab in region.slabs],
            "used": used,
        }
        for region, used in regions
    ]
    with open(_linux.memfd_create("snapfs-layout"), "w", encoding="ascii") as file:
        json.dump(described, file)
        return os.dup(file.fileno())


def _abandonment_pipe() -> tuple[int, int]:
    """Return a pipe that signals this thread when the last holder of either end closes it."""
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, threading.get_native_id()))
        fcntl.fcntl(end, fcntl.F_SETSIG, _ABANDONED)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends


def _blocking(end: socket.socket) -> socket.socket:
    end.setblocking(True)  # The program may have set a default timeout.
    return end
