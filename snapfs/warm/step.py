"""What the supervisor of a `run` or a `serve` does beside watching its workload.

After a cold start it waits for the workload to be ready, and takes the snapshot. After the first
restore it ends the recording of the working set. Both happen on a thread, so signals, output and
`snapfs stop` work throughout.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from snapfs.errors import SnapfsError
from snapfs.restore.errors import RestoreError
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.step import Step
from snapfs.restore.steps.hooks import workload
from snapfs.settings import Settings
from snapfs.warm.find import Found
from snapfs.warm.recipe import Recipe

if TYPE_CHECKING:
    from snapfs.warm.cold import ColdStart

log = logging.getLogger(__name__)

# With no check and no server of ours, nothing tells when a workload has done its first work.
RECORDING_SECONDS = 10.0
# How often a recording looks for the first answer. Each look lists one process's descriptors.
LOOK_INTERVAL = 0.05


class Order(NamedTuple):
    """A plan's option "warm"."""

    recipe: Recipe
    found: Found
    waits: bool  # Whether the caller is told of a cold start only once its snapshot is stored.


class WarmStep(Step):
    def __init__(self, settings: Settings, order: Order) -> None:
        self._settings, self._order = settings, order
        self._cold: ColdStart | None = None
        self._ended = threading.Event()
        # A server that has answered nothing has touched none of what a request needs.
        self.has_worked = not order.recipe.served

    def begin(self, replica: Replica) -> None:
        if not replica.restoring:
            from snapfs.warm.cold import ColdStart

            self._cold = ColdStart(self._settings, replica, *self._order)
        elif replica.plan.record:
            threading.Thread(target=_fetch_rest, args=[replica], daemon=True).start()

    def go_on(self, replica: Replica, runtime: Runtime, announce: Callable[[], None]) -> None:
        """Take over from a start that has succeeded. `announce` tells the caller of it."""
        if self._cold:
            self._cold.begin(runtime, announce)
            return
        announce()
        if replica.plan.record and not replica.plan.ready:
            replica.cleanup.callback(self._ended.set)
            threading.Thread(target=self._record, args=[replica], daemon=True).start()

    def _record(self, replica: Replica) -> None:
        try:
            if self._order.recipe.served:
                while not any(notice.served for notice in workload.find([replica.record["pid"]])):
                    if self._ended.wait(LOOK_INTERVAL):
                        return
                self.has_worked = True
            else:
                time.sleep(RECORDING_SECONDS)
            replica.requests["record"]()
        except (SnapfsError, RestoreError, OSError) as error:
            log.warning("the working set was not stored: %s", error)


def _fetch_rest(replica: Replica) -> None:
    """A recording fills nothing ahead. With the memory in the cache, its faults are still short."""
    gpu = replica.description.get("gpu", {}).get("processes", ())
    skipped = {os.fsencode(state["path"]): sorted(state["ranges"]) for state in gpu}  # On its way.
    with suppress(SnapfsError):
        for name in replica.source.names(b"memory"):
            if name.startswith(b"pages"):
                file, start = replica.source.open(path := b"memory/" + name), 0
                for offset, size in [*skipped.get(path, ()), (file.size, 0)]:
                    # The last urgency that is served beside faults: a fill waits for them to stop.
                    file.prefetch(start, offset - start, "gpu")
                    start = offset + size
