"""The process that answers a mount's requests: the first one, or one that takes over."""

import gc
import logging
import os
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from snapfs import tuning
from snapfs.errors import NotFoundError, ReadOnlyError
from snapfs.format.ref import Ref
from snapfs.mount.connection import Connection, load_libfuse
from snapfs.mount.journal import Journal
from snapfs.mount.plan import MountPlan
from snapfs.mount.status import Facts, Status
from snapfs.reader import Reader, Snapshot
from snapfs.reader.fetcher import BULK_CONNECTIONS
from snapfs.telemetry import metrics, trace

log = logging.getLogger(__name__)

# If a snapshot's entries are this large on average, worker processes start with the mount.
LARGE_FILES = 16 << 20


def serve(
    plan: MountPlan,
    connection: Connection,
    status: Status,
    journal: Journal,
    ready: Callable[[], None],
) -> None:
    """Answer until the filesystem is unmounted, or until SIGTERM."""
    tuning.for_serving()
    gc.disable()  # Garbage collection during imports frees nothing and slows them by a tenth.
    earlier = status.facts()
    ref = Ref.parse(plan.ref) if plan.ref is not None else None
    if ref and earlier.ready:
        ref = ref._replace(id=earlier.id)  # The tag may have moved since.
    # A server that takes over doesn't record. What its predecessor had noted is lost, and half a
    # working set must not replace a whole one.
    recording = plan.record and not earlier.ready
    with (
        trace.Timeline(plan.trace),
        Reader(plan.settings) as reader,
        ThreadPoolExecutor(1, "open") as opener,
    ):
        opening = opener.submit(_open, reader, ref, recording, not (earlier.ready or plan.node))
        # These imports are slow, so they run while the other thread waits for the store.
        with trace.span("phase", "import"):
            load_libfuse()
            from snapfs.mount.filesystem import ROOT, Filesystem, MountedTree
            from snapfs.mount.images import ImagesFilesystem
            from snapfs.mount.loop import RequestLoop
            from snapfs.mount.push import Pusher
            from snapfs.mount.wholestore import StoreFilesystem
        gc.freeze()
        gc.enable()
        if snapshot := opening.result():
            tree = MountedTree(snapshot, snapshot.node(ROOT))
            filesystem = Filesystem(reader, tree)
        elif plan.node:
            filesystem = ImagesFilesystem(reader, journal)
        else:
            filesystem = StoreFilesystem(reader, journal)
        filesystem.pusher = Pusher(connection.fd, reader.fetcher.workers, BULK_CONNECTIONS)

        with (
            metrics.exported(plan.settings, "mount", os.path.basename(status.path)),
            reader.repository.pins.renewing(filesystem.in_use),
        ):
            loop = RequestLoop(connection.fd, filesystem)
            signal.signal(signal.SIGTERM, lambda *_: loop.stop())
            facts = Facts(ready=True, recording=plan.record, node=plan.node)
            if snapshot:
                facts.ref, facts.id = str(ref), snapshot.id
            status.note(facts)
            log.info("serving %s at %s", ref or reader.repository.url, plan.path)
            ready()
            loop.wait()
        connection.detach()
        facts.ended = True
        status.note(facts)
        if snapshot and recording and not snapshot.touched:
            log.warning("nothing was read from %s, so the working set stays as it was.", plan.path)
            facts.recording = False
            status.note(facts)
        elif snapshot and recording:
            from snapfs.publish import workset

            workset.save(plan.settings, snapshot)
            facts.recorded = True
            status.note(facts)


def _open(reader: Reader, ref: Ref | None, recording: bool, check: bool) -> Snapshot | None:
    if ref:
        snapshot = reader.open(ref, recording=recording)
        # Large files are mostly mounted to be read at once. Idle workers end by themselves.
        if snapshot.head.bytes >= LARGE_FILES * snapshot.head.entries:
            snapshot.expect(snapshot.head.bytes)
        return snapshot
    if check:
        _check(reader)
    return None


def _check(reader: Reader) -> None:
    """Fail now, rather than at the first `ls`, if the store is down or refuses us."""
    reader.repository.encryption.check()
    try:
        reader.repository.refs.names("snapfs")
    except ReadOnlyError:
        try:
            reader.repository.refs.resolve(Ref("snapfs"))
        except NotFoundError:
            log.info(
                "%s can't be listed: paths work, but listings are empty", reader.repository.url
            )
