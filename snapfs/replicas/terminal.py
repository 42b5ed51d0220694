"""A pseudo-terminal for a command, connected to this process's standard input and output.

The caller's terminal is raw meanwhile, so keys such as Ctrl-C and Ctrl-Z arrive as bytes, and the
command's own terminal turns them into signals for its foreground job.
"""

import fcntl
import os
import select
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

# After the command's end, at most this many blocks are still passed on. That is more than a
# terminal buffers, and a background job that keeps writing can't hold the caller.
LAST_BLOCKS = 64

_BLOCK = 1 << 16
_END_OF_FILE = b"\x04"
_SIZE_BYTES = 8  # The size of a struct winsize.


def is_in_foreground() -> bool:
    """Tell whether all three standard streams are a terminal whose foreground job this is."""
    with suppress(OSError):
        return all(map(os.isatty, range(3))) and os.tcgetpgrp(0) == os.getpgrp()
    return False


class PseudoTerminal:
    def __init__(self, master: int, slave: int) -> None:
        self._master, self.slave = master, slave
        self._typed = b""  # The input that the command's terminal had no room for yet.
        self._has_input = True

    def copy_size(self) -> None:
        """Give it the size of the caller's terminal. The kernel tells the command of a change."""
        for fd in filter(os.isatty, range(3)):
            size = fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(_SIZE_BYTES))
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, size)
            return

    def relay(self, until: list[int], timeout: float) -> bool:
        """Pass input and output on for `timeout` seconds. Return True once `until` can be read."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            poller = select.poll()
            poller.register(self._master, select.POLLIN | (select.POLLOUT if self._typed else 0))
            for fd in (*until, *([0] if self._has_input and not self._typed else [])):
                poller.register(fd, select.POLLIN)
            ready = dict(poller.poll(left * 1000))
            if ready.keys() & until:
                return True
            if 0 in ready:
                self._take_input()
            if self._typed:
                with suppress(BlockingIOError):
                    self._typed = self._typed[os.write(self._master, self._typed) :]
            self._pass_output()
        return False

    def drain(self) -> None:
        """Pass on what the command wrote just before its end."""
        for _ in range(LAST_BLOCKS):
            if not self._pass_output():
                return

    def _take_input(self) -> None:
        try:
            self._typed = os.read(0, _BLOCK)
        except BlockingIOError:
            return
        except OSError:  # The caller's terminal has hung up.
            self._typed = b""
        if not self._typed:
            # After an unfinished line, the first of these only sends that line.
            self._typed, self._has_input = _END_OF_FILE * 2, False

    def _pass_output(self) -> bool:
        try:
            data = os.read(self._master, _BLOCK)
        except BlockingIOError:
            return False
        while data:
            try:
                data = data[os.write(1, data) :]
            except BlockingIOError:  # Another program has left the stream non-blocking.
                select.select([], [1], [])
        return True


@contextmanager
def opened(*, is_raw: bool) -> Iterator[PseudoTerminal]:
    """Yield a new pseudo-terminal. The caller's own has its old mode again after the block."""
    with ExitStack() as stack:
        master, slave = os.openpty()
        for fd in (slave, master):
            stack.callback(os.close, fd)
        os.set_blocking(master, False)
        terminal = PseudoTerminal(master, slave)
        terminal.copy_size()
        if os.isatty(0):
            mode = termios.tcgetattr(0)
            termios.tcsetattr(slave, termios.TCSANOW, mode)
            stack.callback(_restore, mode)
            tty.setraw(0, termios.TCSADRAIN)
        if is_raw:
            tty.setraw(slave)
            mode = termios.tcgetattr(slave)
            mode[tty.OFLAG] |= termios.OPOST  # A line break still returns the cursor.
            termios.tcsetattr(slave, termios.TCSANOW, mode)
        yield terminal


def _restore(mode: "termios._Attr") -> None:
    with suppress(termios.error):  # The terminal may have hung up.
        termios.tcsetattr(0, termios.TCSADRAIN, mode)
