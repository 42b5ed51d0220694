"""The parts of a start that are the same for a replica and for a container engine's container."""

import time
from collections.abc import Mapping, Sequence

from snapfs.format import description
from snapfs.format.ref import Ref
from snapfs.reader import Snapshot
from snapfs.replicas.failures import explained
from snapfs.replicas.opening import Opening
from snapfs.replicas.recording import Recorder
from snapfs.repository import Repository, starts
from snapfs.restore.criu.images import Memory
from snapfs.restore.linux import syscalls
from snapfs.restore.linux.guard import DescriptorHolder
from snapfs.restore.pager.pager import Pager
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.step import Step
from snapfs.settings import Settings
from snapfs.telemetry import trace


def use_snapshot(replica: Replica, opening: Opening, recorder: Recorder) -> Snapshot:
    """Wait until the replica's snapshot is open, note its start, and pin it while it runs."""
    start = time.monotonic()
    replica.source = snapshot = opening.wait()
    replica.phases["open"] = time.monotonic() - start
    repository = snapshot.reader.repository
    replica.cleanup.enter_context(repository.pins.renewing(lambda: [snapshot.head]))
    replica.cleanup.enter_context(
        starts.noting(repository, snapshot.id, lambda: replica.entry.state == "running")
    )
    replica.entry.snapshot, replica.entry.description = snapshot.id, description.of(snapshot.head)
    recorder.follow(snapshot)
    return snapshot


def start_pager(
    replica: Replica, memories: Mapping[int, Memory], recorder: Recorder, holder: DescriptorHolder
) -> None:
    """Start to serve the pages that the staged images lack."""
    # The pager holds a descriptor for each fork. CRIU sets the workload's own limit.
    syscalls.allow_most_files()
    replica.pager = Pager(
        replica.source,
        memories,
        span=trace.span,
        fail=replica.fail,
        hold_fds=holder.hold,
        guard=replica.guard,
        is_recording=recorder.is_recording,
    )
    replica.pager.listen(replica.work)
    recorder.prefetch()


def take_first_snapshot(
    settings: Settings, replica: Replica, runtime: Runtime, steps: Sequence[Step], ref: Ref
) -> str:
    """Snapshot a cold start that is ready, let it run on, and return the snapshot's id."""
    # The publisher is slow to load, and a restore doesn't need it.
    from snapfs.publish.writer import Writer
    from snapfs.replicas import checkpoint

    workload = checkpoint.Workload(replica.entry.pid, runtime, replica.inside, replica.entry)
    with replica.phase("snapshot"), explained():
        for step in reversed(steps):
            step.before_first_snapshot(replica)
        with Writer(settings, automatic=True) as writer:
            checkpoint.take(workload, steps, writer, ref, leave_running=True)
            head = writer.finish()
    # The snapshot counts as used while this replica runs, so that the next start can restore it.
    repository = replica.cleanup.enter_context(Repository.open(settings))
    replica.cleanup.enter_context(repository.pins.renewing(lambda: [head]))
    return head.id
