"""Finds processes that have imported `snapfs.app`, but whose hooks snapfs can't reach.

snapfs finds hooks through a process's notice (see `workload`). A process that can't open a
descriptor has no notice, and so looks like one without hooks. But `snapfs.app` also gives its
thread a name, which needs no descriptor. A process with such a thread must therefore have a notice.
"""

import time
from collections.abc import Iterable

from snapfs.restore.linux import processes
from snapfs.restore.steps.hooks import HookError, workload

THREAD = b"snapfs-app\n"
# A program that has closed all of its descriptors gets a new notice within three seconds.
REOPEN_SECONDS = 5.0
POLL_INTERVAL = 0.05


def refuse(pids: Iterable[int]) -> None:
    """Raise if a snapshot of these processes would skip hooks or reseeding in one of them."""
    deadline = time.monotonic() + REOPEN_SECONDS
    waiting = list(pids)
    while waiting := [pid for pid in waiting if not workload.find([pid]) and _has_thread(pid)]:
        if time.monotonic() > deadline:
            raise HookError(
                f"process {waiting[0]} imported snapfs.app, but could not set up its hooks. "
                "Its stderr has the cause. It needs memfd_create, five descriptors and one thread."
            )
        time.sleep(POLL_INTERVAL)


def _has_thread(pid: int) -> bool:
    is_alive = processes.started(pid) is not None  # A zombie keeps its name.
    return is_alive and THREAD in processes.of_threads(pid, "comm")
