"""The pager: it gives restored processes their memory while they run.

CRIU hands over one userfaultfd for each process. One thread reads their faults and answers those on
fresh memory itself. A fault on data goes to a worker, which has `Pages.answer` read the chunks and
`Space.place` copy them in. Calls that change a process's mappings go to another thread, which runs
`Space.run_round`. Meanwhile `fill` brings in the rest. A process that lacks nothing more is let go,
and once all are, the pager's threads end.

A userfaultfd is never closed while its process lives and lacks a page. So whatever goes wrong
here, the workload only waits, until `fail` has it killed.
"""

import logging
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from snapfs.restore.addresses import PAGE, AddressMap, Range, joined
from snapfs.restore.criu.images import Memory
from snapfs.restore.errors import LostPagesError, RestoreError
from snapfs.restore.linux import processes, sockets
from snapfs.restore.pager import fill, userfaultfd
from snapfs.restore.pager.pages import Pages, Runs
from snapfs.restore.pager.space import Space
from snapfs.restore.pager.threads import Hold, Owner
from snapfs.restore.source import Source

log = logging.getLogger(__name__)

# Times a block: span(category, name, **details).
Span = Callable[..., AbstractContextManager[None]]

# Each faulting thread of the workload needs a worker, which mostly waits for the store.
FAULT_THREADS = 32
# These place what faults have shown to be likely. They are apart, so that no fault waits for one.
GUESS_THREADS = 2
# How often forks that have exited, and spaces that lack nothing, are looked for.
SWEEP_INTERVAL = 0.1
# Between passes of a fill that meets damage or a refusal. In an outage the store's retries pace it.
RETRY_INTERVAL = 5.0

_SOCKET = "lazy-pages.socket"
_RESTORE_FINISHED = 0x52535446
_WORD = struct.Struct("=i")
_SENDER = struct.Struct("=iII")  # The pid, user and group that the kernel adds to a message.


class Loan(NamedTuple):
    fd: int  # The process's userfaultfd.
    path: bytes  # Of its pages file in the snapshot.
    ranges: list[Range]  # What is still missing.


class _Open(NamedTuple):
    pages: Pages
    space: Space
    runs: Runs | None  # Only a fork has its own.


class Pager:
    def __init__(
        self,
        source: Source,
        memories: Mapping[int, Memory],
        *,
        span: Span,
        fail: Callable[[str], None],
        hold: Callable[[Sequence[int]], None],
        guard: int,
        guess: bool,
    ) -> None:
        """Serve the lazy pages of each process in `memories`.

        `fail` must kill the workload. `hold` is told of every change to the open userfaultfds.
        `guard` is the pid of the replica's init, which takes its orphans.
        Without `guess` there is no read-ahead, which would hide touches from a recording.
        """
        self._source, self._span, self._fail, self._hold = source, span, fail, hold
        self._guess = guess
        if not userfaultfd.counts_calls(release := os.uname().release):
            log.warning(
                "Linux %s can't tell the pager when all of a workload's memory calls have ended, "
                "so threads that change their mappings during the fill may read wrong bytes. "
                "Use Linux 5.15 or newer, or --eager.",
                release,
            )
        self._roots = [processes.identify(guard)]
        self._pages = {pid: Pages(source.open(m.path), m) for pid, m in memories.items()}
        self._restored: dict[int, Space] = {}  # By pid. Forks have none that we know.
        self._open: dict[int, _Open] = {}  # By descriptor.
        self._in_round: set[int] = set()  # The descriptors that the poller leaves out for now.
        self._watching = threading.Lock()  # For both of these.
        self._rounds = ThreadPoolExecutor(1, "rounds")  # Only one thread can trace another.
        self._poller = select.epoll()
        self._workers = ThreadPoolExecutor(FAULT_THREADS, "fault")
        self._guesses = ThreadPoolExecutor(GUESS_THREADS, "guess")
        self._activity = fill.Activity()
        self._in_place = threading.Event()
        self._may_fill = threading.Event()
        self._closing = self._warned = False
        self._fill_failure: Exception | None = None
        self._next_sweep = 0.0
        self._fills_forks = False
        self._ended = threading.Event()  # No userfaultfd is left, or the replica has ended.
        self.done = threading.Event()  # The restored processes lack no page, though forks may.
        self.lazy_bytes = sum(pages.lazy_bytes for pages in self._pages.values())

    @property
    def filled_bytes(self) -> int:
        if not self._in_place.is_set():
            return 0
        restored = self._restored.values()
        return self.lazy_bytes - sum(space.missing_bytes + space.lent_bytes for space in restored)

    def listen(self, work: str) -> None:
        """Wait for a CRIU that has `work` as its work folder."""
        listener = sockets.listen(work, _SOCKET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        for name, job in (("pager", lambda: self._serve(listener)), ("filler", self._fill)):
            threading.Thread(target=self._guarded, args=[job], name=name, daemon=True).start()

    def start_filling(self) -> None:
        """Let the background fill begin, as soon as the workload has been quiet for a moment."""
        self._guess = True
        self._activity.touch()
        self._may_fill.set()

    def finish(self) -> None:
        """Fill forks too, at full speed, and return once the kernel alone is in charge."""
        self._fill_failure = None
        self._fills_forks = True
        self._activity.hurry.set()
        self.start_filling()
        while not self._ended.wait(SWEEP_INTERVAL):
            if self._fill_failure:
                self._fills_forks = False
                self._activity.hurry.clear()
                raise RestoreError(f"the replica's memory can't be filled: {self._fill_failure}")

    @contextmanager
    def lend(self, pid: int, start: int, end: int) -> Iterator[Loan]:
        """Let others place a range, with `userfaultfd.copy_all`. A clean exit says that they have.

        Faults in it wait for them. The process must not move the range meanwhile, and they must
        close their copies of the descriptor.
        """
        self._in_place.wait()
        if pid not in self._restored:
            raise RestoreError(f"process {pid} was not restored.")
        space, placed = self._restored[pid], False
        ranges, fd = space.lend(start, end - start), space.borrow_fd()
        try:
            yield Loan(fd, self._pages[pid].memory.path, ranges)
            if space.disturbed:
                raise RestoreError(f"process {pid} moved memory that was still being placed.")
            placed = True
        finally:
            space.take_back(start, end - start, placed=placed)
            if fd >= 0:
                os.close(fd)

    def close(self) -> None:
        """Stop serving, and end all waits. The descriptors stay open until this process ends."""
        self._closing = True
        self._in_place.set()
        self.done.set()
        self._ended.set()

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            if not self._closing:
                log.debug("the pager failed", exc_info=True)
                self._fail(f"its memory can't be restored: {error}")

    def _serve(self, listener: socket.socket) -> None:
        with listener:
            criu, _ = listener.accept()
        self._poller.register(criu, select.EPOLLIN)
        while not self._closing and (self._open or not self._in_place.is_set()):
            for fd, _ in self._poller.poll(SWEEP_INTERVAL):
                if fd != criu.fileno():
                    self._read_faults(self._open[fd])
                elif not self._read_criu(criu):
                    self._poller.unregister(criu)
                    criu.close()
            if self._in_place.is_set():
                self._release_filled()
        self._workers.shutdown(wait=False)
        self._guesses.shutdown(wait=False, cancel_futures=True)
        self._rounds.shutdown(wait=False)
        self._poller.close()
        self.done.set()
        self._ended.set()

    def _read_criu(self, criu: socket.socket) -> bool:
        """Take one message of CRIU's lazy-pages protocol, and tell whether more will come."""
        word = criu.recv(_WORD.size, socket.MSG_WAITALL)
        if len(word) < _WORD.size:
            return False  # CRIU has failed, and its log says why.
        (pid,) = _WORD.unpack(word)
        if pid == _RESTORE_FINISHED:
            self._in_place.set()
            return False
        if pid > 0:  # A zombie's is negative, and comes alone.
            # Not `socket.recv_fds`, which drops its flags: no child may inherit the descriptor.
            room = socket.CMSG_SPACE(_WORD.size) + socket.CMSG_SPACE(_SENDER.size)
            _, extras, _, _ = criu.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
            sent = {kind: data for _, kind, data in extras}
            if socket.SCM_RIGHTS not in sent or pid not in self._pages:
                raise RestoreError(f"CRIU's message about process {pid} doesn't fit the images.")
            (fd,), pages = _WORD.unpack(sent[socket.SCM_RIGHTS]), self._pages[pid]
            # Each process sends its own descriptor.
            sender = _SENDER.unpack(sent[socket.SCM_CREDENTIALS])[0]
            self._roots.append(processes.identify(sender))
            owner = Owner(self._roots, [sender])
            self._restored[pid] = space = Space(fd, AddressMap(pages.memory.lazy), owner)
            pages.spaces += (space,)
            with self._watching:
                self._open[fd] = _Open(pages, space, None)
                self._poller.register(fd, select.EPOLLIN)
                self._hold(list(self._open))
        return True

    def _read_faults(self, opened: _Open) -> None:
        space = opened.space
        faults = space.read_faults()
        if not space.needs_round:
            self._dispatch(opened, faults)
            return
        with self._watching:
            self._in_round.add(space.fd)
            self._poller.unregister(space.fd)
        self._rounds.submit(self._guarded, partial(self._run_round, opened, faults))

    def _run_round(self, opened: _Open, faults: list[int]) -> None:
        space, fd = opened.space, opened.space.fd
        hold = Hold(space.owner, allowed=self._in_place.is_set())

        def job() -> list[Space]:
            more, forks = space.run_round(hold)
            self._dispatch(opened, faults + more)
            space.let_copies_in()
            return forks

        with self._span("round", "memory calls"):
            forks = [_Open(opened.pages, fork, Runs()) for fork in hold.during(job)]
        with self._watching:
            for fork in forks:
                self._open[fork.space.fd] = fork
                self._in_round.add(fork.space.fd)
            if forks:
                self._hold(list(self._open))
            if self._in_place.is_set():  # One that never stops calling is in a round at each sweep.
                self._review([opened])
            self._in_round.remove(fd)
            if fd in self._open:
                self._poller.register(fd, select.EPOLLIN)
        for fork in forks:
            self._run_round(fork, [])

    def _dispatch(self, opened: _Open, faults: list[int]) -> None:
        for address in faults:
            if not opened.space.answer_with_zeros(address):
                self._workers.submit(self._guarded, partial(self._answer, opened, address))

    def _answer(self, opened: _Open, address: int) -> None:
        (pages, space, runs), likely = opened, []
        with self._activity.fault(), self._span("fault", "memory", address=hex(address)):
            for part in space.at(address, PAGE):
                if runs and space not in pages.spaces:  # A fork, which the fill leaves out.
                    pages.answer_fork(space, part.offset, runs)
                # For a fork this serves its parent, whose later children then share these pages.
                if pages.spaces:
                    likely += pages.answer(part.offset, guess=self._guess)
            # If the page has moved or is a hole, nothing has woken its thread. It faults anew.
            space.wake(address)
        if likely:
            with suppress(RuntimeError):  # The last page has been placed meanwhile.
                self._guesses.submit(fill.likely, pages, likely)

    def _release_filled(self) -> None:
        if (now := time.monotonic()) < self._next_sweep:
            return
        self._next_sweep = now + SWEEP_INTERVAL
        with self._watching:
            self._review([opened for fd, opened in self._open.items() if fd not in self._in_round])

    def _review(self, spaces: list[_Open]) -> None:
        """Let go of the processes that lack nothing, and have forks filled if that is wanted."""
        before = len(self._open)
        for pages, space, _ in spaces:
            if space.complete or userfaultfd.is_gone(space.fd):
                del self._open[space.fd]
                pages.spaces = tuple(other for other in pages.spaces if other is not space)
                if space.fd not in self._in_round:
                    self._poller.unregister(space.fd)
                space.close()
            elif self._fills_forks and space not in pages.spaces:
                pages.spaces += (space,)
        if len(self._open) < before:
            self._hold(list(self._open))
        if all(space.fd < 0 for space in self._restored.values()):
            self.done.set()

    def _fill(self) -> None:
        """A failed read doesn't end the replica: it lives until it needs that page."""
        files = list(self._pages.values())
        hot = self._source.hot_ranges()
        for pages in files:
            pages.hot = joined(sorted(item[1:] for item in hot if item[0] == pages.memory.path))
        self._in_place.wait()
        if hot:
            try:
                with self._span("phase", "working set"):
                    fill.working_set(files, hot)
            except Exception as error:
                self._note_failure(error)
            self._activity.touch()
        self._may_fill.wait()
        with self._span("phase", "fill"):
            self._fill_until(self.done, files)
        self._fill_until(self._ended, files)  # This has work only once `finish` has added forks.

    def _fill_until(self, end: threading.Event, files: list[Pages]) -> None:
        while not end.is_set():
            self._fill_failure = None
            fill.rest(files, self._activity, self._note_failure)
            end.wait(RETRY_INTERVAL if self._fill_failure else SWEEP_INTERVAL)

    def _note_failure(self, error: Exception) -> None:
        self._fill_failure = error
        if isinstance(error, LostPagesError):
            self._fail(f"its memory can't be restored: {error}")
        elif not (self._closing or self._warned):
            self._warned = True
            log.warning("the fill will try again, and the replica runs on meanwhile: %s", error)
