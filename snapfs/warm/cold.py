"""What `run` and `serve` add to a cold start: the fingerprint, and the refs beside the snapshot.

The supervisor itself waits until the workload is ready, and takes the snapshot. `FingerprintStep`
watches which files the workload opens until then, so that the snapshot can list its code.
"""

import json
import logging
import os
import time
from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError, SnapfsError
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.reader import Reader, Snapshot
from snapfs.replicas import main
from snapfs.replicas.messages import Launch
from snapfs.repository import Repository
from snapfs.restore import registry
from snapfs.restore.criu import program as criu
from snapfs.restore.description import Files, Fingerprint
from snapfs.restore.dump import Dump
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step
from snapfs.settings import Settings
from snapfs.warm import fit, names, variables
from snapfs.warm.find import Found, own_folders
from snapfs.warm.fingerprint import loaded, opens
from snapfs.warm.fingerprint.code import Code, Listing, identify
from snapfs.warm.fingerprint.volumes import Volumes

log = logging.getLogger(__name__)


class ColdLaunch(Launch, kw_only=True):
    ref: Ref
    found: Found


def supervise(request: ColdLaunch, fds: list[int]) -> None:
    main.supervise(request, fds, [FingerprintStep(request.settings, request.ref, request.found)])


class FingerprintStep(Step):
    _replica: Replica

    def __init__(self, settings: Settings, ref: Ref, found: Found) -> None:
        self._settings, self._ref, self._found = settings, ref, found
        self._unstorable = found.unstorable
        self._since = 0  # When the workload started, in nanoseconds.
        self._opens: int | None = None  # The fanotify queue of a workload on the host.
        self._volumes: Volumes | None = None

    def begin(self, replica: Replica) -> None:
        self._replica, self._since = replica, time.time_ns()
        if self._found.rootfs:
            if sources := [volume.source for volume in replica.plan.volumes]:
                self._volumes = Volumes(sources, own_folders(self._settings))
        elif not self._unstorable:
            try:
                self._opens = opens.create()
                for path in opens.watch(self._opens, replica.guard):
                    log.warning("the mount at %s doesn't answer. Check its server.", path)
            except OSError as error:
                self._unstorable = (
                    f"fanotify can't show which code the workload loads ({error.strerror})."
                )

    def before_first_snapshot(self, replica: Replica) -> None:
        if self._unstorable:
            raise SnapfsError(self._unstorable)
        if self._found.damaged:
            from snapfs.warm import damage  # It is slow to load, and damage is rare.

            damage.mark(self._settings, self._ref._replace(id=self._found.damaged))

    def describe(self, dump: Dump) -> None:
        """Add the fingerprint, and the list of the code that was loaded, to the snapshot."""
        if self._replica.signalled:  # Every replica would get that signal, or be shutting down.
            raise SnapfsError("the workload was sent a signal before its snapshot.")
        found, began = self._found, time.time_ns()
        code = Code(fit.digest_cache(self._settings, found.key), self._search_path())
        listing = code.listing(self._loaded_code())
        loaded.check_unchanged(listing, began)  # A file may have changed while they were hashed.
        dump.trees[names.LISTING] = folder = os.path.join(dump.folder, os.fsdecode(names.LISTING))
        os.mkdir(folder)
        path = os.path.join(folder, os.fsdecode(names.LISTING_FILE))
        with open(path, "w", encoding="ascii") as file:
            file.write(json.dumps(listing))
        files = dump.description.files or Files()
        carried = {file.path for file in files.lazy} | {file.path for file in files.own}
        plan = self._replica.plan
        inherited = variables.digests(plan.inherited_env, {*plan.env, *plan.start_env})
        dump.description.fingerprint = Fingerprint(
            key=found.key,
            code=identify(listing),
            rootfs=found.rootfs,
            origin=found.origin,
            carried=_leading_to(carried, listing),
            variables=None if found.rootfs else inherited,
            failures=dict(found.failures.get(fit.system_of(dump.description), {})),
        )

    def stored(self, dump: Dump) -> None:
        """Before the ref moves, tag the snapshots that other kinds of worker still need."""
        with (
            Repository.open(self._settings, writable=True) as repository,
            Reader(self._settings) as reader,
        ):

            def is_for_others(head: Head) -> bool:
                with suppress(CorruptError, NotFoundError):
                    return head.id != self._found.damaged and fit.is_for_others(
                        self._settings, Snapshot(reader, head), dump.description
                    )
                return False

            names.keep_for_others(repository.refs, self._ref, self._found.key, is_for_others)
            if not self._found.rootfs:
                names.make_room(repository.refs, self._ref, self._found.key)

    def after_warm_up(self, replica: Replica) -> None:
        if self._opens is not None:
            os.close(self._opens)
        if self._volumes:
            self._volumes.close()
        if replica.entry.notes.stored and (first := replica.plan.first_snapshot):
            try:
                self._move_other_ref()
            except SnapfsError as error:
                log.warning(
                    "the snapshot is stored as %s, but not under its other ref: %s",
                    first.ref,
                    error,
                )

    def _move_other_ref(self) -> None:
        """Point the second of the snapshot's two refs at it.

        A container's snapshot is stored under its key's tag, so the user's ref moves here. A
        process's snapshot is stored under the user's ref, so its key's tag moves here, if any.
        """
        with Repository.open(self._settings, writable=True) as repository:
            if self._found.rootfs:
                names.promote(repository.refs, self._ref, self._found.key, self._found.rootfs)
            else:
                names.update_key_tag(repository.refs, self._ref, self._found.key)

    def _loaded_code(self) -> set[str]:
        """Return the files whose change makes a snapshot of this workload stale."""
        replica = self._replica
        pids, command = [one.host for one in replica.processes()], replica.plan.command or ()
        if self._found.rootfs:
            return self._volumes.code(pids, command, self._since) if self._volumes else set()
        assert self._opens is not None
        opened = opens.drain(self._opens, replica.guard)
        # CRIU runs inside too, and it and its action script may lie elsewhere on another worker.
        ours = criu.find(), os.path.join(self._settings.state, registry.CHECKPOINTS)
        prefixes = tuple(f"{os.path.realpath(path)}/" for path in ours)
        read = {path for path in opened.read if not f"{path}/".startswith(prefixes)}
        opened = opened._replace(read=read)
        workdir = replica.plan.workdir or "."
        return loaded.of_processes(pids, command, opened, self._since, self._search_path(), workdir)

    def _search_path(self) -> str | None:
        return self._replica.plan.inherited_env.get("PATH")


def _leading_to(files: set[str], listing: Listing) -> list[str]:
    """Return the paths in a listing that are these files, or links to them."""
    if not files:
        return []
    from snapfs.publish.files import inode_of  # The publisher is slow to load.

    identities = {inode_of(path) for path in files} - {None}
    return [path for path in listing if path in files or inode_of(path) in identities]
