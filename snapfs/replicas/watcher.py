"""Noticing that a workload has exited, finding out how, and killing whatever it left running."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from snapfs.restore import registry
from snapfs.restore.errors import StalledError
from snapfs.restore.linux import guard, oom, syscalls
from snapfs.restore.replica import Replica
from snapfs.restore.runtimes import strays

log = logging.getLogger(__name__)

# How often the guard is looked at, and the fill's progress is saved for `ps`.
TICK = 0.2


class ExitWatcher:
    def __init__(self, replica: Replica, its_guard: guard.Guard) -> None:
        self._replica, self._entry, self._guard = replica, replica.entry, its_guard
        self._exit_fd = self._guard.fileno()  # It is readable once the workload has exited.
        self._inner_pid = 0
        self._kill_at = math.inf
        self._thread: threading.Thread | None = None
        self._is_over = threading.Event()
        self.left_behind: str | None = None  # Names what still ran when the workload exited.

    def follow_workload(self) -> None:
        """Take note of the workload, once the runtime has given its pid."""
        replica = self._replica
        if replica.child:
            self._exit_fd = syscalls.pidfd_open(replica.child.pid)
        self._inner_pid = replica.inside.inner_pid(self._entry.pid)
        replica.oom.add(self._inner_pid)
        self._guard.watch(0 if replica.child else self._inner_pid)

    def start(
        self, on_filled: Callable[[], None], on_exit: Callable[[], None] = lambda: None
    ) -> None:
        """Watch on a thread from now on.

        `on_filled` is called once all memory is in place. `on_exit` is called after the workload's
        exit, while its namespaces still exist.
        """
        self._thread = threading.Thread(
            target=self._run, args=[on_filled, on_exit], name="watcher", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        """Return once the thread has seen the workload's exit and has killed the rest."""
        # Python runs signal handlers on the main thread alone. If the kernel has given the signal
        # to another thread, the handler runs only when the main thread next wakes up.
        while not self.ends_within(TICK):
            pass

    def ends_within(self, seconds: float) -> bool:
        return self._is_over.wait(seconds)

    def has_exited(self, timeout: float = 0) -> bool:
        """Look for the exit, and note its status or reason. After `start`, only the thread may."""
        replica, entry, code = self._replica, self._entry, None
        if syscalls.readable([self._exit_fd], timeout):
            code = replica.child.wait() if replica.child else self._guard.status()
        elif not replica.child and not replica.is_running():
            try:
                self._guard.await_message()  # Only the guard, its parent, knows the exit status.
            except StalledError as error:
                replica.fail(str(error))
                return True
            code = self._guard.status()
        if not self._guard.alive:
            cause = f" {oom.FOR_MEMORY}" if replica.oom.has_killed(oom.GUARD) else ""
            entry.reason = entry.reason or guard.KILLED + cause
            return True
        if code == -signal.SIGKILL and replica.killed_for:
            code = -replica.killed_for
        elif code == -signal.SIGKILL:
            replica.oom.note_workload_killed(self._inner_pid)
        if code is not None:
            entry.status = code if code >= 0 else 128 - code
        return code is not None

    def note_progress(self) -> bool:
        """Copy the fill's progress into the registry entry, and tell whether it has changed."""
        entry, pager = self._entry, self._replica.pager
        if pager is None:
            return False
        before = entry.filled_bytes
        entry.filled_bytes, entry.lazy_bytes = pager.filled_bytes, pager.lazy_bytes
        return entry.filled_bytes != before

    def kill_after(self, seconds: float) -> None:
        """Have the thread kill the workload's first process, if it still runs by then."""
        self._kill_at = min(time.monotonic() + seconds, self._kill_at)

    def kill(self) -> None:
        """Kill every process of the replica, and end all waits for its pager."""
        self._guard.kill()
        if self._replica.pager:
            self._replica.pager.close()

    def close(self) -> None:
        """Kill what is left, in whatever state the replica is, and return once the thread ends."""
        if self._thread:
            self.kill()
            self.wait()
        else:
            self._kill_rest()

    def _run(self, on_filled: Callable[[], None], on_exit: Callable[[], None]) -> None:
        try:
            self._watch(on_filled)
            on_exit()
            self._kill_rest()
        except Exception as error:
            log.debug("where it happened:", exc_info=True)
            self._replica.fail(f"the supervisor failed: {error!r}")
        finally:
            self._is_over.set()

    def _watch(self, on_filled: Callable[[], None]) -> None:
        replica, is_filling = self._replica, True
        registry.remove_folder(replica.images)
        while not self.has_exited(TICK):
            if time.monotonic() >= self._kill_at:
                with suppress(ProcessLookupError):
                    os.kill(self._entry.pid, signal.SIGKILL)
            if is_filling:
                is_filling = replica.pager is not None and not replica.pager.done.is_set()
                if self.note_progress():
                    with suppress(OSError):  # A full disk is no reason to end a replica.
                        replica.save()
                if not is_filling:
                    on_filled()

    def _kill_rest(self) -> None:
        self._replica.oom.close()
        if self._entry.status == 0 and not self._replica.signalled:
            self.left_behind = strays.left_behind(self._entry)
        self.kill()
