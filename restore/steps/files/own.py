"""Putting a workload's own small files and its logs back on the host, without overwriting any.

Every conflict is found before the first file is made.
"""

import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial

from snapfs.restore import registry
from snapfs.restore.criu import staging
from snapfs.restore.description import Database, Files, LogFile, OwnFile
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import syscalls
from snapfs.restore.replica import Replica
from snapfs.restore.steps.files import content, folders, lazy, leftovers

_WAY_OUT = "Move that file away, or take the snapshot again."
# A database rebuilds these side files from the others, so they hold nothing that could be lost.
_INDEXES = ("-shm", "-lock", "/lock.mdb")


class OwnFiles:
    def __init__(self, replica: Replica, files: Files) -> None:
        self._replica, self._files = replica, files
        # Each file stays open until the workload has it open, so other starts find it in use.
        self._held = ExitStack()
        self._undo = ExitStack()
        self._actions: list[Callable[[], object]] = []
        self.appended: list[str] = []  # The logs whose writes must go to their ends.
        self.moved: dict[str, str] = {}  # The files that CRIU must open at another path.
        for file in files.on_host:
            if file.digest and not os.path.lexists(file.path):
                replica.source.open(_stored(file)).prefetch(0, file.size, "demand")

    def put_back(self) -> None:
        """Make the files, or raise if something is in the way. It must be this replica's turn."""
        for database in self._files.databases:
            self._check_database(database)
        for file in self._files.own:
            self._plan(file)
        for log in self._files.logs:
            self._plan_log(log)
        for path in self._files.sockets:
            _check_socket(path)
        try:
            for path in self._files.own_folders:
                self._make_folder(path)
            for action in self._actions:
                action()
        except OSError as error:
            raise RestoreError(
                f"can't put the workload's {error.filename or 'files'} back: {error.strerror}. "
                "Make room for it on this worker, or take the snapshot again."
            ) from error

    def close(self, *, has_run: bool) -> None:
        """If the workload has not run, take away what was made for it."""
        self._held.close()
        if has_run:
            self._undo.pop_all()
        else:
            with registry.turn(self._replica.entry):
                self._undo.close()

    @cached_property
    def _private_to_others(self) -> set[str]:
        """The paths at which another replica has a private copy. It adds none during our turn."""
        others = registry.others(self._replica.entry)
        return {path for other in others for path in other.notes.private}

    def _open(self, path: str) -> int | None:
        try:
            return self._held.enter_context(content.opened(path))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise RestoreError(f"{path} is in the way ({error.strerror}). {_WAY_OUT}") from None

    def _check_database(self, database: Database) -> None:
        path, way_out = database.path, "Take the snapshot again, with the database closed."
        try:
            with content.opened(path) as fd:
                if content.is_in_use(fd):
                    raise RestoreError(
                        f"the database {path} is in use, so its side files can't be put back. "
                        "Stop what uses it, or close it in a before_snapshot hook. If the workload "
                        "only reads it, give it to --exclude."
                    )
                if content.stamp(os.fstat(fd)) != database.stamp and (
                    content.digest(fd) != database.digest
                ):
                    raise RestoreError(
                        f"the database {path} has changed since the snapshot. {way_out}"
                    )
        except FileNotFoundError:
            if all(file.path != path for file in self._files.own):
                raise RestoreError(
                    f"the database {path} is missing, and the snapshot holds only its side files. "
                    "Put the same database on this worker, or take the snapshot again."
                ) from None

    def _plan(self, file: OwnFile) -> None:
        path = file.path
        if stat.S_ISFIFO(file.mode):  # Opening a FIFO would wake a writer that waits for a reader.
            if not os.path.lexists(path):
                self._actions.append(partial(self._make_fifo, file))
            elif not stat.S_ISFIFO(os.stat(path).st_mode):
                raise RestoreError(f"{path} was the workload's FIFO, and is none here. {_WAY_OUT}")
            return
        fd = self._open(path)
        # If another replica has a private copy, it must never find this one's file at that name.
        is_covered = file.is_temporary and path in self._private_to_others
        if fd is None:
            action = partial(self._keep_private, has_name=False) if is_covered else self._put_back
            self._actions.append(partial(action, file))
            return
        status = os.fstat(fd)
        has_same_owner = stat.S_ISREG(status.st_mode) and status.st_uid == file.owner[0]
        may_be_a_replicas = file.is_temporary and has_same_owner and status.st_mode == file.mode
        if may_be_a_replicas and (is_covered or content.is_in_use(fd)):
            self._actions.append(partial(self._keep_private, file, has_name=True))
        elif stat.S_ISREG(status.st_mode) and (
            status.st_size == file.size and content.digest(fd) == file.digest
        ):
            self._note_temporary(file)
        elif may_be_a_replicas and leftovers.is_leftover(fd):
            self._actions += [partial(leftovers.set_aside, path), partial(self._put_back, file)]
        elif file.database and has_same_owner and path.endswith(_INDEXES):
            self._actions += [partial(os.unlink, path), partial(self._put_back, file)]
        else:
            shared = "" if file.database or file.is_temporary else f" {lazy.IF_REPLICAS_WRITE}"
            raise RestoreError(
                f"{path} differs from the file that the workload had there, and a restore "
                f"overwrites nothing. {_WAY_OUT}{shared}"
            )

    def _plan_log(self, log: LogFile) -> None:
        path, appends = log.path, log.appends in ("as opened", "always")
        if not os.path.exists(path):
            self._actions.append(partial(self._start_log, log))
            appends |= log.digest is None and log.size > 0
        elif not os.path.isfile(path):  # Such as a link to /dev/null.
            appends = True
        elif log.appends != "as opened":
            with content.opened(path) as fd:
                size = os.fstat(fd).st_size
                if log.appends == "grown":
                    is_log = content.digest(fd, log.size) == log.digest and content.is_text(fd)
                else:
                    is_log = size == log.size or content.is_text(fd)
                if not is_log:
                    raise RestoreError(
                        f"{path} has changed since the snapshot, and not as a log does. {_WAY_OUT}"
                    )
                appends |= size != log.size or (log.appends == "shared" and content.is_in_use(fd))
        if appends:
            self.appended.append(path)

    def _put_back(self, file: OwnFile) -> None:
        self._make_folder(os.path.dirname(file.path))
        self._create(file.path, file)
        self._undo.callback(_remove_unused, file.path)
        os.utime(file.path, ns=(file.mtime_ns, file.mtime_ns), follow_symlinks=False)
        self._note_temporary(file)

    def _start_log(self, log: LogFile) -> None:
        self._make_folder(os.path.dirname(log.path))
        try:
            self._create(log.path, log)
        except FileExistsError:  # Another program has just started the same log.
            self.appended.append(log.path)

    def _keep_private(self, file: OwnFile, *, has_name: bool) -> None:
        """Give the replica a copy of its own, since another replica is using that name."""
        replica = self._replica
        os.makedirs(os.path.dirname(copy := lazy.copies(replica.folder) + file.path), exist_ok=True)
        self._create(copy, file)
        if has_name:
            replica.inside.call(partial(syscalls.mount, copy, file.path, flags=syscalls.MS_BIND))
        else:
            self.moved[file.path] = copy
        replica.entry.notes.private.append(file.path)
        replica.save()

    def _make_fifo(self, file: OwnFile) -> None:
        self._make_folder(os.path.dirname(file.path))
        os.mkfifo(file.path, 0o600)
        os.chown(file.path, *file.owner)
        os.chmod(file.path, stat.S_IMODE(file.mode))

    def _make_folder(self, path: str) -> None:
        self._undo.callback(folders.remove_empty, folders.make(self._files, path))

    def _create(self, path: str, file: OwnFile | LogFile) -> None:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if file.digest:
                staging.copy(self._replica.source.open(_stored(file)), fd)
            os.fchown(fd, *file.owner)
            os.fchmod(fd, stat.S_IMODE(file.mode))
            self._open(path)
        except BaseException:
            os.unlink(path)
            raise
        finally:
            os.close(fd)  # A program can't be run while it is open for writing.

    def _note_temporary(self, file: OwnFile) -> None:
        if file.is_temporary:
            self._replica.entry.notes.temporary.append(file.path)


def _stored(file: OwnFile | LogFile) -> bytes:
    return f"own/{file.digest}".encode()


def _check_socket(path: str) -> None:
    """Refuse to let CRIU bind a socket where that would remove another kind of file."""
    with suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise RestoreError(f"{path} was the workload's socket, and is none here. {_WAY_OUT}")


def _remove_unused(path: str) -> None:
    with suppress(FileNotFoundError), content.opened(path) as fd:
        if not content.is_in_use(fd):  # A replica that started meanwhile may have taken it over.
            os.unlink(path)
