"""Where hooks run in a checkpoint and in a restore. docs/hooks.md gives the order of events."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from snapfs.restore.description import HookUse
from snapfs.restore.dump import Dump
from snapfs.restore.linux.processes import Process, tree
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step
from snapfs.restore.steps.hooks import unreachable
from snapfs.restore.steps.hooks.workload import Hooks

log = logging.getLogger(__name__)


class HookStep(Step):
    def __init__(self, commands: Mapping[str, Sequence[Sequence[str]]], deadline: float) -> None:
        """`commands` are the operator's, by event. `deadline` is for each hook, in seconds."""
        self._commands, self._deadline = commands, deadline
        self._paused: Hooks | None = None
        self._is_gate_closed = False

    def begin(self, replica: Replica) -> None:
        if replica.plan.is_restore:
            self.on_host("pre-restore", _state(replica.entry))

    def staged(self, replica: Replica) -> None:
        # A workload with hooks holds its own clients, and its hooks may need its other servers.
        has_hooks = replica.description.hooks and replica.description.hooks.processes
        if self._commands.get("post-restore") and not has_hooks:
            from snapfs.restore.steps.hooks import gate

            gate.close(replica.images)
            self._is_gate_closed = True

    def started(self, replica: Replica) -> None:
        if not replica.plan.is_restore:
            return
        with replica.phase("hooks"), self.connect(replica.processes()) as hooks:
            self.run_after_restore(replica, hooks, hold="post-restore" in self._commands)
            hooks.admit()

    def run_after_restore(self, replica: Replica, hooks: Hooks, *, hold: bool) -> None:
        hooks.after_restore(replica.id, replica.plan.env, hold=hold)
        self.on_host("post-restore", _state(replica.entry))
        self.warn_if_unheard(replica, bool(hooks))

    def admit(self, replica: Replica) -> None:
        if self._is_gate_closed:
            from snapfs.restore.steps.hooks import gate

            # A process that has lost its parent meanwhile is now the guard's child.
            everyone = *replica.processes(), *tree(replica.guard)
            gate.reopen({process.host for process in everyone})

    def stopped(self, entry: RegistryEntry) -> None:
        self.on_host("post-stop", _state(entry) | {"exit_status": entry.status})

    def before_dump(self, dump: Dump) -> None:
        self.on_host("pre-checkpoint", _dump_state(dump))
        unreachable.refuse(process.host for process in dump.processes())
        self._paused = self.connect(dump.processes())
        self._paused.before_snapshot()

    def describe(self, dump: Dump) -> None:
        if self._paused:
            dump.description.hooks = HookUse(processes=len(self._paused))

    def resume(self, dump: Dump) -> None:
        if self._paused is not None:
            self.carry_on(self._paused)

    def connect(self, processes: Iterable[Process]) -> Hooks:
        return Hooks([process.host for process in processes], self._deadline)

    def carry_on(self, hooks: Hooks) -> None:
        """Tell the original that it runs on."""
        hooks.resume()

    def stored(self, dump: Dump) -> None:
        self.on_host("post-checkpoint", _dump_state(dump))

    def finish(self, dump: Dump) -> None:
        if self._paused is not None:
            self._paused.close()

    def warn_if_unheard(self, replica: Replica, was_heard: bool) -> None:
        if replica.plan.env and not was_heard:
            log.warning(
                "--env had no effect: a running workload gets new values only through snapfs.app. "
                "`run --setup-env` gives them from the start, and stores them."
            )

    def on_host(self, event: str, state: Mapping[str, object]) -> None:
        if self._commands.get(event):
            from snapfs.restore.steps.hooks.host import HostHooks

            HostHooks(self._commands, self._deadline).run(event, state)


def _state(entry: RegistryEntry) -> dict[str, object]:
    return {
        "id": entry.replica,
        "replica": entry.replica,
        "pid": entry.pid,
        "bundle": entry.folder,
        "ref": entry.ref,
        "snapshot": entry.snapshot,
        "runtime": entry.runtime,
        "restored": entry.restored,
    }


def _dump_state(dump: Dump) -> dict[str, object]:
    outsider = {"id": dump.container, "replica": None, "bundle": dump.folder}
    state = _state(dump.entry) if dump.entry else outsider
    return {**state, "pid": dump.pid, "ref": dump.ref, "snapshot": dump.snapshot}
