"""Standard input for a start that may be repeated: the second start reads what the first one did.

A file is rewound. A pipe or a socket can't be, so a thread forwards it and keeps a copy until the
workload is ready. A terminal is passed on as it is, since its user can type again.
"""

import os
import select
import stat
import threading
from contextlib import suppress
from typing import Self

# The limit on the copy. A workload reads its settings before it is ready, and bulk data afterwards.
MAX_KEPT = 16 << 20
_STDIN, _BLOCK = 0, 1 << 16


class Replay:
    def __init__(self) -> None:
        self._is_stream, self._offset = False, None
        with suppress(OSError):  # Standard input may be closed, or may not be seekable.
            mode = os.fstat(_STDIN).st_mode
            self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
            self._offset = os.lseek(_STDIN, 0, os.SEEK_CUR)
        self._kept: bytearray | None = bytearray()
        self._thread: threading.Thread | None = None
        self._pipe: tuple[int, int] | None = None  # The pipe of the present start.
        self._stopper: tuple[int, int] | None = None  # A write to this pipe ends the thread.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def open(self) -> int:
        """Return the descriptor that a new start reads from. It stays open until `forward`."""
        if not self._is_stream:
            return _STDIN
        self._pipe = os.pipe()
        return self._pipe[0]

    def forward(self) -> None:
        """Begin to feed the start. The thread begins only now, so that a launch can still fork."""
        if self._pipe:
            (its, ours), self._pipe, self._stopper = self._pipe, None, os.pipe()
            os.close(its)
            os.set_blocking(ours, False)
            arguments = ours, self._stopper[0], bytes(self._kept or b"")
            self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
            self._thread.start()

    def rewind(self) -> bool:
        """Prepare for the second start. Return False if the first one took too much input."""
        self._stop()
        if self._offset is not None:
            os.lseek(_STDIN, self._offset, os.SEEK_SET)
        return self._kept is not None

    def forget(self) -> None:
        """Stop keeping a copy, since there will be no other start."""
        self._kept = None

    def _run(self, pipe: int, stopped: int, data: bytes) -> None:
        def wait(fd: int, event: int) -> bool:
            poller = select.poll()
            poller.register(fd, event)
            poller.register(stopped, select.POLLIN)
            return stopped not in dict(poller.poll())

        unsent = memoryview(data)
        with suppress(OSError):  # The pipe breaks once the replica is gone.
            while wait(pipe, select.POLLOUT) if unsent else wait(_STDIN, select.POLLIN):
                if unsent:
                    unsent = unsent[os.write(pipe, unsent) :]
                elif unsent := memoryview(os.read(_STDIN, _BLOCK)):
                    self._keep(unsent)
                else:
                    break
        os.close(pipe)

    def _keep(self, data: memoryview) -> None:
        if (kept := self._kept) is not None:
            kept += data
            if len(kept) > MAX_KEPT:
                self.forget()

    def _stop(self) -> None:
        if self._thread and self._stopper:
            os.write(self._stopper[1], b".")
            self._thread.join()
        for fd in (*(self._pipe or ()), *(self._stopper or ())):
            os.close(fd)
        self._thread = self._pipe = self._stopper = None
