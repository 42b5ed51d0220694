"""pyfuse3's request loop, on a connection that is already running."""

import logging
import os
import threading
from contextlib import suppress

import pyfuse3
import trio

from snapfs.errors import SnapfsError
from snapfs.mount.connection import MAX_BACKGROUND, queued_init
from snapfs.mount.filesystem import Filesystem
from snapfs.mount.shortcut import trio_for_pyfuse3

log = logging.getLogger(__name__)

# A request that waits for the store occupies a task. With far more tasks than the kernel has
# page-cache reads, lookups and cache hits are still answered during an outage.
MAX_TASKS = 16 * MAX_BACKGROUND

# A push takes milliseconds. The loop's end waits this many seconds for those that are under way.
PUSH_TIMEOUT = 2.0

_only_one = threading.Lock()  # pyfuse3 keeps its session in global variables.


class RequestLoop:
    """Answers requests from a thread of its own, until `stop` or until the filesystem is gone."""

    def __init__(self, fd: int, filesystem: Filesystem) -> None:
        if not _only_one.acquire(blocking=False):
            raise SnapfsError("this process serves a mount already. Start another process.")
        self._filesystem = filesystem
        self._failure: BaseException | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._stopping = trio.Event()
        self._has_successor = False
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(fd,), name="mount", daemon=True)
        self._thread.start()
        self._started.wait()
        if self._failure:
            self.wait()

    def stop(self, *, has_successor: bool = False) -> None:
        """Ask the loop to end. Safe from any thread, and from a signal handler.

        Requests that wait for the store fail, unless they are left to a successor.
        """
        self._has_successor = has_successor
        if self._token:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._stopping.set)

    def wait(self) -> None:
        self._thread.join()
        if self._failure:
            raise SnapfsError(f"the mount's server failed: {self._failure!r}") from self._failure

    def _run(self, fd: int) -> None:
        # pyfuse3 only logs replies that came after their request was withdrawn, which are harmless.
        logging.getLogger("pyfuse3").setLevel(logging.CRITICAL)
        try:
            stand_in = queued_init()

            def connect() -> None:
                os.dup2(fd, stand_in, inheritable=False)
                self._started.set()

            self._filesystem.on_init = connect
            vars(pyfuse3)["trio"] = trio_for_pyfuse3(stand_in, self._filesystem.is_waiting)
            pyfuse3.init(self._filesystem, f"/dev/fd/{stand_in}", set())
            try:
                trio.run(self._main)
            finally:
                pyfuse3.close(unmount=False)
        except BaseException as error:
            log.debug("the request loop failed", exc_info=True)
            self._failure = error
        finally:
            _only_one.release()
            self._started.set()

    async def _main(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._answer)
            await self._stopping.wait()
            if self._has_successor:
                self._filesystem.hand_over()
            else:
                self._filesystem.abandon()
            if pusher := self._filesystem.pusher:
                await trio.to_thread.run_sync(pusher.close, PUSH_TIMEOUT)
            nursery.cancel_scope.cancel()

    async def _answer(self) -> None:
        while not self._stopping.is_set():
            # A request that is withdrawn between pyfuse3's poll and its read ends its loop.
            # Requests that were taken are shielded, and have been answered by then.
            try:
                await pyfuse3.main(max_tasks=MAX_TASKS)
                self._stopping.set()
            except* BlockingIOError:
                pass
