"""The paths on the host that a plain process's dump refers to."""

import os
import re

from snapfs.restore.criu import images
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError


def used_paths(dump: Dump) -> set[str]:
    """Return the paths of the workload's open files and Unix sockets."""
    paths = (file.path for file in images.files(dump.images))
    return {os.path.normpath(os.fsdecode(path)) for path in paths if path is not None}


def refuse_foreign_proc_files(dump: Dump, paths: set[str]) -> None:
    """Refuse a dump that has an open file in the /proc folder of a process outside its tree.

    CRIU would dump such a file, but no replica could reopen it.
    """
    own = {1, *images.tree(dump.images).pids}
    for path in paths:
        found = re.match(r"/proc/(\d+)(/|$)", path)
        # If that process has ended, CRIU creates a placeholder for it at the restore.
        if found and int(found[1]) not in own and os.path.exists(f"/proc/{dump.pid}/root{path}"):
            raise RestoreError(
                f"the workload has {path} open, and that process is not part of the snapshot. "
                "Have it close that file first."
            )
