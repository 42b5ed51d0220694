"""Deciding which of a frozen workload's files its snapshot carries, and adding them to the dump."""

import logging
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import USK_EXTERN, FdTypes, UnixSkEntry
from snapfs.restore.description import (
    Database,
    Files,
    HostFolder,
    LazyFile,
    LogFile,
    MappedFile,
    OwnFile,
)
from snapfs.restore.dump import Dump
from snapfs.restore.steps.files import content, edits, lazy, places, uses
from snapfs.restore.steps.files.uses import FileUse

log = logging.getLogger(__name__)

# The workload's own files are copied while it is frozen, and again before each replica runs.
MAX_OWN_FILE, MAX_OWN_TOTAL = 64 << 20, 256 << 20
# This fits the largest models that one worker runs, and keeps a mapped data set out of the store.
MAX_LAZY_TOTAL = 512 << 30
# Each file takes a row in the description, which every start reads.
MAX_FILES = 10_000

# SQLite, DuckDB and LMDB keep these files beside a database.
_SIDE_FILE = re.compile(r"(.+)(-wal|-shm|-journal|-lock|\.wal)|(.*/)lock\.mdb")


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
        self._started = uses.started_ns(dump.pid)
        self._temporary = uses.temporary_folders(self._pids)
        # A replica's own files are older than its processes.
        earlier = (dump.entry and dump.entry.description.files) or Files()
        self._inherited = {file.path for file in earlier.on_host}
        self._inherited |= {file.path for file in earlier.lazy if file.is_own}
        self._inherited |= set(earlier.own_folders)
        self._earlier_folders = {folder.path: folder for folder in earlier.folders}
        self._folders: set[str] = set()
        self._own_bytes = self._lazy_bytes = 0
        self._over_limit: list[str] = []
        self.files = Files(keeps_streams=bool(dump.entry))
        self.needed: list[MappedFile] = []

    def save(self) -> None:
        found = uses.find(self._pids, with_streams=self.files.keeps_streams)
        self._use_original_paths(found.files)
        used = {use.path: use for use in found.files if not places.is_virtual(use.path)}
        wanted = [use for use in used.values() if not places.is_below(use.path, self._exclude)]
        carried = set()
        # If a limit is reached, the largest files are the ones that stay out.
        for use in sorted(wanted, key=lambda use: use.status.st_size):
            if self._carry(use, used, use.path in found.deleted):
                carried.add(use.path)
                self._folders.update(places.ancestors(use.path))
        for path in sorted(used.keys() - carried):
            self._note_needed(used[path])
        self.files.sockets = sorted(set(self._sockets()))
        # A workload that has made a socket or a nameless file in a folder will make more there.
        homes = {*self.files.sockets, *filter(self._is_in_temporary_folder, found.deleted)}
        for path in homes:
            if not places.is_below(path, (*self._exclude, *places.VIRTUAL)):
                self.files.own_folders.append(os.path.dirname(path))
        self.files.own_folders = sorted(set(self.files.own_folders) - {"/"})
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
        """Undo what a replica's start did to the paths of the files that it serves lazily."""
        if not self._dump.entry:
            return
        mount = lazy.mountpoint(self._dump.entry.folder)
        moved = {use.path: use for use in found if use.path.startswith(f"{mount}/")}
        for use in moved.values():
            use.path = use.path.removeprefix(mount)
        edits.apply(self._dump.images, moved={path: use.path for path, use in moved.items()})

    def _carry(self, use: FileUse, used: dict[str, FileUse], has_deleted_twin: bool) -> bool:
        is_own = use.path in self._inherited or use.has_changed_since(self._started)
        if stat.S_ISDIR(use.status.st_mode):
            if is_own:
                self.files.own_folders.append(use.path)
            return is_own
        if stat.S_ISFIFO(use.status.st_mode):
            self.files.own.append(self._own_file(use, digest=""))
            return True
        if places.is_installed(use.path) and not use.is_written:
            return False
        if (side := _SIDE_FILE.fullmatch(use.path)) and (
            database := used.get(side[1] or f"{side[3]}data.mdb")
        ):
            return self._carry_own(use, database)
        if use.is_written and not self._is_temporary(use) and _is_log(use):
            self._carry_log(use, is_own)
            return True
        if not use.is_written and (use.is_mapped or use.status.st_size > MAX_OWN_FILE):
            # CRIU couldn't put a deleted file of the same name beside it in a read-only mount.
            is_wanted = (use.is_mapped or is_own) and not has_deleted_twin
            return is_wanted and self._carry_lazily(use, is_own)
        # An empty file, such as one that is only locked, is the same on every worker.
        return (is_own or (use.is_written and not use.status.st_size)) and self._carry_own(use)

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

    def _carry_own(self, use: FileUse, database: FileUse | None = None) -> bool:
        if not self._has_room(use, self._fits(use)):
            return False
        file = self._own_file(use, self._copy(use))
        if database:
            file.database = database.path
            if all(known.path != database.path for known in self.files.databases):
                with content.opened(database.link) as fd:
                    marks = content.stamp(database.status), content.digest(fd)
                self.files.databases.append(Database(database.path, *marks))
        self.files.own.append(file)
        return True

    def _carry_log(self, use: FileUse, is_own: bool) -> None:
        """Note a log. If its name leaves doubt, it may be a result or a pid file, and is copied."""
        is_certain = places.is_named_like_a_log(use.path)
        is_copied = is_own and not is_certain and self._fits(use)
        self.files.logs.append(
            LogFile(
                path=use.path,
                size=use.status.st_size,
                mode=use.status.st_mode,
                owner=(use.status.st_uid, use.status.st_gid),
                is_certain=is_certain,
                digest=self._copy(use) if is_copied else None,
            )
        )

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
        return places.is_temporary(use.path, use.status.st_mode, self._temporary)

    def _is_in_temporary_folder(self, path: str) -> bool:
        return places.is_temporary(path, 0o600, self._temporary)

    def _note_needed(self, use: FileUse) -> None:
        if not use.is_mapped or use.is_written or not stat.S_ISREG(use.status.st_mode):
            return
        with content.opened(use.link) as fd:
            if os.pread(fd, 4, 0) != b"\x7fELF":
                size, mtime_ns = use.status.st_size, use.status.st_mtime_ns
                sample = content.sample(fd, size)
                self.needed.append(
                    MappedFile(path=use.path, size=size, mtime_ns=mtime_ns, sample=sample)
                )

    def _sockets(self) -> Iterator[str]:
        """Yield the paths at which CRIU will bind the workload's Unix sockets."""
        for file in images.files(self._dump.images):
            details = file.details
            if file.type != FdTypes.UNIXSK or not file.path:
                continue
            is_outside = details.number(UnixSkEntry.UFLAGS) & USK_EXTERN
            if not (is_outside or details.number(UnixSkEntry.DELETED)):
                path = os.path.join(details.text(UnixSkEntry.NAME_DIR), file.path)
                yield os.path.normpath(os.fsdecode(path))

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
                self.files.folders.append(HostFolder(path, stat.S_IMODE(status.st_mode), owner))


def _is_log(use: FileUse) -> bool:
    """Tell whether the workload only adds text to the end of a file."""
    writers = [descriptor for descriptor in use.descriptors if descriptor.writes]
    is_named = places.is_named_like_a_log(use.path)

    def adds(flags: int, position: int) -> bool:
        is_at_end = flags & os.O_ACCMODE == os.O_WRONLY and position == use.status.st_size
        return bool(flags & os.O_APPEND) or is_at_end

    if use.is_mapped or not (is_named or all(adds(*writer) for writer in writers)):
        return False
    with content.opened(use.link) as fd:
        return content.is_text(fd)
