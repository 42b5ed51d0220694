"""Finding, reading and removing cgroups. They are all that outlives a replica's namespaces."""

import contextlib
import errno
import os
import time

from snapfs.restore.linux.mounttable import MountEntry, mounts

ROOT = "/sys/fs/cgroup"

# A cgroup stays busy until the kernel has finished with its last process, which may have had
# gigabytes to unmap.
BUSY_SECONDS = 30.0


def name_for(replica: str) -> str:
    return f"snapfs-{replica}"


def hierarchies(pid: int | str = "self") -> list[MountEntry]:
    """Return the cgroup mounts that a process sees at `ROOT`, or in the folders just below it.

    With cgroup v2, that is one mount. With v1 there are several, and one may be of version 2.
    """
    visible = {mount.path: mount for mount in mounts(pid)}
    if ROOT in visible and visible[ROOT].type == "cgroup2":
        return [visible[ROOT]]
    below = (mount for path, mount in visible.items() if os.path.dirname(path) == ROOT)
    return [mount for mount in below if mount.type in ("cgroup", "cgroup2")]


def is_unified(found: list[MountEntry]) -> bool:
    """Tell whether these hierarchies are those of a worker that has only cgroup v2."""
    return [mount.path for mount in found] == [ROOT]


def lineage(hierarchy: MountEntry, pid: int | str = "self", proc: str = "/proc") -> list[str]:
    """Return the folder of a process's cgroup, and then those of its ancestors.

    The list is empty if the mount is of a part of the hierarchy that the process is not in.
    """
    with open(f"{proc}/{pid}/cgroup", "rb") as file:
        rows = [os.fsdecode(line[:-1]).split(":", 2) for line in file]
    options = hierarchy.options.split(",") if hierarchy.type == "cgroup" else [""]
    path = next((path for _, names, path in rows if names.split(",")[0] in options), "")
    names = [name for name in path.removeprefix(hierarchy.root).split("/") if name]
    if not f"{path}/".startswith(f"{hierarchy.root.rstrip('/')}/") or not path or ".." in names:
        return []
    return [os.path.join(hierarchy.path, *names[:depth]) for depth in range(len(names), -1, -1)]


def of_process(pid: int | str) -> list[str]:
    """Return the folder of a process's cgroup in each hierarchy that is mounted here."""
    return [folder for mount in hierarchies() for folder in lineage(mount, pid)[:1]]


def memory_max(folder: str) -> int:
    """Return a memory limit of version 2. Like the next two, this raises if there is none."""
    return _numbers(folder, "memory.max")[0]


def cores(folder: str) -> float:
    microseconds, period = quota(folder)
    return microseconds / period


def quota(folder: str) -> list[int]:
    if os.path.exists(f"{folder}/cpu.max"):
        return _numbers(folder, "cpu.max")
    return _numbers(folder, "cpu.cfs_quota_us") + _numbers(folder, "cpu.cfs_period_us")


def _numbers(folder: str, name: str) -> list[int]:
    """Read a limit. Raise ValueError if it is unset, which is "max" in version 2 and -1 in 1."""
    with open(os.path.join(folder, name), "rb") as file:
        numbers = list(map(int, file.read().split()))
    if min(numbers) < 0:
        raise ValueError(f"{name} is not set")
    return numbers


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
