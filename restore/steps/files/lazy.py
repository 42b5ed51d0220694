"""Mapped files that a replica reads from its snapshot, because this worker lacks them.

They are served by a mount that only replicas see, and CRIU maps them from there. Nothing is put at
their own paths on the host, where another program could take it for the real file.
"""

import os
import stat
from collections.abc import Sequence

from snapfs.restore.description import LazyFile
from snapfs.restore.errors import RestoreError
from snapfs.restore.steps.files import content

TREE = b"files"  # The snapshot's folder that holds each file under its whole path.


def mountpoint(replica_folder: str) -> str:
    return os.path.join(os.path.realpath(replica_folder), "files")


def to_serve(files: Sequence[LazyFile]) -> list[str]:
    """Return the files of which this worker has no copy that is known to be the same."""
    return [file.path for file in files if not _has_copy(file)]


def _has_copy(file: LazyFile) -> bool:
    try:
        with content.opened(file.path) as fd:
            status = os.fstat(fd)
            if content.stamp(status) == file.stamp:
                return True
            if stat.S_ISREG(status.st_mode) and status.st_size == file.size:
                if file.digest is None:
                    # A sample can't prove that two files are equal, so the replica gets the
                    # snapshot's bytes.
                    if content.sample(fd, file.size) == file.sample:
                        return False
                elif content.digest(fd) == file.digest:
                    return status.st_mode == file.mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    if file.is_own:  # Two builds of one kernel need not have the same bytes.
        return False
    raise RestoreError(
        f"{file.path} has changed since the snapshot, in which the workload maps it. Take the "
        "snapshot again, or move that file away to restore with the snapshot's copy."
    )
