"""The files that a process on the host holds open in the cgroups of its first replica.

A Go program keeps its CPU quota open. That cgroup is gone by the time of a restore, so the file is
replaced with the same one in the new replica's cgroup.
"""

import os
import re
import stat

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import FdTypes, RegFileEntry
from snapfs.restore.criu.protobuf import Change
from snapfs.restore.linux import cgroups
from snapfs.restore.replica import Replica

_OF_A_REPLICA = rb"/snapfs-[0-9a-f]{12}(?:/workload)?(?:/([^/]+))?$"
_ROOT = os.fsencode(cgroups.ROOT) + b"/"


def reopen(replica: Replica, files: list[images.OpenFile]) -> list[images.OpenFile]:
    """Edit the staged images, whose open files are `files`, and return the new list."""
    if not any(map(_match, files)):
        return files
    folders = [*(replica.limits.folders if replica.limits else ()), *cgroups.of_process("self")]

    def reopened(file: images.OpenFile) -> images.OpenFile:
        if not (found := _match(file)):
            return file
        paths = (os.path.join(os.fsencode(at), found[1] or b"").rstrip(b"/") for at in folders)
        is_folder = stat.S_ISDIR(file.details.number(RegFileEntry.MODE))
        # Without a limit the file may be missing, and an empty one means no limit too.
        path = next(filter(os.path.exists, paths), b"/" if is_folder else b"/dev/null")
        changes: dict[int, Change] = dict.fromkeys((RegFileEntry.SIZE, RegFileEntry.MODE))
        return file.edited(changes | {RegFileEntry.NAME: path, RegFileEntry.POS: 0})

    files = list(map(reopened, files))
    images.write_files(replica.images, files)
    return files


def _match(file: images.OpenFile) -> "re.Match[bytes] | None":
    path = (file.type == FdTypes.REG and file.path) or b""
    return re.search(_OF_A_REPLICA, path) if path.startswith(_ROOT) else None
