"""The driver's calls, each with a deadline.

These calls can hang for ever, and a thread can't be killed. So a child process makes them, and is
killed and replaced when one takes too long. That also keeps CUDA and its descriptors out of this
process.
"""

import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Self

from snapfs.gpu.devices import Inventory
from snapfs.gpu.errors import DriverError, GpuError

if TYPE_CHECKING:
    from snapfs.gpu.blocks import Backup

# The deadline of calls that copy no video memory. The slowest of them is `cuInit` on eight GPUs
# that have to wake up.
SHORT_DEADLINE = 60.0
# How often, in seconds, a waiting call checks whether its deadline is paused or has passed.
POLL_INTERVAL = 0.1


def python(module: str, *arguments: object, **options: Any) -> "subprocess.Popen[bytes]":
    """Run one of our modules in a new interpreter, in a session that Ctrl-C doesn't reach."""
    # Given our search path, the child can skip `site`, which is slow in a large environment.
    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*filter(None, sys.path), package])}
    # Otherwise importing numpy starts a thread for each core.
    environment["OPENBLAS_NUM_THREADS"] = "1"
    # To move a process to another GPU, the driver must see both the old GPU and the new one.
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-S", "-P", "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


class Driver:
    def __init__(
        self,
        deadline: float,
        span: Callable[[str], AbstractContextManager[object]] = nullcontext,
        short: float = SHORT_DEADLINE,
    ) -> None:
        """Give each call that copies video memory `deadline` seconds. `span` times each call."""
        self._span = span
        # The child resumes these processes if this process dies.
        self.watched: list[int] = []
        # It also keeps these descriptors open, and gives back the slabs. Set this before any call.
        self.backups: list[Backup] = []
        self._long = deadline
        self._short = min(deadline, short)
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def prepare(self, cuda: bool = False) -> None:
        """Start the child if it isn't running, without waiting for it.

        With `cuda`, a new child also initialises CUDA.
        """
        if self._child is None or self._child.poll() is not None:
            self.close()
            pipe = subprocess.PIPE
            slabs = json.dumps([(kept.control, kept.slabs) for kept in self.backups])
            fds = [fd for kept in self.backups for fd in kept.fds]
            self._child = python(
                "snapfs.gpu.calls",
                self._long,
                int(cuda),
                slabs,
                stdin=pipe,
                stdout=pipe,
                pass_fds=fds,
            )

    def inventory(self) -> Inventory:
        found: Inventory = self._call("inventory", [], self._short)
        return found

    def state(self, pid: int) -> str:
        """Return "running", "locked", "checkpointed" or "failed"."""
        return str(self._call("state", [pid], self._short))

    def lock(self, pid: int) -> None:
        # Let the driver's own timeout expire before our deadline, since that leaves the process as
        # it was.
        self._call("lock", [pid, self._short / 2], self._short)

    def checkpoint(self, pid: int) -> None:
        self._call("checkpoint", [pid], self._long)

    def restore(self, pid: int, moves: Mapping[str, str], arriving: Callable[[], bool]) -> None:
        """Restore a process's GPU state, moving it between GPUs as `moves` maps their UUIDs.

        The deadline starts once `arriving()` is false. Until then, the driver is waiting for the
        state to be fetched.
        """
        self._call("restore", [pid, moves], self._long, arriving)

    def unlock(self, pid: int) -> None:
        self._call("unlock", [pid], self._short)

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            # Reap it in a thread: a process that used the driver is slow to exit, and one that is
            # stuck in the driver may never exit.
            threading.Thread(target=child.communicate, name="reaper", daemon=True).start()

    def _call(
        self, name: str, arguments: list[Any], seconds: float, paused: Callable[[], bool] = bool
    ) -> Any:
        self.prepare()
        child = self._child
        assert child and child.stdin and child.stdout
        try:
            # If the child has died, the empty reply below reports that.
            with suppress(BrokenPipeError):
                request = json.dumps([name, arguments, self.watched]) + "\n"
                os.write(child.stdin.fileno(), request.encode())
            poller = select.poll()
            poller.register(child.stdout, select.POLLIN)
            start = time.monotonic()
            with self._span(name):
                while not poller.poll(POLL_INTERVAL * 1000):
                    if paused():
                        start = time.monotonic()
                    elif time.monotonic() - start > seconds:
                        raise overdue(name, seconds)
            if not (line := child.stdout.readline()):
                raise crashed(name)
        except BaseException:
            self.close()  # A late reply would be mistaken for the reply to the next call.
            raise
        return value_of(line)


def value_of(line: bytes) -> Any:
    """Return the value in a child's reply, or raise its error."""
    reply = json.loads(line)
    if "code" in reply:
        raise DriverError(reply["error"], reply["code"])
    if "error" in reply:
        raise GpuError(reply["error"])
    return reply["value"]


def overdue(name: str, seconds: float) -> GpuError:
    return GpuError(f"the driver's {name} call did not return in {seconds:g} s.")


def crashed(name: str) -> GpuError:
    return GpuError(f"the driver crashed in its {name} call. `dmesg` may show why.")
