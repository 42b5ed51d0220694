"""Taking a checkpoint: prepare the workload, dump it, store the dump, and only then let it end.

The runtime holds the workload while the snapshot is uploaded. Whatever fails before the ref has
moved, this process's own death included, the workload runs on.
"""

import fcntl
import logging
import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from snapfs.errors import NotFoundError, SnapfsError, UsageError
from snapfs.format import keys
from snapfs.format.ref import Ref
from snapfs.publish import tree
from snapfs.publish.writer import Writer
from snapfs.replicas import parts, roster
from snapfs.replicas.failures import explained, require_root
from snapfs.restore import control, records
from snapfs.restore.dump import Dump
from snapfs.restore.linux import deadlines, processes
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.records import Record
from snapfs.restore.runtime import Runtime
from snapfs.restore.step import Step
from snapfs.results import Progress, Published
from snapfs.settings import Settings
from snapfs.telemetry import trace

log = logging.getLogger(__name__)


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
        record, engine, pid = _find(settings, pid, container, runtime)
        # Before the workload is touched: a store that can't be used shouldn't cost it a pause.
        writer = stack.enter_context(Writer(settings, progress))
        if record:
            control.ask(record, "fill")
        dump = Dump(
            str(ref),
            pid,
            folder=stack.enter_context(_scratch(settings.state)),
            logs=os.path.join(settings.state, "logs"),
            inside=stack.enter_context(closing(Namespaces(record["guard"][0] if record else None))),
            record=record,
            container=None if record else container,
            leave_running=leave_running,
        )
        dump.description["runtime"] = engine.name
        os.mkdir(dump.images, 0o700)
        with dump.cleanup:
            done = _take(dump, engine, steps or parts.steps(settings), writer, ref)
        if record and not leave_running and pid == record["pid"]:
            roster.stop(settings, record, grace=0)
        return done


def _find(
    settings: Settings, pid: int | None, container: str | None, runtime: str | None
) -> tuple[Record | None, Runtime, int]:
    record: Record | None
    if container is not None:
        try:
            record = roster.find(settings, container)
        except NotFoundError:
            engine = parts.runtime(runtime or "runc", settings)
            return None, engine, engine.find(container)
        if record["state"] in ("exited", "failed"):
            raise SnapfsError(f"replica {record['replica']} has ended. `snapfs logs` may say why.")
        return record, parts.runtime(record["runtime"], settings), record["pid"]
    assert pid is not None
    if pid <= 0 or processes.started(pid) is None:
        raise NotFoundError(f"there is no process {pid}. Check the pid with `ps`.")
    if any(process.host == os.getpid() for process in processes.tree(pid)):
        raise UsageError(
            f"snapfs itself runs below process {pid}, and would be frozen with it. "
            "Take the checkpoint from another shell."
        )
    record = roster.around(settings, pid)
    if record and record["runtime"] != "criu":
        return record, parts.runtime(record["runtime"], settings), record["pid"]
    return record, parts.runtime("criu", settings), pid


def _take(
    dump: Dump, runtime: Runtime, steps: Sequence[Step], writer: Writer, ref: Ref
) -> Published:
    done = None
    with ExitStack() as finishing, ExitStack() as resuming:
        for step in steps:
            finishing.callback(step.finish, dump)
            resuming.push(partial(_resume, step, dump))
            with trace.span("phase", "prepare", step=type(step).__name__):
                step.before_dump(dump)
        with runtime.dump(dump):
            dumped = [processes.identify(process.host) for process in dump.processes()]
            for step in steps:
                step.describe(dump)
            if dump.hold_for_upload:
                done = _store(dump, steps, writer, ref)
        if dump.leave_running:
            resuming.close()
        else:
            resuming.pop_all()
            _end_survivors(dumped)
        return done or _store(dump, steps, writer, ref)


def _end_survivors(dumped: list[processes.Identity]) -> None:
    """A CRIU that is killed during the upload lets them go, hooks run and GPU state locked."""
    for pid, _ in filter(processes.still_runs, dumped):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _resume(step: Step, dump: Dump, failure: type[BaseException] | None, *_: object) -> None:
    try:
        step.resume(dump)
    except Exception as error:
        if failure is None:
            raise
        log.warning("while letting the workload run on: %s", error)  # The first cause is raised.


def _store(dump: Dump, steps: Sequence[Step], writer: Writer, ref: Ref) -> Published:
    trees, total = {}, 0
    for name, source in dump.trees.items():
        trees[name] = source
        if isinstance(source, str):
            scan = tree.Scan(source)
            trees[name], total = tree.private(scan), total + scan.bytes
    if all(isinstance(source, str) for source in dump.trees.values()):
        writer.total = total
    tree.add_tree(writer, tree.merge(trees))
    head = writer.finish(dump.description)
    # A dump's id is new, so this replaces nothing. From here on a step can use it.
    writer.store.put(keys.SNAPSHOTS + head.id, [head.sealed], mutable=True)
    dump.snapshot = head.id
    try:
        for step in reversed(steps):
            step.stored(dump)
        done = writer.commit(ref)
    except BaseException:
        dump.snapshot = None
        raise
    done["uploaded_bytes"] += len(head.sealed)
    return done


@contextmanager
def _scratch(state: str) -> Iterator[str]:
    """Give a private folder, and remove those of killed checkpoints: they hold no lock.

    No lock is waited for, since its holder may be stopped.
    """
    parent = records.private_folder(state, records.CHECKPOINTS)
    with suppress(BlockingIOError), _locked(parent):
        for other in (os.path.join(parent, name) for name in os.listdir(parent)):
            with suppress(OSError), _locked(other):
                shutil.rmtree(other)
    with ExitStack() as stack:
        while True:
            os.mkdir(folder := os.path.join(parent, os.urandom(6).hex()), 0o700)
            # Until it is locked, another checkpoint may take it for a killed one's.
            with suppress(BlockingIOError, FileNotFoundError):
                stack.enter_context(_locked(folder))
                if os.path.isdir(folder):
                    break
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)
