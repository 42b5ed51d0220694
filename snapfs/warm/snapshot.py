"""A cold start's snapshot: a checkpoint whose original carries on as the first replica.

Only a hook that fails ends the workload. If anything else does, it runs on without a snapshot.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

from snapfs import records
from snapfs.errors import NotFoundError, SnapfsError
from snapfs.format.ref import Ref
from snapfs.maintenance.verify import Verification
from snapfs.replicas import parts
from snapfs.replicas.checkpoint import checkpoint
from snapfs.restore.dump import Dump
from snapfs.restore.linux.processes import Process
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step
from snapfs.restore.steps.hooks import HookError
from snapfs.restore.steps.hooks.step import HookStep, warn_if_unheard
from snapfs.restore.steps.hooks.workload import Hooks
from snapfs.settings import Settings
from snapfs.store import writable_store_of
from snapfs.warm import names
from snapfs.warm.find import Found, code_note
from snapfs.warm.fingerprint import loaded
from snapfs.warm.fingerprint.code import Code, identify
from snapfs.warm.recipe import Recipe

log = logging.getLogger(__name__)


def take(
    settings: Settings, replica: Replica, recipe: Recipe, found: Found, code: Callable[[], set[str]]
) -> None:
    """Snapshot a workload that is ready, and make a replica of it. `code` lists what it loaded."""
    hooks = _FirstHooks(settings, replica)
    problem = found.unstorable
    if not problem:
        usual = [hooks if isinstance(step, HookStep) else step for step in parts.steps(settings)]
        steps = [_Fingerprint(settings, replica, recipe, found, code), *usual]
        try:
            _store(settings, replica, recipe, found, steps)
        except SnapfsError as error:
            problem = str(error)
    if hooks.failure:
        raise hooks.failure
    if problem:
        log.warning("no snapshot was stored: %s", problem)
    if left := hooks.unreached():
        with hooks.connect(left) as own:
            own.before_snapshot()
            hooks.carry_on(own)
    warn_if_unheard(replica, hooks.was_heard)


def _store(
    settings: Settings, replica: Replica, recipe: Recipe, found: Found, steps: list[Step]
) -> None:
    if found.damaged:
        _mark_damage(settings, recipe.ref._replace(id=found.damaged))
    ref = names.for_key(recipe.ref, found.key) if found.rootfs else recipe.ref
    done = checkpoint(settings, ref, container=replica.id, leave_running=True, steps=steps)
    replica.record["notes"]["stored"] = done["id"]
    replica.save()
    try:
        with closing(writable_store_of(settings)) as store:
            if found.rootfs:
                names.take(store, recipe.ref, found.key, found.rootfs)
            else:
                names.follow(store, recipe.ref, found.key)
    except SnapfsError as error:
        log.warning("the snapshot is stored as %s, but not under its other ref: %s", ref, error)


def _mark_damage(settings: Settings, old: Ref) -> None:
    """Or the new snapshot would share the damaged chunks, and no start would ever restore."""
    with (
        suppress(NotFoundError),
        closing(writable_store_of(settings)) as store,
        ThreadPoolExecutor(records.CONNECTIONS) as pool,
    ):
        Verification(store, pool, old).run(quick=False)


class _FirstHooks(HookStep):
    def __init__(self, settings: Settings, replica: Replica) -> None:
        super().__init__(settings.hooks, settings.hook_deadline)
        self._replica = replica
        self._has_carried_on = self.was_heard = False
        self._daemons: set[int] = set()
        self.failure: HookError | None = None
        # Tells `app.ready()` that snapfs is here, however long the store and the host's hook take.
        self._attending = super().connect(replica.processes())

    def connect(self, processes: Iterable[Process]) -> Hooks:
        self._attending.close()
        return super().connect(processes)

    def unreached(self) -> list[Process]:
        """Return the processes that the checkpoint didn't tell which replica they belong to."""
        everyone = self._replica.processes()
        return [one for one in everyone if one.host in self._daemons or not self._has_carried_on]

    def before_dump(self, dump: Dump) -> None:
        # In this order, so that a child that is forked in between doesn't pass for a daemon.
        self._daemons = {process.host for process in self._replica.processes()}
        self._daemons -= {process.host for process in dump.processes()}
        with self._noting_failure():
            super().before_dump(dump)

    def stored(self, dump: Dump) -> None:
        with self._noting_failure():
            super().stored(dump)

    def carry_on(self, hooks: Hooks) -> None:
        self._has_carried_on = True
        if self.failure:
            self._replica.fail(str(self.failure))  # While it is paused: no request may reach it.
            return
        with self._noting_failure():
            hooks.after_restore(self._replica.id, self._replica.plan.env)
        self.was_heard |= bool(hooks)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except HookError as error:
            self.failure = error
            raise


class _Fingerprint(Step):
    def __init__(
        self,
        settings: Settings,
        replica: Replica,
        recipe: Recipe,
        found: Found,
        code: Callable[[], set[str]],
    ) -> None:
        self._settings, self._replica, self._ref = settings, replica, recipe.ref
        self._found, self._code = found, code

    def describe(self, dump: Dump) -> None:
        if self._replica.signalled:  # Every replica would get that signal, or be shutting down.
            raise SnapfsError("the workload was sent a signal before its snapshot.")
        found, began = self._found, time.time_ns()
        listing = Code(code_note(self._settings, found.key)).listing(self._code())
        loaded.check_unchanged(listing, began)  # Hashing takes a while.
        dump.trees[names.LISTING] = folder = os.path.join(dump.folder, os.fsdecode(names.LISTING))
        os.mkdir(folder)
        with open(
            os.path.join(os.fsencode(folder), names.LISTING_FILE), "w", encoding="ascii"
        ) as file:
            file.write(json.dumps(listing))
        made = names.Fingerprint(key=found.key, code=identify(listing))
        if found.rootfs:
            made["rootfs"] = found.rootfs
        if found.origin:
            made["origin"] = found.origin
        dump.description["fingerprint"] = made

    def stored(self, dump: Dump) -> None:
        if not self._found.rootfs:
            with closing(writable_store_of(self._settings)) as store:
                names.make_room(store, self._ref, self._found.key)
