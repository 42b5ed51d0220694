"""Where a plain process's files go into a checkpoint, and come back in a restore.

docs/files.md has the rules. The modules that do the work are imported only when they are needed,
so that a snapshot that carries nothing starts no slower.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

from snapfs.restore import parallel, registry
from snapfs.restore.description import LazyFile
from snapfs.restore.dump import Dump
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step
from snapfs.restore.steps.files import lazy, needed, places

if TYPE_CHECKING:
    from snapfs.restore.steps.files.own import OwnFiles

# Mounts a folder of the replica's snapshot at a path, for as long as the block runs.
MountTree = Callable[[Replica, bytes, str], AbstractContextManager[None]]


class FilesStep(Step):
    def __init__(self, exclude: Sequence[str], mount_tree: MountTree) -> None:
        self._exclude, self._mount_tree = exclude, mount_tree
        self._served: list[str] = []
        self._to_copy: list[LazyFile] = []
        self._mounting: Future[None] | None = None
        self._own: OwnFiles | None = None

    def begin(self, replica: Replica) -> None:
        """Compare this worker's files. That follows the pre-restore hook, which may bring some."""
        if not replica.plan.is_restore:
            return
        if process := replica.description.process:
            needed.check(process.mapped or ())
        if not (files := replica.description.files):
            return
        lacking = lazy.lacking(files.lazy)
        self._served = [file.path for file in lacking if not file.is_writable]
        self._to_copy = [file for file in lacking if file.is_writable]
        if files.on_host or files.own_folders or files.sockets:
            from snapfs.restore.steps.files.own import OwnFiles

            self._own = own = OwnFiles(replica, files)
            replica.cleanup.callback(lambda: own.close(has_run=bool(replica.entry.pid)))
        if self._served:
            # Loading FUSE uses the CPU and staging waits for the store, so neither slows the other.
            os.mkdir(path := lazy.mountpoint(replica.folder))
            mount = self._mount_tree(replica, lazy.TREE, path)
            stack = replica.cleanup.enter_context(ExitStack())
            self._mounting = parallel.background("files", lambda: stack.enter_context(mount))
            replica.cleanup.callback(self._mounting.exception)

    def staged(self, replica: Replica) -> None:
        files = replica.description.files
        if not (files and (self._own or self._mounting or self._to_copy)):
            return
        from snapfs.restore.steps.files import edits, folders

        with replica.phase("files"):
            moved = {file.path: lazy.copy(replica, file) for file in self._to_copy}
            if self._mounting:
                self._mounting.result()
            with registry.turn(replica.entry):
                if self._own:
                    self._own.put_back()
                    moved |= self._own.moved
                mount = lazy.mountpoint(replica.folder)
                lent = folders.lend(replica, files, self._served, mount) if self._served else []
            moved |= {p: mount + p for p in self._served if not places.is_below(p, lent)}
            appended = self._own.appended if self._own else ()
            edits.apply(replica.images, moved=moved, appended=appended)

    def started(self, replica: Replica) -> None:
        if self._own:
            self._own.close(has_run=True)

    def stopped(self, entry: RegistryEntry) -> None:
        if os.path.isdir(copies := lazy.copies(entry.folder)):
            registry.remove_folder(copies)
        if entry.notes.temporary or entry.notes.mountpoints:
            from snapfs.restore.steps.files import folders, leftovers

            leftovers.mark(entry.notes.temporary if entry.pid else ())
            folders.remove_mountpoints(entry)

    def describe(self, dump: Dump) -> None:
        if dump.description.runtime != "criu":
            return
        from snapfs.restore.steps.files import saving

        saving.save(dump, self._exclude)
        if dump.entry and (files := dump.description.files):
            dump.entry.notes.temporary = [file.path for file in files.own if file.is_temporary]
