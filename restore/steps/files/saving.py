"""Deciding which of a frozen workload's files its snapshot carries, and adding them to the dump."""

import fcntl
import logging
import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from snapfs.restore.criu import images
from snapfs.restore.description import (
    Appending,
    Database,
    Files,
    HostFolder,
    LazyFile,
    LogFile,
    MappedFile,
    OwnFile,
)
from snapfs.restore.dump import Dump
from snapfs.restore.linux import processes, syscalls
from snapfs.restore.steps.files import content, edits, kinds, lazy, places, uses
from snapfs.restore.steps.files.uses import FileUse

log = logging.getLogger(__name__)

# The workload's own files are copied while it is frozen, and again before each replica runs.
MAX_OWN_FILE, MAX_OWN_TOTAL = 64 << 20, 256 << 20
# This fits the largest models that one worker runs, and keeps a mapped data set out of the store.
MAX_LAZY_TOTAL = 512 << 30
# Each file takes a row in the description, which every start reads.
MAX_FILES = 10_000


def save(dump: Dump, exclude: Sequence[str]) -> None:
    """Fill in the dump's description, and add the content of the files that it carries."""
    assert dump.description.process
    saver = _Saver(dump, exclude)
    saver.save()
    dump.description.files, dump.description.process.mapped = saver.files, saver.needed


class _Saver:
    def __init__(self, dump: Dump, exclude: Sequence[str]) -> None:
        self._dump = dump
        self._exclude = list(map(os.path.realpath, exclude))
        self._pids = [process.host for process in dump.processes()]
        self._root = f"/proc/{dump.pid}/root"
        self._started = processes.wall_time_ns(processes.started(dump.pid) or 0)
        self._temporary = uses.temporary_folders(self._pids)
        # A replica's own files are older than its processes.
        earlier = (dump.entry and dump.entry.description.files) or Files()
        self._inherited = {file.path for file in earlier.on_host}
        self._inherited |= {file.path for file in earlier.lazy if file.is_own}
        self._inherited |= {folder.path for folder in earlier.folders if folder.is_own}
        self._earlier_folders = {folder.path: folder for folder in earlier.folders}
        self._folders: set[str] = set()
        self._databases: set[str] = set()
        self._deleted: set[str] = set()
        self._own_bytes = self._lazy_bytes = 0
        self._over_limit: list[str] = []
        self.files = Files(keeps_streams=bool(dump.entry))
        self.needed: list[MappedFile] = []

    def save(self) -> None:
        found = uses.find(self._pids, with_streams=self.files.keeps_streams)
        self._use_original_paths(found.files)
        # Opening a file would break the workload's lease on it, so such a file is left alone.
        used = {
            use.path: use
            for use in found.files
            if not (places.is_virtual(use.path) or use.is_leased)
        }
        databases = {path: kinds.database_of(use, used) for path, use in used.items()}
        self._databases = {database.path for database in databases.values() if database}
        self._deleted = found.deleted
        carried = set()
        # If a limit is reached, the largest files are the ones that stay out.
        for use in sorted(used.values(), key=lambda use: use.status.st_size):
            database = databases[use.path]
            if any(one and places.is_below(one.path, self._exclude) for one in (use, database)):
                continue
            if self._carry(use, database):
                carried.add(use.path)
                self._folders.update(places.ancestors(use.path))
        for path in sorted(used.keys() - carried):
            self._note_needed(used[path])
        dumped = images.files(self._dump.images)
        self.files.sockets = sorted(set(uses.bound_sockets(dumped)))
        # A workload that has made a socket or a nameless file in a folder will make more there.
        nameless = (p for p in found.deleted if places.is_in_temporary_folder(p, self._temporary))
        homes = {*self.files.own_folders, *map(os.path.dirname, (*self.files.sockets, *nameless))}
        homes |= {*self._temporary, *filter(self._own_folder, uses.watched_paths(dumped))}
        left_out = (*self._exclude, *places.VIRTUAL)
        self.files.own_folders = sorted(
            p for p in homes - {"/"} if not places.is_below(p, left_out)
        )
        self._note_folders()
        if self._over_limit:
            more = f" and {len(self._over_limit) - 1} more files" * (len(self._over_limit) > 1)
            log.warning(
                "the snapshot leaves out %s%s, so each worker needs a copy. Its limits are %d MiB "
                "for a file that the workload writes, %d MiB for all of those, %d GiB for mapped "
                "files, and %d files. Give the path to --exclude to silence this.",
                *(self._over_limit[-1], more, MAX_OWN_FILE >> 20, MAX_OWN_TOTAL >> 20),
                *(MAX_LAZY_TOTAL >> 30, MAX_FILES),
            )

    def _use_original_paths(self, found: Sequence[FileUse]) -> None:
        """Undo what a replica's start did to the paths of the files that only it sees."""
        if not self._dump.entry:
            return
        moved, folder = {}, self._dump.entry.folder
        for use, top in product(found, (lazy.mountpoint(folder), lazy.copies(folder))):
            if use.path.startswith(f"{top}/"):
                moved[use.path] = use.path.removeprefix(top)
                use.path = moved[use.path]
        edits.apply(self._dump.images, moved=moved)

    def _carry(self, use: FileUse, database: FileUse | None) -> bool:
        """Add a file or a folder to the snapshot, and say whether that was done."""
        is_own = self._is_own(use)
        if stat.S_ISDIR(use.status.st_mode):
            if is_own:
                self.files.own_folders.append(use.path)
            return is_own
        if stat.S_ISFIFO(use.status.st_mode):
            self.files.own.append(self._own_file(use, digest=""))
            return True
        appends = None if self._is_temporary(use) else kinds.appending(use)
        if places.is_installed(use.path) and not ((use.is_written and is_own) or appends):
            return False
        if database:
            return self._carry_side_file(use, database)
        if appends:
            return self._carry_log(use, is_own, appends)
        if self._is_data(use, is_own):
            return self._carry_lazily(use, is_own)
        # An empty file, such as one that is only locked, is the same on every worker.
        return (is_own or (use.is_written and not use.status.st_size)) and self._carry_own(use)

    def _is_own(self, use: FileUse) -> bool:
        return use.path in self._inherited or use.has_changed_since(self._started)

    def _is_data(self, use: FileUse, is_own: bool) -> bool:
        """Tell whether a file is one that the workload maps, and has so far only read."""
        if use.path in self._deleted:  # CRIU would put a deleted file of that name beside it.
            return False
        if is_own and self._is_temporary(use) and self._fits(use):  # The workload will remove it.
            return False
        if use.is_written:  # `numpy.memmap` opens a file for writing unless it is told not to.
            return use.is_mapped and not (is_own or use.is_locked or use.path in self._databases)
        return use.is_mapped or (is_own and use.status.st_size > MAX_OWN_FILE)

    def _carry_lazily(self, use: FileUse, is_own: bool) -> bool:
        size = use.status.st_size
        if not self._has_room(use, self._lazy_bytes + size <= MAX_LAZY_TOTAL):
            return False
        self._lazy_bytes += size
        with content.opened(use.link) as fd:
            is_hashed = self._lazy_bytes <= content.HASHED_BYTES
            self.files.lazy.append(
                LazyFile(
                    path=use.path,
                    size=size,
                    mode=use.status.st_mode,
                    stamp=content.stamp(use.status),
                    sample=content.sample(fd, size),
                    digest=content.digest(fd) if is_hashed else None,
                    is_own=is_own,
                    is_writable=use.is_written,
                )
            )
        self._dump.files[use.path] = self._lasting_path(use), use.status
        return True

    def _lasting_path(self, use: FileUse) -> str:
        """Return where the upload reads a file. The workload may have ended by then."""
        with suppress(OSError):
            if os.path.samestat(os.lstat(use.path), use.status):
                return use.path
        return self._root + os.readlink(use.link)

    def _carry_own(self, use: FileUse) -> bool:
        if not self._has_room(use, self._fits(use)):
            return False
        self.files.own.append(self._own_file(use, self._copy(use)))
        return True

    def _carry_side_file(self, use: FileUse, database: FileUse) -> bool:
        self._require_unchanged(database)
        if not self._carry_own(use):
            self._require_unchanged(use)  # A database reuses its log without changing its size.
            return False
        self.files.own[-1].database, self.files.own[-1].is_temporary = database.path, False
        return True

    def _require_unchanged(self, use: FileUse) -> None:
        if all(known.path != use.path for known in self.files.databases):
            with content.opened(use.link) as fd:
                marks = content.stamp(use.status), content.digest(fd)
            self.files.databases.append(Database(use.path, *marks))

    def _carry_log(self, use: FileUse, is_own: bool, appends: Appending) -> bool:
        """Note a log. Its content is copied if the workload may need it, or if it may be no log."""
        is_copied = is_own and use.is_written and self._fits(use) and not kinds.may_start_empty(use)
        if appends == "grown" and not is_copied:
            return False
        self.files.logs.append(
            LogFile(
                path=use.path,
                size=use.status.st_size,
                mode=use.status.st_mode,
                owner=(use.status.st_uid, use.status.st_gid),
                appends=appends,
                digest=self._copy(use) if is_copied else None,
            )
        )
        if appends == "always" and self._dump.leave_running:
            _make_append(use)
        return True

    def _own_file(self, use: FileUse, digest: str) -> OwnFile:
        return OwnFile(
            path=use.path,
            size=use.status.st_size,
            mode=use.status.st_mode,
            owner=(use.status.st_uid, use.status.st_gid),
            mtime_ns=use.status.st_mtime_ns,
            digest=digest,
            is_temporary=self._is_temporary(use),
        )

    def _copy(self, use: FileUse) -> str:
        """Copy a small file into the dump, and return its digest, which is its name there."""
        self._own_bytes += use.status.st_size
        folder = self._dump.trees.setdefault(b"own", os.path.join(self._dump.folder, "own"))
        os.makedirs(folder, 0o700, exist_ok=True)
        shutil.copyfile(use.link, draft := os.path.join(folder, "draft"))
        with content.opened(draft) as fd:
            digest = content.digest(fd)
        os.replace(draft, os.path.join(folder, digest))
        return digest

    def _fits(self, use: FileUse) -> bool:
        return use.status.st_size <= min(MAX_OWN_FILE, MAX_OWN_TOTAL - self._own_bytes)

    def _has_room(self, use: FileUse, fits: bool) -> bool:
        if fits and len(self.files.lazy) + len(self.files.own) < MAX_FILES:
            return True
        self._over_limit.append(use.path)
        return False

    def _is_temporary(self, use: FileUse) -> bool:
        folders = filter(self._is_from_mkdtemp, places.ancestors(use.path))
        return use.path not in self._databases and kinds.is_temporary(use, self._temporary, folders)

    def _is_from_mkdtemp(self, path: str) -> bool:
        if not places.is_in_temporary_folder(os.path.dirname(path), self._temporary):
            return False
        folder = self._own_folder(path)
        return folder is not None and stat.S_IMODE(folder.status.st_mode) == 0o700

    def _own_folder(self, path: str) -> FileUse | None:
        """Return the folder at a path, if the workload has made it."""
        with suppress(OSError):
            use = FileUse(path, link := self._root + path, os.stat(link))
            return use if self._is_own(use) and stat.S_ISDIR(use.status.st_mode) else None
        return None

    def _note_needed(self, use: FileUse) -> None:
        if not use.is_mapped or use.is_shared_memory or not stat.S_ISREG(use.status.st_mode):
            return
        with content.opened(use.link) as fd:
            if not content.is_elf(fd):
                size, mtime_ns = use.status.st_size, use.status.st_mtime_ns
                sample = content.sample(fd, size)
                self.needed.append(
                    MappedFile(path=use.path, size=size, mtime_ns=mtime_ns, sample=sample)
                )

    def _note_folders(self) -> None:
        for path in self.files.own_folders:
            self._folders.update(places.ancestors(f"{path}/"))
        for path in sorted(self._folders):
            if earlier := self._earlier_folders.get(path):  # The worker may lack it.
                self.files.folders.append(earlier)
                continue
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(self._root + path)
                owner = status.st_uid, status.st_gid
                self.files.folders.append(
                    HostFolder(
                        path,
                        stat.S_IMODE(status.st_mode),
                        owner,
                        is_own=bool(self._own_folder(path)),
                    )
                )


def _make_append(log: FileUse) -> None:
    """Make the original write at a log's end too, so that it overwrites no line of a replica's."""
    for writer in log.descriptors:
        if writer.writes and not writer.appends:
            with suppress(PermissionError):
                if (fd := syscalls.copy_fd(writer.pid, writer.number)) is not None:
                    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_APPEND)
                    os.close(fd)
