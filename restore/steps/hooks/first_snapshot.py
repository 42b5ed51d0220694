"""The hooks of a cold start that takes a first snapshot, and then runs on as a replica.

After an ordinary checkpoint, the original gets `resume`. This one gets `after_restore`, as every
later replica will, and it gets that even if no snapshot could be stored. A hook that fails ends it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from snapfs.restore.dump import Dump
from snapfs.restore.linux.processes import Process
from snapfs.restore.replica import Replica
from snapfs.restore.steps.hooks import HookError
from snapfs.restore.steps.hooks.step import HookStep
from snapfs.restore.steps.hooks.workload import Hooks


class FirstSnapshotHookStep(HookStep):
    _replica: Replica
    _attending: Hooks | None = None  # Set once the workload is ready.
    _daemons: frozenset[int] = frozenset()
    _failure: HookError | None = None
    _has_carried_on = False
    _was_heard = False

    def before_first_snapshot(self, replica: Replica) -> None:
        self._replica = replica
        # An open connection keeps `app.ready()` waiting, however long the store and the host's
        # hook take before the dump.
        with self._ending_on_failure():
            self._attending = super().connect(replica.processes())

    def connect(self, processes: Iterable[Process]) -> Hooks:
        if self._attending is not None:
            self._attending.close()
        return super().connect(processes)

    def before_dump(self, dump: Dump) -> None:
        # The order keeps a child that is forked between the two listings from counting as a daemon.
        everyone = frozenset(process.host for process in self._replica.processes())
        self._daemons = everyone - {process.host for process in dump.processes()}
        with self._ending_on_failure():
            super().before_dump(dump)

    def stored(self, dump: Dump) -> None:
        with self._ending_on_failure():
            super().stored(dump)

    def carry_on(self, hooks: Hooks) -> None:
        """Run the `after_restore` hooks. `HookStep.resume` calls this after the dump."""
        self._has_carried_on = True
        if self._failure is None:
            with self._ending_on_failure():
                hooks.after_restore(self._replica.id, self._replica.plan.env)
            self._was_heard |= bool(hooks)

    def after_warm_up(self, replica: Replica) -> None:
        """Run the hooks of the processes that the checkpoint didn't reach."""
        if self._attending is None or replica.entry.reason:
            return
        left = replica.processes()
        if self._has_carried_on:
            left = [process for process in left if process.host in self._daemons]
        if left:
            with self.connect(left) as hooks:
                hooks.before_snapshot()
                self.carry_on(hooks)
        self.warn_if_unheard(replica, self._was_heard)

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """End the replica as soon as a hook fails, so that a paused one never gets a request."""
        try:
            yield
        except HookError as error:
            self._failure = error
            self._replica.fail(str(error))
            raise
