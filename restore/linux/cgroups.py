"""Removing a container's cgroups, which are all that outlives the replica's namespaces."""

import contextlib
import errno
import os
import re
import time

# A cgroup stays busy until the kernel has finished with its last process, which may have had
# gigabytes to unmap.
BUSY_SECONDS = 30.0


def candidates(name: str) -> list[str]:
    """Return every place where runc, started from this process, may make the cgroup `name`.

    The name is relative, which keeps the container within our own limits. runc makes such a cgroup
    below ours in version 1, and beside ours in version 2.
    """
    with open("/proc/self/cgroup", encoding="utf-8") as file:
        ours = {line.rstrip("\n").split(":", 2)[2] for line in file}
    with open("/proc/self/mountinfo", encoding="utf-8", errors="surrogateescape") as file:
        mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup2? ", file.read(), re.MULTILINE)
    return sorted(
        {
            os.path.normpath(f"{mountpoint}/{parent.removeprefix(root)}/{name}")
            for root, mountpoint in mounts
            for path in ours
            for parent in (path, os.path.dirname(path))
        }
    )


def remove(paths: list[str]) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    for path in paths:
        for folder, _, _ in os.walk(path, topdown=False):
            while not _removed(folder) and time.monotonic() < deadline:
                time.sleep(0.01)


def _removed(folder: str) -> bool:
    try:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(folder)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True
