"""The process that answers a mount's requests: the first one, or one that takes over."""

import gc
import logging
import os
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from snapfs import pins, refs, tuning
from snapfs.errors import NotFoundError, ReadOnlyError
from snapfs.format.ref import Ref
from snapfs.mount.connection import Connection, load_libfuse
from snapfs.mount.journal import Journal
from snapfs.mount.plan import Plan
from snapfs.mount.status import Status
from snapfs.reader import Reader, Snapshot
from snapfs.telemetry import metrics, trace

log = logging.getLogger(__name__)


def serve(
    plan: Plan, connection: Connection, status: Status, journal: Journal, ready: Callable[[], None]
) -> None:
    """Answer until the filesystem is unmounted, or until SIGTERM."""
    tuning.for_serving()
    gc.disable()  # Importing makes no garbage, and looking for some slows it by a tenth.
    earlier = status.facts()
    ref = Ref.parse(plan.ref) if plan.ref is not None else None
    if ref and earlier:
        ref = ref._replace(id=earlier["id"])  # The tag may have moved since.
    # What a dead server had recorded is lost, and half a working set must not replace a whole one.
    record = plan.record and not earlier
    with (
        trace.timeline(plan.trace),
        Reader(plan.settings) as reader,
        ThreadPoolExecutor(1, "open") as opener,
    ):
        opening = opener.submit(_open, reader, ref, record, not earlier)
        with trace.span("phase", "import"):
            load_libfuse()
            from snapfs.mount.filesystem import ROOT, Filesystem, MountedTree
            from snapfs.mount.loop import RequestLoop
            from snapfs.mount.wholestore import StoreFilesystem
        gc.freeze()
        gc.enable()
        if snapshot := opening.result():
            tree = MountedTree(snapshot, snapshot.node(ROOT))
            filesystem = Filesystem(reader, tree)
        else:
            filesystem = StoreFilesystem(reader, journal)

        with (
            metrics.exported(plan.settings, "mount", os.path.basename(status.path)),
            pins.renewing(reader.store, filesystem.in_use),
        ):
            loop = RequestLoop(connection.fd, filesystem)
            signal.signal(signal.SIGTERM, lambda *_: loop.stop())
            named = {"ref": ref and str(ref), "id": snapshot and snapshot.id}
            status.note(ready=True, recording=plan.record, **named)
            log.info("serving %s at %s", ref or reader.store.url, plan.path)
            ready()
            loop.wait()
        connection.detach()
        status.note(ended=True)
        if snapshot and record and not snapshot.touched:
            log.warning("nothing was read from %s, so the working set stays as it was.", plan.path)
            status.note(recording=False)
        elif snapshot and record:
            from snapfs.publish import workset

            workset.save(plan.settings, snapshot)
            status.note(recorded=True)


def _open(reader: Reader, ref: Ref | None, record: bool, first: bool) -> Snapshot | None:
    if ref:
        return reader.open(ref, record=record)
    if first:
        _check(reader)
    return None


def _check(reader: Reader) -> None:
    """Fail now, rather than at the first `ls`, if the store is down or refuses us."""
    try:
        refs.names(reader.store, "snapfs")
    except ReadOnlyError:
        try:
            refs.resolve(reader.store, Ref("snapfs"))
        except NotFoundError:
            log.info("%s can't be listed: paths work, but listings are empty", reader.store.url)
