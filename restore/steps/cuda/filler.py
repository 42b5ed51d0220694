"""A filler: a process that fetches its share of the GPU state, and copies it into the replica.

One process imports the libraries once, and then forks a filler for each socket that it was given.
The state is divided into pieces, which are assigned to the fillers round-robin. So the state
arrives from start to end, in the order in which the driver reads it.
"""

import ctypes
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NoReturn

from snapfs.restore import parallel
from snapfs.restore.addresses import AddressMap, blocks
from snapfs.restore.linux import deadlines
from snapfs.restore.pager import userfaultfd
from snapfs.restore.source import Source
from snapfs.restore.steps.cuda.report import Report

# A piece is fetched with one request. A chunk that spans two pieces is fetched twice, which adds 3%
# at this size.
PIECE = 8 << 20
# While one thread copies its piece, the others wait for their downloads. With 16 fillers, up to 48
# requests are in flight.
THREADS = 3
# Fillers run at a lower priority, so that they don't delay CRIU, the pager or the driver. Each of
# those has a single thread that everything else waits for.
NICENESS = 10
MAX_LOANS = 253  # The kernel passes at most this many descriptors in one message.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

Piece = tuple[bytes, int, int]  # A path, an offset and a size.


class Filler:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._loans: list[tuple[int, bytes, AddressMap]] = []
        self._lent = threading.Event()
        self._seconds = {"reading": 0.0, "copying": 0.0}  # These are totals over all threads.

    def run(self, reopen: Callable[[], Source], pieces: Sequence[Piece]) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        # Waiting for the store can last until the retry deadline, and must not count as a stall.
        deadlines.start_heartbeat()
        report, source, began = Report(), None, time.monotonic()
        try:
            source = opened = reopen()
            parallel.each("filler", THREADS, pieces, lambda piece: self._fill(opened, *piece))
            report.usage = dict(source.usage())
        except Exception as failure:
            report.error = str(failure) or repr(failure)
            report.is_damaged = source is not None and source.is_damaged
        report.times = {"began": began, "ended": time.monotonic(), **self._seconds}
        with suppress(ConnectionError):
            self._channel.sendall(pickle.dumps(report))
        os._exit(0)

    def _listen(self) -> NoReturn:
        try:
            with suppress(EOFError, ConnectionError):
                _, fds, _, _ = socket.recv_fds(self._channel, 1, MAX_LOANS)
                with self._channel.makefile("rb") as stream:
                    for fd, (path, ranges) in zip(fds, pickle.load(stream), strict=True):
                        self._loans.append((fd, path, AddressMap(ranges)))
                    self._lent.set()
                    stream.read()
        finally:
            os._exit(1)  # The supervisor is gone.

    def _fill(self, source: Source, path: bytes, offset: int, size: int) -> None:
        file = source.open(path)
        start = time.monotonic()
        empty = all(extent.hole for extent in file.extents(offset, size))
        data = None if empty else memoryview(file.read(offset, size, "gpu"))
        self._seconds["reading"] += time.monotonic() - start
        self._lent.wait()
        start = time.monotonic()
        for fd, address, length, at in self._places(path, offset, size):
            if data is None:
                _zero_all(fd, address, length)
            else:
                userfaultfd.copy_all(fd, address, data[at - offset :][:length])
        self._seconds["copying"] += time.monotonic() - start

    def _places(self, path: bytes, offset: int, size: int) -> Iterator[tuple[int, int, int, int]]:
        for fd, lent, missing in self._loans:
            if lent == path:
                yield from ((fd, *part) for part in missing.stored_at(offset, size))


def _zero_all(fd: int, address: int, size: int) -> None:
    done = max(userfaultfd.zero(fd, address, size), 0)
    # The call stopped early because a page is already present or has moved. `copy_all` handles both
    # cases.
    if done < size:
        userfaultfd.copy_all(fd, address + done, bytes(size - done))


def main(fds: list[int]) -> None:
    import numpy  # noqa: F401 - the float codec needs it, and the forks share this one import

    try:
        reopen, ranges = pickle.load(sys.stdin.buffer)
    except EOFError:
        return  # The supervisor is gone.
    pieces = [(path, *block) for path, at, size in ranges for block in blocks(at, size, PIECE)]
    # Raise malloc's thresholds so that it reuses each piece's buffers. By default it returns them
    # to the kernel, and the next piece has to fault them in again.
    with suppress(AttributeError):
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 4 * PIECE)
    for index, fd in enumerate(fds):
        if os.fork() == 0:
            for later in fds[index + 1 :]:
                os.close(later)
            os.nice(NICENESS)
            Filler(socket.socket(fileno=fd)).run(reopen, pieces[index :: len(fds)])
        os.close(fd)
    for _ in fds:
        os.wait()


if __name__ == "__main__":
    main([int(fd) for fd in sys.argv[1:]])
