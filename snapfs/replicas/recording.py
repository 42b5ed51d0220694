"""Recording a replica's working set: when the recording ends, and storing the result.

While a recording runs, no page is placed before it faults, because that would hide whether the
workload touches it. Memory is still fetched ahead into the cache, so most faults are short.
"""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from snapfs.errors import ReadOnlyError, SnapfsError
from snapfs.reader import Snapshot
from snapfs.reader.snapshot import Touch
from snapfs.replicas.failures import explained
from snapfs.restore.addresses import blocks
from snapfs.restore.defaults import STOP_GRACE
from snapfs.restore.plan import Plan
from snapfs.restore.replica import Replica
from snapfs.restore.steps.files import lazy
from snapfs.restore.steps.hooks import workload
from snapfs.settings import Settings

log = logging.getLogger(__name__)

# With no check and no server of ours, nothing shows when a workload has done its first work.
RECORDING_SECONDS = 10.0
# An automatic recording checks that it may write after this many seconds. A first write loads
# boto3, which would slow the start down.
PROBE_DELAY = 0.5
# The memory is queued for fetching in steps of this size, between which faults get their turn.
PREFETCH_STEP = 64 << 20
# How often a recording looks for the first answer. Each look lists one process's descriptors.
LOOK_INTERVAL = 0.05
# A working set holds this much of the mapped files. More would arrive long before it is read, and
# would then come from the disk cache, which is slower than their own read-ahead from the store.
MAX_MAPPED_BYTES = 256 << 20


class Recorder:
    """Every method does nothing unless the replica's snapshot is being recorded."""

    def __init__(self, settings: Settings, replica: Replica) -> None:
        self._settings, self._replica = settings, replica
        self._snapshot: Snapshot | None = None
        self._storing = threading.Lock()
        # The user didn't ask for this recording, so it must not fail the start.
        self._is_automatic = replica.plan.recording != "on"
        # A server that has answered nothing has touched none of what a request needs.
        self._is_worth_storing = not replica.plan.is_served
        self._ends_with_check = _ends_with_check(replica.plan)

    @property
    def is_recording(self) -> bool:
        return self._snapshot is not None

    def follow(self, snapshot: Snapshot) -> None:
        if snapshot.touched is not None:
            self._snapshot = snapshot
            if self._is_automatic:
                probe = threading.Timer(PROBE_DELAY, self._end_if_read_only, [snapshot])
                probe.daemon = True
                probe.start()

    def prefetch(self) -> None:
        """Bring the memory into the cache, so that a recording's faults are short."""
        if self._snapshot:
            threading.Thread(target=self._prefetch, args=[self._snapshot], daemon=True).start()

    def store_after_check(self) -> None:
        if not self._ends_with_check:
            return
        if self._replica.plan.recording == "by default":
            threading.Thread(target=self.store_or_warn, daemon=True).start()
        elif self._is_automatic:
            self.finish()
        else:
            self.store()

    def store_after_first_work(self, exits_within: Callable[[float], bool]) -> None:
        """Wait for the first work of a replica that has no check, and then store on a thread."""
        if not (self._snapshot and self._is_automatic) or self._ends_with_check:
            return
        if self._replica.plan.is_served:
            while not self._has_answered():
                if exits_within(LOOK_INTERVAL):
                    return
            self._is_worth_storing = True
        elif exits_within(RECORDING_SECONDS):
            return
        threading.Thread(target=self.store_or_warn, daemon=True).start()

    def finish(self) -> None:
        """Store and wait, but don't let a store that is down keep a replica that must end."""
        if not self._snapshot:
            return
        storing = threading.Thread(target=self.store_or_warn, daemon=True)
        storing.start()
        while storing.is_alive() and not self._replica.signalled:
            storing.join(LOOK_INTERVAL)
        storing.join(STOP_GRACE)
        if storing.is_alive():
            log.warning("the working set was not stored: the store took too long.")

    def store_or_warn(self) -> None:
        try:
            with explained():
                self.store()
        except SnapfsError as error:
            is_expected = self._is_automatic and isinstance(error, ReadOnlyError)
            level = logging.INFO if is_expected else logging.WARNING
            log.log(level, "the working set was not stored: %s", error)

    def store(self) -> None:
        """End the recording, store the working set, and let the fill begin."""
        with self._storing:
            if not (snapshot := self._snapshot):
                return
            touched = _without_late_mapped(dict(snapshot.touched or {}))
            snapshot.touched = None
            if self._replica.plan.recording != "by default":
                snapshot.reader.fetcher.drop_fill()  # It would delay the upload, which is awaited.
            elif self._replica.pager:
                self._replica.pager.start_filling()
            try:
                # Replicas that start together all record, and the first one's result will do.
                if self._is_worth_storing and not (
                    self._is_automatic and snapshot.reader.workset(snapshot.id)
                ):
                    from snapfs.publish import workset  # The publisher is slow to load.

                    workset.save(self._settings, snapshot, touched)
            finally:
                self._snapshot = None
                if self._replica.pager:
                    self._replica.pager.start_filling()

    def _end_if_read_only(self, snapshot: Snapshot) -> None:
        """Try to write the snapshot's pin, which is due anyway."""
        try:
            if self.is_recording:
                snapshot.reader.repository.pins.renew(snapshot.head)
        except ReadOnlyError as error:
            log.info("no working set is recorded: %s", error)
            self._is_worth_storing = False
            self.store()
        except SnapfsError as error:
            log.debug("can't tell whether the store may be written: %s", error)

    def _has_answered(self) -> bool:
        try:
            with explained():
                return any(notice.served for notice in workload.find([self._replica.entry.pid]))
        except SnapfsError as error:
            log.debug("can't see whether the server has answered: %s", error)
            return False

    def _prefetch(self, snapshot: Snapshot) -> None:
        gpu = self._replica.description.gpu
        # The pager is fetching these ranges already.
        skipped = (
            {os.fsencode(one.path): sorted(one.ranges) for one in gpu.processes} if gpu else {}
        )
        room = self._settings.cache_size // 2  # More would evict what has been fetched.
        with suppress(SnapfsError):
            for name in snapshot.names(b"memory"):
                if name.startswith(b"pages"):
                    file, start = snapshot.open(path := b"memory/" + name), 0
                    for offset, size in [*skipped.get(path, ()), (file.size, 0)]:
                        for block in blocks(start, offset - start, PREFETCH_STEP):
                            if (room := room - block[1]) < 0 or snapshot.touched is None:
                                return
                            file.prefetch(*block, "fill")
                        start = offset + size


def _ends_with_check(plan: Plan) -> bool:
    """A service records past a check that does no work, since a real request probably woke it."""
    if not (plan.ready and plan.service):
        return bool(plan.ready)
    from snapfs.restore import ready  # A restore without a check doesn't load it.

    return ready.parse(plan.ready).does_work


def _without_late_mapped(touched: dict[bytes, Touch]) -> dict[bytes, Touch]:
    kept, room = {}, MAX_MAPPED_BYTES
    for id, touch in touched.items():
        paths = [path for path, _ in touch.places.copy()]
        if paths and all(path.startswith(lazy.TREE + b"/") for path in paths):
            room -= touch.chunk.size
            if room < 0:
                continue
        kept[id] = touch
    return kept
