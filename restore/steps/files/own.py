"""Putting a workload's own small files and its logs back on the host, without overwriting any.

Every conflict is found before the first file is made.
"""

import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from snapfs.restore.criu import staging
from snapfs.restore.description import Database, Files, LogFile, OwnFile
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import syscalls
from snapfs.restore.replica import Replica
from snapfs.restore.steps.files import content, folders, leftovers

_WAY_OUT = "Move that file away, or take the snapshot again."
# A database rebuilds these side files from the others, so they hold nothing that could be lost.
_INDEXES = ("-shm", "-lock", "/lock.mdb")


class OwnFiles:
    def __init__(self, replica: Replica, files: Files) -> None:
        """Look at what this worker has at each path, and raise if something is in the way."""
        self._replica, self._files = replica, files
        # Each file stays open until the workload has it open, so other starts find it in use.
        self._held = ExitStack()
        self._undo = ExitStack()
        self._actions: list[Callable[[], object]] = []
        self.appended: list[str] = []  # The logs whose writes must go to their ends.
        try:
            for database in files.databases:
                self._check_database(database)
            for file in files.own:
                self._plan(file)
            for log in files.logs:
                self._plan_log(log)
            for path in files.sockets:
                _check_socket(path)
        except BaseException:
            self._held.close()
            raise

    def put_back(self) -> None:
        for file in self._files.on_host:
            if file.digest and not os.path.lexists(file.path):
                self._replica.source.open(_stored(file)).prefetch(0, file.size, "demand")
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
        if not has_run:
            self._undo.close()
        self._undo.pop_all()
        self._held.close()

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
                        "Stop what uses it, or close it in a before_snapshot hook."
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
        if (fd := self._open(path)) is None:
            self._actions.append(partial(self._put_back, file))
            return
        status = os.fstat(fd)
        is_alike = stat.S_ISREG(status.st_mode) and status.st_uid == file.owner[0]
        is_twin = file.is_temporary and is_alike and status.st_mode == file.mode
        if is_twin and content.is_in_use(fd):
            self._actions.append(partial(self._keep_private, file))
        elif stat.S_ISREG(status.st_mode) and (
            status.st_size == file.size and content.digest(fd) == file.digest
        ):
            self._note_temporary(file)
        elif is_twin and leftovers.is_leftover(fd):
            self._actions += [partial(leftovers.set_aside, path), partial(self._put_back, file)]
        elif file.database and is_alike and path.endswith(_INDEXES):
            self._actions += [partial(os.unlink, path), partial(self._put_back, file)]
        else:
            raise RestoreError(
                f"{path} differs from the file that the workload had there, and a restore "
                f"overwrites nothing. {_WAY_OUT}"
            )

    def _plan_log(self, log: LogFile) -> None:
        if os.path.exists(log.path) and not os.path.isfile(log.path):  # Such as /dev/null.
            self.appended.append(log.path)
        elif (fd := self._open(log.path)) is None:
            self._actions.append(partial(self._start_log, log))
            if log.digest is None:
                self.appended.append(log.path)
        elif log.is_certain:
            self.appended.append(log.path)
        elif os.fstat(fd).st_size != log.size or content.is_in_use(fd):
            if not content.is_text(fd):  # Its writer may go back to fill in a header.
                raise RestoreError(
                    f"{log.path} has changed since the snapshot, and is no log. {_WAY_OUT}"
                )
            self.appended.append(log.path)

    def _put_back(self, file: OwnFile) -> None:
        self._make_folder(os.path.dirname(file.path))
        try:
            self._create(file.path, file)
        except FileExistsError:
            if not file.is_temporary or not os.path.isfile(file.path):
                raise
            self._keep_private(file)  # A replica that is starting beside this one has made it.
            return
        self._undo.callback(_remove, file.path)
        os.utime(file.path, ns=(file.mtime_ns, file.mtime_ns), follow_symlinks=False)
        self._note_temporary(file)

    def _start_log(self, log: LogFile) -> None:
        self._make_folder(os.path.dirname(log.path))
        try:
            self._create(log.path, log)
        except FileExistsError:
            self.appended.append(log.path)

    def _keep_private(self, file: OwnFile) -> None:
        """Give the replica a copy of its own, since another one is using the file on the host."""
        copy = os.path.join(self._replica.work, f"own-{self._files.own.index(file)}")
        self._create(copy, file)
        self._replica.inside.call(partial(syscalls.mount, copy, file.path, flags=syscalls.MS_BIND))

    def _make_fifo(self, file: OwnFile) -> None:
        self._make_folder(os.path.dirname(file.path))
        os.mkfifo(file.path, 0o600)
        self._undo.callback(_remove, file.path)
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
            _remove(path)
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


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
