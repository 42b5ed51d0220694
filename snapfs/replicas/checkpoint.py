"""Taking a checkpoint: prepare the workload, dump it, store the dump, and only then let it end.

A workload that is to end stays frozen until its snapshot is uploaded. Whatever fails before the ref
has moved, this process's own death included, the workload runs on. A workload that is to run on
waits only for the dump, and for a local copy of any of its files that the snapshot needs.
"""

import fcntl
import logging
import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from snapfs.format import description
from snapfs.format.ref import Ref
from snapfs.gpu.errors import EndedError
from snapfs.publish import tree
from snapfs.publish.exposure import refuse_keys, warn_if_exposed
from snapfs.publish.spool import spool
from snapfs.publish.writer import Writer
from snapfs.restore import registry
from snapfs.restore.dump import Dump
from snapfs.restore.linux import processes
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.runtime import Runtime
from snapfs.restore.step import Step
from snapfs.restore.steps.files import lazy
from snapfs.results import Published
from snapfs.telemetry import trace

log = logging.getLogger(__name__)


class Workload(NamedTuple):
    pid: int  # Of its first process, on the host.
    runtime: Runtime
    inside: Namespaces  # A replica's namespaces, or else this process's own.
    entry: RegistryEntry | None  # Set if it is a replica. All of its memory must be in place.
    container: str | None = None  # Set if it is a container that snapfs didn't start.


def take(
    workload: Workload, steps: Sequence[Step], writer: Writer, ref: Ref, *, leave_running: bool
) -> Published:
    state, done = writer.repository.settings.state, None
    with _scratch(state) as folder:
        dump = Dump(
            str(ref),
            workload.pid,
            folder=folder,
            logs=os.path.join(state, "logs"),
            inside=workload.inside,
            entry=workload.entry,
            container=workload.container,
            leave_running=leave_running,
        )
        dump.description.runtime = workload.runtime.name
        dump.description.pipes = workload.entry.notes.pipes if workload.entry else []
        os.mkdir(dump.images, 0o700)
        with dump.cleanup, ExitStack() as finishing, ExitStack() as resuming:
            for step in steps:
                finishing.callback(step.finish, dump)
                resuming.push(partial(_resume, step, dump))
                with trace.span("phase", "prepare", step=type(step).__name__):
                    step.before_dump(dump)

            with workload.runtime.dump(dump):  # The workload is frozen within this block.
                dumped = [processes.identify(process.host) for process in dump.processes()]
                for step in reversed(steps):
                    step.describe(dump)
                if dump.hold_for_upload and not (leave_running and _copy_aside(dump)):
                    done = _store(dump, steps, writer, ref)

            if leave_running:
                resuming.close()
            else:
                resuming.pop_all()
                _end_survivors(dumped)
            # If the workload wasn't held for the upload, that happens now, while it runs on.
            return done or _store(dump, steps, writer, ref)


def _copy_aside(dump: Dump) -> bool:
    """Copy the files that the workload could change, and say whether there was room for that."""
    with trace.span("phase", "copy files"):
        for name, source in dump.trees.items():
            if not isinstance(source, str):  # The folders are the dump's own.
                dump.trees[name], is_copied = spool(source, dump.folder)
                if not is_copied:
                    log.warning(
                        "the workload stays frozen during the upload, because %s has no room for "
                        "a copy of its files.",
                        os.path.dirname(dump.folder),
                    )
                    return False
    return True


def _end_survivors(dumped: list[processes.Identity]) -> None:
    """Kill the dumped processes that still run, as they do if CRIU was killed during the upload.

    They can't carry on: their hooks have prepared them for a snapshot, and their GPU is locked.
    """
    for pid, _ in filter(processes.still_runs, dumped):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _resume(step: Step, dump: Dump, _: object, failure: BaseException | None, *__: object) -> None:
    try:
        step.resume(dump)
    except EndedError:  # This matters more than whatever made the checkpoint fail.
        if isinstance(failure, Exception):
            log.warning("%s", failure)
        raise
    except Exception as error:
        if failure is None:
            raise
        log.warning("while letting the workload run on: %s", error)  # The first cause is raised.


def _store(dump: Dump, steps: Sequence[Step], writer: Writer, ref: Ref) -> Published:
    refuse_keys(writer.repository.settings, *_searchable(dump))
    trees, total = {}, 0
    for name, source in dump.trees.items():
        trees[name] = source
        if isinstance(source, str):
            scan = tree.Scan(source)
            trees[name], total = tree.private(scan), total + scan.bytes
    if dump.files:
        trees[lazy.TREE] = tree.private(tree.of_files(dump.files))
        total += sum(status.st_size for _, status in dump.files.values())
    if all(isinstance(source, str) for source in dump.trees.values()):
        writer.total = total
    tree.add_tree(writer, tree.merge(trees))
    head = writer.finish(description.to_json(dump.description))
    # A dump's id is new, so this replaces nothing. From here on a step can use it.
    head_bytes = writer.repository.records.write_head(head)
    dump.snapshot = head.id
    try:
        warn_if_exposed(writer.repository, *_searchable(dump))
        for step in reversed(steps):
            step.stored(dump)
        done = writer.commit(ref)
    except BaseException:
        dump.snapshot = None
        raise
    done["uploaded_bytes"] += head_bytes
    return done


def _searchable(dump: Dump) -> tuple[list[str], Sequence[str]]:
    """Return the dump's folders and its container's variables, where a secret may lie."""
    folders = [source for source in dump.trees.values() if isinstance(source, str)]
    container = dump.description.container
    variables = container.spec.get("process", {}).get("env", ()) if container else ()
    return folders, variables


@contextmanager
def _scratch(state: str) -> Iterator[str]:
    """Yield a private folder, and remove the folders that killed checkpoints have left.

    A folder is locked while it is in use. This never waits for a lock, whose holder may be stopped.
    """
    parent = registry.private_folder(state, registry.CHECKPOINTS)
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
