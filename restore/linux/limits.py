"""The cgroups that hold one workload to --memory and --cpus.

In version 1 they lie below the caller's cgroups. In version 2, a cgroup that has processes, as the
caller's does, can't pass a controller on. So they lie below its nearest ancestor that can, and get
a copy of any lower limit of the cgroups that they leave behind.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from snapfs.restore.errors import OptionError
from snapfs.restore.linux import cgroups
from snapfs.restore.linux.mounttable import MountEntry

# The microseconds over which the kernel measures a CPU quota. This is its default, and Docker's.
PERIOD = 100_000
SHORTEST_QUOTA = 1000  # The kernel refuses less.


class Limits(NamedTuple):
    """The cgroups of one workload. They don't exist until `create` is called."""

    roots: list[str]  # The folders to remove afterwards, with all that is below them.
    folders: list[str]  # The cgroups that have the limits, and that the workload joins.
    memory_folder: str | None  # The one of those that counts its kills for lack of memory.
    values: dict[str, str]  # What to write to which file, in order.

    def create(self) -> None:
        try:
            for folder in self.folders:
                os.makedirs(folder)
            for path, value in self.values.items():
                # A kernel that doesn't account for swap lacks those files.
                if os.path.exists(path) or not path.endswith(_SWAP_FILES):
                    _write(path, value)
        except OSError as error:
            raise OptionError(
                f"can't set up the cgroup for --memory or --cpus: {error.filename}: "
                f"{error.strerror}. Cgroups must be writable. In a container, use --privileged."
            ) from error

    def join(self) -> None:
        """Move this process into the cgroups. It is safe to call after a fork."""
        for folder in self.folders:
            _write(f"{folder}/cgroup.procs", "0")


_SWAP_FILES = ("/memory.memsw.limit_in_bytes", "/memory.swap.max")


def plan(name: str, size: int | None, cpus: float | None) -> Limits:
    """Decide where the cgroups called `name` go, and what limits they get."""
    found = cgroups.hierarchies()
    if cgroups.is_unified(found):
        return _plan_unified(name, size, cpus, cgroups.lineage(found[0]))
    folders, values, memory_folder = [], {}, None
    if size:
        folders.append(memory_folder := os.path.join(_lineage(found, "memory")[0], name))
        # The second limit is on memory and swap together, so the workload gets no swap.
        for file in ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
            values[f"{memory_folder}/{file}"] = str(size)
    if cpus:
        ours = _lineage(found, "cpu")
        folders.append(folder := os.path.join(ours[0], name))
        values[f"{folder}/cpu.cfs_period_us"] = str(PERIOD)
        # Version 1 refuses a quota above an ancestor's.
        values[f"{folder}/cpu.cfs_quota_us"] = _quota(_lowest(cpus, ours, cgroups.cores))
    folders = list(dict.fromkeys(folders))  # One hierarchy may have both controllers.
    return Limits(folders, folders, memory_folder, values)


def _plan_unified(name: str, size: int | None, cpus: float | None, ours: list[str]) -> Limits:
    most, cores = _lowest(size, ours, cgroups.memory_max), _lowest(cpus, ours, cgroups.cores)
    needed = ["memory", "cpu"] if cores else ["memory"]
    if not (parent := next((at for at in ours if _can_pass_on(at, needed)), None)):
        raise OptionError(
            "--memory and --cpus need a cgroup that can pass on the controllers "
            f"{' and '.join(needed)}, and neither snapfs's own nor one above it can. In a "
            f"container, first move all processes from {cgroups.ROOT} into a cgroup below it."
        )
    root = os.path.join(parent, name)
    folder, switches = os.path.join(root, "workload"), " ".join(f"+{one}" for one in needed)
    # systemd turns off a controller that none of its units needs, which would end the limit. The
    # kernel refuses that while a child passes the controller on, so `root` is there to do that.
    values = {f"{at}/cgroup.subtree_control": switches for at in (parent, root)}
    if most:
        values[f"{folder}/memory.max"] = str(int(most))
    if size:
        values[f"{folder}/memory.swap.max"] = "0"
    if cores:
        values[f"{folder}/cpu.max"] = f"{_quota(cores)} {PERIOD}"
    return Limits([root], [folder], folder, values)


def _can_pass_on(folder: str, controllers: Sequence[str]) -> bool:
    is_root = not os.path.exists(f"{folder}/cgroup.type")  # The machine's root has no such file.
    has_all = set(controllers) <= set(_words(f"{folder}/cgroup.controllers"))
    return has_all and (is_root or not _words(f"{folder}/cgroup.procs"))


def _lineage(found: list[MountEntry], controller: str) -> list[str]:
    for hierarchy in found:
        if controller in hierarchy.options.split(",") and (ours := cgroups.lineage(hierarchy)):
            return ours
    flag = "--cpus" if controller == "cpu" else "--memory"
    raise OptionError(
        f"{flag} needs the {controller} controller, and snapfs's own cgroup of it is not in "
        f"{cgroups.ROOT}. Mount it there, or leave out {flag}."
    )


def _lowest(wanted: float | None, folders: Sequence[str], limit: Callable[[str], float]) -> float:
    """Return the lowest of `wanted` and these cgroups' limits, or 0 if there is none."""
    found = [wanted] if wanted else []
    for folder in folders:
        with suppress(OSError, ValueError):
            found.append(limit(folder))
    return min(found, default=0)


def _quota(cores: float) -> str:
    return str(max(int(cores * PERIOD + 1e-6), SHORTEST_QUOTA))


def _words(path: str) -> list[str]:
    with open(path, encoding="ascii") as file:
        return file.read().split()


def _write(path: str, value: str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, value.encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)
