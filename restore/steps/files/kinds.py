"""Telling logs, temporary files and a database's side files from a workload's other files.

Nothing marks a file as one of these, so each is judged by its name, its content and its use.
"""

import os
import re
import stat
from collections.abc import Iterable, Mapping

from snapfs.restore.steps.files import content, places
from snapfs.restore.steps.files.uses import Descriptor, FileUse

# SQLite, DuckDB and LMDB keep these files beside a database.
_SIDE_FILE = re.compile(r"(.+)(-wal|-shm|-journal|-lock|\.wal)|(.*/)lock\.mdb")
_LOG_NAME = re.compile(r"(?i)([/._-]log([._-][\d_-]+)?(\.txt)?|\.out|\.err)$")
_LOG_FOLDER = re.compile(r"(?i)/logs?/")


def database_of(use: FileUse, used: Mapping[str, FileUse]) -> FileUse | None:
    """Return the open database whose side file this is, if there is one."""
    side = _SIDE_FILE.fullmatch(use.path)
    return used.get(side[1] or f"{side[3]}data.mdb") if side else None


def is_temporary(use: FileUse, folders: Iterable[str]) -> bool:
    """Tell whether a file is as mkstemp(3) makes them, and of no interest to other processes."""
    is_private = stat.S_IMODE(use.status.st_mode) == 0o600
    if not (is_private and places.is_in_temporary_folder(use.path, folders)):
        return False
    if "/hsperfdata_" in use.path:  # A JVM locks its performance file only against other JVMs.
        return True
    return not (use.is_locked or _LOG_NAME.search(use.path) or _is_only_appended_to(use))


def is_log(use: FileUse) -> bool:
    """Tell whether the workload seems only to add text to the end of a file."""
    if use.is_mapped or not use.is_written:
        return False

    def adds(writer: Descriptor) -> bool:
        is_at_end = writer.position == use.status.st_size
        return writer.appends or (writer.only_writes and (is_at_end or is_named_like_a_log(use)))

    if not (_LOG_NAME.search(use.path) or all(map(adds, _writers(use)))):
        return False
    with content.opened(use.link) as fd:
        return content.is_text(fd)


def is_named_like_a_log(use: FileUse) -> bool:
    only_writes = all(writer.only_writes for writer in _writers(use))
    return bool(_LOG_NAME.search(use.path) or (only_writes and _LOG_FOLDER.search(use.path)))


def may_always_append(log: FileUse) -> bool:
    """Tell whether a log's writer is sure never to go back. An empty file may become anything."""
    if log.status.st_size == 0:
        return bool(_LOG_NAME.search(log.path)) and all(w.only_writes for w in _writers(log))
    with content.opened(log.link) as fd:
        return os.pread(fd, 1, log.status.st_size - 1) == b"\n" or is_named_like_a_log(log)


def _writers(use: FileUse) -> list[Descriptor]:
    return [descriptor for descriptor in use.descriptors if descriptor.writes]


def _is_only_appended_to(use: FileUse) -> bool:
    return any(writer.appends and writer.only_writes for writer in _writers(use))
