"""A step takes part in starts and checkpoints, whatever the runtime: host checks, hooks, the GPU.

Steps nest like `with` blocks, so those that undo or finish something run in the reverse order of
the list. An exception ends the start or the checkpoint with its text. One instance serves one
replica, with its first snapshot, or one checkpoint.
"""

from snapfs.restore.dump import Dump
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica


class Step:
    # The supervisor calls these, for restores and cold starts alike.

    def check(self, replica: Replica) -> None:
        """Refuse a `replica.description` that can't run here. No memory has been read yet."""

    def begin(self, replica: Replica) -> None:
        """Prepare, before the runtime runs. Start slow work here and wait for it in `started`."""

    def staged(self, replica: Replica) -> None:
        """Edit CRIU's images in `replica.images`, before CRIU reads them. Only for a restore."""

    def started(self, replica: Replica) -> None:
        """Finish the start, in reverse order. The workload runs, and the fill has not begun."""

    def admit(self, replica: Replica) -> None:
        """Let clients reach the workload, now that every step's `started` has passed."""

    def stopped(self, entry: RegistryEntry) -> None:
        """Clean up once the processes are gone, in reverse order, after a failed start too.

        After a crash, `snapfs stop` calls this on a new instance. A failure is only logged.
        """

    # The supervisor calls these in a cold start that is to take a first snapshot.

    def before_first_snapshot(self, replica: Replica) -> None:
        """Prepare, in reverse order, now that the workload is ready.

        If this raises, the workload runs on without a snapshot.
        """

    def after_warm_up(self, replica: Replica) -> None:
        """Finish, whether or not the workload became ready and its snapshot was stored."""

    # The process that takes a checkpoint calls these. If it is killed, nothing more is called, so
    # a step that pauses the workload needs its own way to let it run on.

    def before_dump(self, dump: Dump) -> None:
        """Bring the running workload into a state that can be dumped."""

    def describe(self, dump: Dump) -> None:
        """Add to `dump.description`, in reverse order. The workload is dumped and frozen."""

    def stored(self, dump: Dump) -> None:
        """`dump.snapshot` is in the store. In reverse order. Unless this raises, the ref moves."""

    def resume(self, dump: Dump) -> None:
        """Undo `before_dump`, in reverse order, even if it failed half-way."""

    def finish(self, dump: Dump) -> None:
        """Clean up, in reverse order, after any `before_dump`. A failure leaves no `snapshot`."""
