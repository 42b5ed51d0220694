"""Mapped files that a replica reads from its snapshot, because this worker lacks them.

They are served by a mount that only replicas see, and CRIU maps them from there. Nothing is put at
their own paths on the host, where another program could take it for the real file.
"""

import logging
import os
import stat
from collections.abc import Sequence

from snapfs.restore.criu import staging
from snapfs.restore.description import LazyFile
from snapfs.restore.errors import RestoreError
from snapfs.restore.replica import Replica
from snapfs.restore.steps.files import content, places

log = logging.getLogger(__name__)

TREE = b"files"  # The snapshot's folder that holds each file under its whole path.
IF_REPLICAS_WRITE = "If replicas may go on from what others wrote there, give it to --exclude."


def mountpoint(replica_folder: str) -> str:
    return os.path.join(os.path.realpath(replica_folder), "files")


def copies(replica_folder: str) -> str:
    """Return the folder that holds the replica's private copies, each under its whole path."""
    return os.path.join(os.path.realpath(replica_folder), "copies")


def lacking(files: Sequence[LazyFile]) -> list[LazyFile]:
    """Return the files of which this worker has no copy that the replica can use."""
    return [file for file in files if not _has_copy(file)]


def copy(replica: Replica, file: LazyFile) -> str:
    """Give the replica its own copy of a file that it may write to, and return that copy's path."""
    log.warning(
        "this worker lacks %s, which the workload maps for writing. The replica gets a copy of "
        "its own, and what it writes there ends with it. To have it served lazily, map it "
        "read-only.",
        file.path,
    )
    os.makedirs(os.path.dirname(path := copies(replica.folder) + file.path), exist_ok=True)
    with open(path, "xb") as target:
        staging.copy(replica.source.open(TREE + os.fsencode(file.path)), target.fileno())
        os.fchmod(target.fileno(), stat.S_IMODE(file.mode))
    return path


def _has_copy(file: LazyFile) -> bool:
    if places.is_whiteout(file.path):  # Another replica has deleted the snapshot's file.
        return False
    try:
        with content.opened(file.path) as fd:
            status = os.fstat(fd)
            if content.stamp(status) == file.stamp:
                return True
            if stat.S_ISREG(status.st_mode) and status.st_size == file.size:
                if file.digest is None:
                    # A sample can't prove that two files are equal, so the replica gets the
                    # snapshot's bytes, unless its writes belong in the worker's file.
                    if content.sample(fd, file.size) == file.sample:
                        return file.is_writable
                elif content.digest(fd) == file.digest:
                    return file.is_writable or status.st_mode == file.mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    if file.is_own:  # Two builds of one kernel need not have the same bytes.
        return False
    way_out = "Take the snapshot again, or move that file away to restore with the snapshot's copy."
    raise RestoreError(
        f"{file.path} has changed since the snapshot, in which the workload maps it. "
        + (f"{way_out} {IF_REPLICAS_WRITE}" if file.is_writable else way_out)
    )
