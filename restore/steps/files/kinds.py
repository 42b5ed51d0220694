"""Telling logs, temporary files and a database's side files from a workload's other files.

Nothing marks a file as one of these, so each is judged by its name, its content and its use.
"""

import os
import re
import stat
from collections.abc import Iterable, Mapping

from snapfs.restore.description import Appending
from snapfs.restore.steps.files import content, places
from snapfs.restore.steps.files.uses import Descriptor, FileUse

# SQLite, DuckDB and LMDB keep these files beside a database.
_SIDE_FILE = re.compile(r"(.+)(-wal|-shm|-journal|-lock|\.wal)|(.*/)lock\.mdb")
_LOG_NAME = re.compile(r"(?i)([/._-]log([._-][\d_-]+)?(\.txt)?|\.out|\.err)$")
# A program rewrites such a file from its start.
_STATE_NAME = re.compile(r"(?i)\.(json|ya?ml|toml|ini|xml|pid|lock|lck|state|status)$")
_TEMPORARY_NAME = re.compile(r"/tmp\w{8}(\.\w+)?$")  # As Python's `tempfile` makes them anywhere.
_LOG_FOLDER = re.compile(r"(?i)/logs?/")


def database_of(use: FileUse, used: Mapping[str, FileUse]) -> FileUse | None:
    """Return the open database whose side file this is, if there is one."""
    side = _SIDE_FILE.fullmatch(use.path)
    return used.get(side[1] or f"{side[3]}data.mdb") if side else None


def is_temporary(use: FileUse, folders: Iterable[str], own_folders: Iterable[str]) -> bool:
    """Tell whether a file is as mkstemp(3) makes them, or lies in a folder from mkdtemp(3).

    `folders` are the workload's TMPDIRs, and `own_folders` the private ones that it has made there.
    """
    is_private = stat.S_IMODE(use.status.st_mode) == 0o600
    if is_private and "/hsperfdata_" in use.path:  # A JVM locks it only against other JVMs.
        return True
    if use.is_locked or _LOG_NAME.search(use.path) or _is_only_appended_to(use):
        return False  # Such a file is there for other processes too.
    is_apart = places.is_in_temporary_folder(use.path, folders) or _TEMPORARY_NAME.search(use.path)
    return bool(is_private and is_apart) or places.is_below(use.path, own_folders)


def appending(use: FileUse) -> Appending | None:
    """Return when a replica's writes may be sent to a file's end, or None if it is no log."""
    writers, size = _writers(use), use.status.st_size
    has_log_name = bool(_LOG_NAME.search(use.path))
    if use.is_mapped or not use.descriptors:
        return None
    if not writers:  # It may follow a log, as `tail -f` does. A file that it hasn't read is input.
        is_read = all(reader.position == size for reader in use.descriptors)
        return "as opened" if has_log_name and is_read else None
    if all(writer.appends and writer.only_writes for writer in writers):
        return "as opened"
    with content.opened(use.link) as fd:
        ends_a_line = size > 0 and os.pread(fd, 1, size - 1) == b"\n"
        if not content.is_text(fd) or _STATE_NAME.search(use.path):
            return None
    only_writes = all(writer.only_writes for writer in writers)
    if all(writer.appends for writer in writers):
        return "always"
    if _is_named_like_a_log(use):
        return "always" if size or (only_writes and has_log_name) else "shared"
    if any(writer.position != size for writer in writers):
        return None
    if only_writes:  # An empty file may become anything, even an archive with a header to fill in.
        return "always" if ends_a_line else "shared"
    return "grown" if ends_a_line else None


def may_start_empty(log: FileUse) -> bool:
    """Tell whether neither the workload nor a reader of a log needs its earlier content."""
    with content.opened(log.link) as fd:
        return _is_named_like_a_log(log) and _is_never_read(log) and content.is_text(fd)


def _is_named_like_a_log(use: FileUse) -> bool:
    in_log_folder = _is_never_read(use) and _LOG_FOLDER.search(use.path)
    return bool(_LOG_NAME.search(use.path) or in_log_folder)


def _is_never_read(use: FileUse) -> bool:
    return all(descriptor.only_writes for descriptor in use.descriptors)


def _writers(use: FileUse) -> list[Descriptor]:
    return [descriptor for descriptor in use.descriptors if descriptor.writes]


def _is_only_appended_to(use: FileUse) -> bool:
    return any(writer.appends and writer.only_writes for writer in _writers(use))
