"""Where hooks run in a checkpoint and in a restore. docs/hooks.md gives the order of events."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from snapfs.restore.dump import Dump
from snapfs.restore.linux.processes import Process, tree
from snapfs.restore.records import Record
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

    def begin(self, replica: Replica) -> None:
        if not replica.restoring:
            return
        self._on_host("pre-restore", _state(replica.record))
        # A workload with hooks holds its own clients, and its hooks may need its other servers.
        has_hooks = replica.description.get("hooks", {}).get("processes")
        if self._commands.get("post-restore") and not has_hooks:
            replica.on_staged.append(partial(_hold_clients, replica))

    def started(self, replica: Replica) -> None:
        if not replica.restoring:
            return
        with replica.phase("hooks"), self.connect(replica.processes()) as hooks:
            hooks.after_restore(replica.id, replica.plan.env, hold="post-restore" in self._commands)
            self._on_host("post-restore", _state(replica.record))
            hooks.admit()
            warn_if_unheard(replica, bool(hooks))

    def stopped(self, record: Record) -> None:
        self._on_host("post-stop", _state(record) | {"exit_status": record["status"]})

    def before_dump(self, dump: Dump) -> None:
        self._on_host("pre-checkpoint", _dump_state(dump))
        unreachable.refuse(process.host for process in dump.processes())
        self._paused = self.connect(dump.processes())
        self._paused.before_snapshot()

    def describe(self, dump: Dump) -> None:
        if self._paused:
            dump.description["hooks"] = {"processes": len(self._paused)}

    def resume(self, dump: Dump) -> None:
        if self._paused is not None:
            self.carry_on(self._paused)

    def connect(self, processes: Iterable[Process]) -> Hooks:
        return Hooks([process.host for process in processes], self._deadline)

    def carry_on(self, hooks: Hooks) -> None:
        """Tell the original that it runs on."""
        hooks.resume()

    def stored(self, dump: Dump) -> None:
        self._on_host("post-checkpoint", _dump_state(dump))

    def finish(self, dump: Dump) -> None:
        if self._paused is not None:
            self._paused.close()

    def _on_host(self, event: str, state: Mapping[str, object]) -> None:
        if self._commands.get(event):
            from snapfs.restore.steps.hooks.host import HostHooks

            HostHooks(self._commands, self._deadline).run(event, state)


def warn_if_unheard(replica: Replica, was_heard: bool) -> None:
    if replica.plan.env and not was_heard:
        log.warning(
            "--env had no effect: a running workload gets new values only through snapfs.app. "
            "`run --setup-env` gives them from the start, and stores them."
        )


def _hold_clients(replica: Replica) -> None:
    from snapfs.restore.steps.hooks import gate

    def let_in() -> None:
        # One that has lost its parent meanwhile is now the guard's.
        everyone = *replica.processes(), *tree(replica.guard.pid)
        gate.reopen({process.host for process in everyone})

    gate.close(replica.images)
    replica.on_admitted.append(let_in)


def _state(record: Record) -> dict[str, object]:
    return {
        "id": record["replica"],
        "replica": record["replica"],
        "pid": record["pid"],
        "bundle": record["folder"],
        "ref": record["ref"],
        "snapshot": record["snapshot"],
        "runtime": record["runtime"],
        "restored": record["restored"],
    }


def _dump_state(dump: Dump) -> dict[str, object]:
    outsider = {"id": dump.container, "replica": None, "bundle": dump.folder}
    state = _state(dump.record) if dump.record else outsider
    return {**state, "pid": dump.pid, "ref": dump.ref, "snapshot": dump.snapshot}
