"""The pager's threads: they receive the faults of restored processes, and hand out the work.

CRIU sends the pager one userfaultfd for each process. A fault then passes through four methods:

1. `_serve` polls all the userfaultfds on one thread.
2. `_read_faults` reads the addresses that have faulted.
3. `_dispatch` maps zeros at once if the snapshot has no data for an address. It passes any other
   fault to a thread of a pool.
4. `_answer` looks up the address's offset in the pages file, and calls `PagesFile.answer`.

A system call that changes a process's mappings goes to `_run_round`, on another thread. Meanwhile
`_fill` brings in the remaining pages in the background. Once a process has all of its pages, its
userfaultfd is closed, and after the last of those the pager's threads end.

A userfaultfd is never closed while its process is alive and lacks a page, because that page would
then read as zeros. So if anything goes wrong here, the workload blocks until `fail` kills it.
"""

import logging
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import NamedTuple

from snapfs.restore import parallel
from snapfs.restore.addresses import PAGE, AddressMap, joined
from snapfs.restore.criu.images import Memory
from snapfs.restore.errors import LostPagesError, RestoreError
from snapfs.restore.linux import processes, sockets
from snapfs.restore.pager import fill, gpustate, userfaultfd
from snapfs.restore.pager.pagesfile import PagesFile
from snapfs.restore.pager.readahead import SequentialRuns
from snapfs.restore.pager.space import Space
from snapfs.restore.pager.threads import Hold, Owner
from snapfs.restore.source import Source

log = logging.getLogger(__name__)

# `span(category, name, **details)` returns a context manager that times its block.
SpanTimer = Callable[..., AbstractContextManager[None]]

# Each faulting thread of the workload needs one of these threads, which mostly wait for the store.
FAULT_THREADS = 32
# These threads place predicted pages. They have their own pool, so that no fault queues behind one.
READ_AHEAD_THREADS = 2
# How often the pager looks for processes that have exited or have all of their pages.
SWEEP_INTERVAL = 0.1
# The pause before the fill tries again after damaged data or a refused request. During an outage,
# the store's own retries already slow the fill down.
RETRY_INTERVAL = 5.0

# The fill competes with the workload for the CPU. So where a working set covers the first answer,
# the fill leaves this many seconds for that answer. It starts at once after this many faults that
# the working set has not foreseen.
HEAD_START = 0.2
UNFORESEEN_FAULTS = 16

# CRIU's lazy-pages protocol: the socket's name, and the word that follows the last pid.
_SOCKET = "lazy-pages.socket"
_RESTORE_FINISHED = 0x52535446
_WORD = struct.Struct("=i")
_SENDER = struct.Struct("=iII")  # The pid, user and group that the kernel adds to a message.


class _Client(NamedTuple):
    """A process that the pager serves: one that CRIU restored, or a fork of one."""

    file: PagesFile
    space: Space
    fork_runs: SequentialRuns | None  # None for a restored process, whose runs `file` tracks.


class Pager:
    def __init__(
        self,
        source: Source,
        memories: Mapping[int, Memory],
        *,
        span: SpanTimer,
        fail: Callable[[str], None],
        hold_fds: Callable[[Sequence[int]], None],
        guard: int,
        is_recording: bool,
    ) -> None:
        """Serve the lazy pages of each process in `memories`.

        `fail` must kill the workload. `hold_fds` is called with all open userfaultfds whenever that
        set changes. `guard` is the pid of the replica's init, which adopts its orphans.
        With `is_recording`, pages are placed only when they fault, until `start_filling` is called.
        A page that was placed ahead wouldn't show that it is touched.
        """
        self._source, self._span, self._fail, self._hold_fds = source, span, fail, hold_fds
        self._is_recording = is_recording
        if not userfaultfd.counts_calls(release := os.uname().release):
            log.warning(
                "Linux %s can't tell the pager when all of a workload's memory calls have ended, "
                "so threads that change their mappings during the fill may read wrong bytes. "
                "Use Linux 5.15 or newer, or --eager.",
                release,
            )
        self._roots = [processes.identify(guard)]
        self._files = {pid: PagesFile(source, m) for pid, m in memories.items()}
        self._restored: dict[int, Space] = {}  # Keyed by pid. A fork's pid is unknown.
        self._clients: dict[int, _Client] = {}  # Keyed by userfaultfd.
        self._in_round: set[int] = set()  # These userfaultfds aren't polled until their round ends.
        self._clients_lock = threading.Lock()  # Protects `_clients` and `_in_round`.
        # Rounds run one at a time, because they use ptrace and a thread can have only one tracer.
        self._rounds = ThreadPoolExecutor(1, "rounds")
        self._poller = select.epoll()
        self._workers = ThreadPoolExecutor(FAULT_THREADS, "fault")
        self._read_ahead_workers = ThreadPoolExecutor(READ_AHEAD_THREADS, "read-ahead")
        self._criu_finished = threading.Event()
        self._may_fill = threading.Event()
        self._must_fill = threading.Event()  # This cuts the `HEAD_START` short.
        self._gpu_state: Future[None] | None = None
        self._closing = self._warned = False
        self._fill_failure: Exception | None = None
        self._next_sweep = 0.0
        self._fills_forks = False
        self.failure: Exception | None = None  # The error for which `fail` was called.
        self.ended = threading.Event()  # No userfaultfd is left, or the replica has ended.
        self.done = threading.Event()  # The restored processes lack no page, though forks may.
        self.lazy_bytes = sum(file.lazy_bytes for file in self._files.values())
        source.expect(self.lazy_bytes)

    @property
    def filled_bytes(self) -> int:
        if not self._criu_finished.is_set():
            return 0
        restored = self._restored.values()
        return self.lazy_bytes - sum(space.missing_bytes + space.lent_bytes for space in restored)

    def restored_pids(self) -> list[int]:
        """Return the host pids of the processes that CRIU has restored so far, and that live."""
        return [pid for pid, _ in filter(processes.still_runs, self._roots[1:])]

    def listen(self, work: str) -> None:
        """Start the pager's threads, which wait for a CRIU whose work folder is `work`."""
        listener = sockets.listen(work, _SOCKET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        for name, job in (("pager", lambda: self._serve(listener)), ("filler", self._fill)):
            threading.Thread(target=self._run_or_fail, args=[job], name=name, daemon=True).start()

    def start_filling(self) -> None:
        """Let the background fill begin, if a working set or a recording has held it back."""
        self._is_recording = False
        self._may_fill.set()

    def finish(self) -> None:
        """Fill all processes at full speed, forks included, and return once no page is missing."""
        self._fill_failure = None
        self._fills_forks = True
        self._must_fill.set()
        self.start_filling()
        while not self.ended.wait(SWEEP_INTERVAL):
            if self._fill_failure:
                self._fills_forks = False
                raise RestoreError(f"the replica's memory can't be filled: {self._fill_failure}")

    def fill_gpu_state(self, mappings: Mapping[int, Sequence[tuple[int, int]]]) -> Future[None]:
        """Place each (start, end) of these pids before the fill. Call this before CRIU starts."""

        def place() -> None:
            self._criu_finished.wait()
            with self._span("gpu", "filled"), ExitStack() as stack:
                if absent := mappings.keys() - self._restored.keys():
                    raise RestoreError(f"process {min(absent)} was not restored.")
                loans = [
                    stack.enter_context(
                        gpustate.lent(self._files[pid].file, self._restored[pid], *span)
                    )
                    for pid, spans in mappings.items()
                    for span in spans
                ]
                try:
                    gpustate.place(loans, self._source.gpu_threads)
                except ProcessLookupError as error:
                    # `_fail` would hide the reason for which the process was killed.
                    message = "a process ended before its GPU state was restored."
                    raise RestoreError(message) from error
                except Exception as error:
                    # Otherwise the driver's faults would go on once the loans have ended.
                    self._give_up(error, "can't fetch the GPU state")
                    raise

        self._gpu_state = parallel.background("gpu state", place)
        return self._gpu_state

    def close(self) -> None:
        """Stop serving, and end all waits. The descriptors stay open until this process ends."""
        self._closing = True
        self._criu_finished.set()
        self.done.set()
        self.ended.set()

    def _serve(self, listener: socket.socket) -> None:
        with listener:
            criu, _ = listener.accept()
        self._poller.register(criu, select.EPOLLIN)
        while not self._closing and (self._clients or not self._criu_finished.is_set()):
            for fd, _ in self._poller.poll(SWEEP_INTERVAL):
                if fd != criu.fileno():
                    self._read_faults(self._clients[fd])
                elif not self._read_criu(criu):
                    self._poller.unregister(criu)
                    criu.close()
            if self._criu_finished.is_set():
                self._sweep_if_due()
        self._workers.shutdown(wait=False)
        self._read_ahead_workers.shutdown(wait=False, cancel_futures=True)
        self._rounds.shutdown(wait=False)
        self._poller.close()
        self.done.set()
        self.ended.set()

    def _read_faults(self, client: _Client) -> None:
        space = client.space
        faults = space.read_faults()
        if not space.needs_round:
            self._dispatch(client, faults)
            return
        # The process is changing its mappings, so its faults are dispatched after the round.
        with self._clients_lock:
            self._in_round.add(space.fd)
            self._poller.unregister(space.fd)
        self._rounds.submit(self._run_or_fail, partial(self._run_round, client, faults))

    def _dispatch(self, client: _Client, faults: list[int]) -> None:
        for address in faults:
            if not client.space.answer_with_zeros(address):
                self._workers.submit(self._run_or_fail, partial(self._answer, client, address))

    def _answer(self, client: _Client, address: int) -> None:
        (file, space, fork_runs), predicted = client, []
        with self._span("fault", "memory", address=hex(address)):
            for part in space.at(address, PAGE):
                if fork_runs and space not in file.spaces:  # A fork that isn't being filled.
                    file.answer_fork(space, part.offset, fork_runs)
                # After a fork's fault, this places the pages in the restored process as well, so
                # that the children it forks later share them.
                if file.spaces:
                    predicted += file.answer(part.offset, place_ahead=not self._is_recording)
            # Placing a page wakes the threads that wait for it. If the page has moved or is a hole,
            # nothing was placed here, so wake the thread to make it fault again.
            space.wake(address)
        if file.unforeseen_faults >= UNFORESEEN_FAULTS and not self._is_recording:
            self._must_fill.set()
            self._may_fill.set()
        if predicted:
            with suppress(RuntimeError):  # The pool shuts down once no page is missing.
                self._read_ahead_workers.submit(fill.predicted, file, predicted)

    def _read_criu(self, criu: socket.socket) -> bool:
        """Read one message of CRIU's lazy-pages protocol, and tell whether more will come."""
        word = criu.recv(_WORD.size, socket.MSG_WAITALL)
        if len(word) < _WORD.size:
            return False  # CRIU has failed, and its log says why.
        (pid,) = _WORD.unpack(word)
        if pid == _RESTORE_FINISHED:
            self._criu_finished.set()
            return False
        if pid > 0:  # For a zombie, CRIU sends a negative pid and no descriptor.
            # No child may inherit the descriptor, and `socket.recv_fds` ignores MSG_CMSG_CLOEXEC.
            room = socket.CMSG_SPACE(_WORD.size) + socket.CMSG_SPACE(_SENDER.size)
            _, extras, _, _ = criu.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
            sent = {kind: data for _, kind, data in extras}
            if socket.SCM_RIGHTS not in sent or pid not in self._files:
                raise RestoreError(f"CRIU's message about process {pid} doesn't fit the images.")
            (fd,), file = _WORD.unpack(sent[socket.SCM_RIGHTS]), self._files[pid]
            # Each process sends its own descriptor, so the credentials give its pid on the host.
            sender = _SENDER.unpack(sent[socket.SCM_CREDENTIALS])[0]
            self._roots.append(processes.identify(sender))
            owner = Owner(self._roots, [sender])
            self._restored[pid] = space = Space(fd, AddressMap(file.memory.lazy), owner)
            file.spaces += (space,)
            with self._clients_lock:
                self._clients[fd] = _Client(file, space, None)
                self._poller.register(fd, select.EPOLLIN)
                self._hold_fds(list(self._clients))
        return True

    def _run_round(self, client: _Client, faults: list[int]) -> None:
        """Follow a process's calls that change its mappings, and start to serve its new forks."""
        space, fd = client.space, client.space.fd
        hold = Hold(space.owner, allowed=self._criu_finished.is_set())

        def job() -> list[Space]:
            more, forks = space.run_round(hold)
            self._dispatch(client, faults + more)
            space.wait_for_starved_copies()
            return forks

        with self._span("round", "memory calls"):
            forks = [_Client(client.file, fork, SequentialRuns()) for fork in hold.during(job)]
        with self._clients_lock:
            for fork in forks:
                self._clients[fork.space.fd] = fork
                self._in_round.add(fork.space.fd)
            if forks:
                self._hold_fds(list(self._clients))
            # The sweep skips a process that is in a round, so it would always miss one that makes
            # such calls without a pause.
            if self._criu_finished.is_set():
                self._sweep([client])
            self._in_round.remove(fd)
            if fd in self._clients:
                self._poller.register(fd, select.EPOLLIN)
        for fork in forks:
            self._run_round(fork, [])

    def _sweep_if_due(self) -> None:
        if (now := time.monotonic()) < self._next_sweep:
            return
        self._next_sweep = now + SWEEP_INTERVAL
        with self._clients_lock:
            self._sweep(
                [client for fd, client in self._clients.items() if fd not in self._in_round]
            )

    def _sweep(self, clients: list[_Client]) -> None:
        """Close the userfaultfd of each process that has all of its pages or has exited.

        After a call of `finish`, this also adds the remaining forks to the fill.
        """
        before = len(self._clients)
        for file, space, _ in clients:
            if space.complete or userfaultfd.is_gone(space.fd):
                del self._clients[space.fd]
                file.spaces = tuple(other for other in file.spaces if other is not space)
                if space.fd not in self._in_round:
                    self._poller.unregister(space.fd)
                space.close()
            elif self._fills_forks and space not in file.spaces:
                file.spaces += (space,)
        if len(self._clients) < before:
            self._hold_fds(list(self._clients))
        if all(space.fd < 0 for space in self._restored.values()):
            self.done.set()

    def _fill(self) -> None:
        """Place the working set, and later all remaining pages.

        A failed read here doesn't end the replica, which runs on until it needs that page.
        """
        files = list(self._files.values())
        hot = self._source.hot_ranges()
        for file in files:
            file.hot = joined(sorted(item[1:] for item in hot if item[0] == file.memory.path))
        self._criu_finished.wait()
        if hot:
            try:
                with self._span("phase", "working set"):
                    fill.working_set(files, hot)
            except Exception as error:
                self._note_failure(error)
        if hot or self._is_recording:
            self._may_fill.wait()
            self._must_fill.wait(HEAD_START)
        if self._gpu_state and self._gpu_state.exception():  # This waits for its end.
            return  # The start fails.
        with self._span("phase", "fill"):
            self._fill_until(self.done, files)
        self._fill_until(self.ended, files)  # This has work only once `finish` has added forks.

    def _fill_until(self, end: threading.Event, files: list[PagesFile]) -> None:
        while not end.is_set():
            self._fill_failure = None
            fill.rest(files, self._source.connections, self._note_failure)
            end.wait(RETRY_INTERVAL if self._fill_failure else SWEEP_INTERVAL)

    def _note_failure(self, error: Exception) -> None:
        self._fill_failure = error
        if isinstance(error, LostPagesError):
            self._give_up(error)
        elif not (self._closing or self._warned):
            self._warned = True
            log.warning("the fill will try again, and the replica runs on meanwhile: %s", error)

    def _run_or_fail(self, job: Callable[[], None]) -> None:
        """Run a job of one of the pager's threads. If it raises, the workload is killed."""
        try:
            job()
        except Exception as error:
            if not self._closing:
                log.debug("the pager failed", exc_info=True)
                self._give_up(error)

    def _give_up(self, error: Exception, what: str = "its memory can't be restored") -> None:
        self.failure = self.failure or error
        self._fail(f"{what}: {error}")
