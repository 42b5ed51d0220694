"""`snapfs checkpoint`: finding a workload from outside, and taking its checkpoint."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing

from snapfs.errors import NotFoundError, SnapfsError, UsageError
from snapfs.format.ref import Ref
from snapfs.publish.writer import Writer
from snapfs.replicas import components, control, lookup
from snapfs.replicas.checkpoint import Workload, take
from snapfs.replicas.failures import explained, require_root
from snapfs.replicas.stop import stop
from snapfs.restore.linux import deadlines, processes
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.runtime import Runtime
from snapfs.restore.step import Step
from snapfs.results import Progress, Published
from snapfs.settings import Settings


def checkpoint(
    settings: Settings,
    ref: Ref,
    *,
    pid: int | None = None,
    container: str | None = None,
    runtime: str | None = None,
    leave_running: bool = False,
    steps: Sequence[Step] | None = None,
    progress: Progress | None = None,
) -> Published:
    """Snapshot a process tree, a replica or a container. `steps` replace the usual ones."""
    require_root("a checkpoint")
    with explained(), ExitStack() as stack:
        deadlines.stall_seconds()  # A bad value is refused before the workload is touched.
        if container is not None:
            entry, its_runtime, pid = _find_container(settings, container, runtime or "runc", stack)
        else:
            assert pid is not None
            entry, its_runtime, pid = _find_process(settings, pid)
        # The writer comes first, so that a store that can't be used costs the workload no pause.
        with Writer(settings, progress) as writer:
            if entry:
                control.ask(entry, "fill")
            with closing(Namespaces(entry.guard[0] if entry and entry.guard else None)) as inside:
                workload = Workload(pid, its_runtime, inside, entry, None if entry else container)
                steps = steps or components.steps(settings)
                done = take(workload, steps, writer, ref, leave_running=leave_running)
            if entry and not leave_running and pid == entry.pid:
                stop(settings, entry, grace=0)
        return done


def _find_container(
    settings: Settings, name: str, runtime: str, stack: ExitStack
) -> tuple[RegistryEntry | None, Runtime, int]:
    try:
        entry = lookup.by_name(settings, name)
    except NotFoundError:
        foreign = components.runtime(settings, runtime)
        return None, foreign, foreign.find(name)
    entry = stack.enter_context(lookup.awake(settings, entry))
    if entry.has_ended:
        raise SnapfsError(f"replica {entry.replica} has ended. `snapfs logs` may say why.")
    return entry, components.runtime(settings, entry.runtime), entry.pid


def _find_process(settings: Settings, pid: int) -> tuple[RegistryEntry | None, Runtime, int]:
    if pid <= 0 or processes.started(pid) is None:
        raise NotFoundError(f"there is no process {pid}. Check the pid with `ps`.")
    if any(process.host == os.getpid() for process in processes.tree(pid)):
        raise UsageError(
            f"snapfs itself runs below process {pid}, and would be frozen with it. "
            "Take the checkpoint from another shell."
        )
    entry = lookup.by_process(settings, pid)
    if entry and entry.runtime != "criu":  # A container can only be dumped as a whole.
        return entry, components.runtime(settings, entry.runtime), entry.pid
    return entry, components.runtime(settings, "criu"), pid
