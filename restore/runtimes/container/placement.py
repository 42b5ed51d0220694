"""The cgroups of a container that snapfs starts: below the caller's, so that its limits apply.

A program looks for its limits in its own cgroup, and many never look at the ancestors. So the
container is shown the limits that really apply to it. With --memory or --cpus, some of its cgroups
exist already, as `replica.limits`.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from snapfs.restore.description import Json
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import cgroups, memory, syscalls
from snapfs.restore.linux.mounttable import MountEntry
from snapfs.restore.replica import Replica
from snapfs.restore.runtimes.container import spec


def place(replica: Replica, config: Json, bundle: str) -> str | None:
    """Prepare the cgroups, and name them in `config`. `bundle` is a folder for mounts.

    Return the `limits` for `cgroupview.adapt`. For a cold start, `config` already mounts them.
    """
    name, found, notes = cgroups.name_for(replica.id), cgroups.hierarchies(), replica.entry.notes
    # The folders are noted before they exist, so that `stop` finds them after any crash.
    below_ours = [os.path.join(at, name) for at in cgroups.of_process("self")]
    notes.cgroups = list(dict.fromkeys([*notes.cgroups, *below_ours]))
    replica.save()
    namespaces = config["linux"]["namespaces"]
    if _sees_cgroups(config) and {"type": "cgroup"} not in namespaces:
        # A program may remember its cgroup's path. In a namespace, that is "/" in every replica.
        namespaces.append({"type": "cgroup"})
    if cgroups.is_unified(found):
        return _place_unified(replica, config, bundle, cgroups.lineage(found[0]))
    config["linux"]["cgroupsPath"] = name  # In version 1, runc makes this below its own cgroups.
    config["linux"]["resources"] |= _tightest_limits(found, name)
    replica.oom.cgroups = [os.path.join(at, name) for at in memory.own_cgroup().folders[:1]]
    return None


def _sees_cgroups(config: Json) -> bool:
    return any(mount.get("type") == "cgroup" for mount in config["mounts"])


def _tightest_limits(found: list[MountEntry], name: str) -> Json:
    """Return the limits in version 1 that apply to our child `name`, in OCI's format."""
    resources: Json = {}
    for hierarchy in found:
        controllers, folders = hierarchy.options.split(","), cgroups.lineage(hierarchy)
        if folders and os.path.exists(own := os.path.join(folders[0], name)):
            folders.insert(0, own)
        if "memory" in controllers and folders:
            # This includes the limits of ancestors that a cgroup namespace hides.
            limit = memory.counters(f"{folders[0]}/memory.stat").get("hierarchical_memory_limit")
            if limit and limit < memory.UNLIMITED:
                resources["memory"] = {"limit": limit}
        if "cpu" in controllers and (folder := _tightest(folders, cgroups.cores)):
            resources["cpu"] = dict(zip(("quota", "period"), cgroups.quota(folder), strict=True))
    return resources


def _place_unified(replica: Replica, config: Json, bundle: str, ours: list[str]) -> str | None:
    """Do the work of `place` for version 2. `ours` are our cgroup's folder and its ancestors'.

    A cgroup that has processes, as the caller's does, can have children only as long as it passes
    no controller on to them. Their use then counts as its own. Device rules and the freezer are no
    controllers, so they still work. runc would try to pass on every controller, all the way from
    the root, and can turn the caller's cgroup into a threaded one by that. So in the replica's
    mount namespace, /sys/fs/cgroup is a new cgroup below ours, and runc can reach no other.
    """
    if not ours:
        raise RestoreError(
            f"snapfs's own cgroup is not in {cgroups.ROOT}, so a container would escape its "
            "limits. Mount the cgroup2 filesystem there again, in snapfs's cgroup namespace."
        )
    (folder,) = replica.limits.folders if replica.limits else replica.entry.notes.cgroups
    whole = os.path.join(bundle, "cgroups")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise RestoreError(
            f"can't make a cgroup for the container in {ours[0]}: {error.strerror}. That cgroup "
            "must be writable and allow two more levels. In a container, use --privileged."
        ) from error
    os.mkdir(whole)

    def narrow() -> None:
        syscalls.mount(cgroups.ROOT, whole, flags=syscalls.MS_BIND)
        syscalls.mount(folder, cgroups.ROOT, flags=syscalls.MS_BIND)

    def unhidden(path: str) -> str:
        is_hidden = f"{path}/".startswith(f"{cgroups.ROOT}/")
        return whole + path.removeprefix(cgroups.ROOT) if is_hidden else path

    replica.inside.call(narrow)
    config["linux"]["cgroupsPath"] = "/container"
    for volume in filter(spec.is_bind, config["mounts"]):
        volume["source"] = unhidden(volume["source"])
    if not _sees_cgroups(config):
        return None
    # The container's cgroup has no controllers, and so none of their files. The cgroup that limits
    # it is mounted on top, so that a program finds those files where it expects its own.
    governing = _tightest(ours, cgroups.memory_max) or _tightest(ours, cgroups.cores)
    if replica.limits:
        governing = folder
    if not governing and not os.path.exists(f"{ours[0]}/cgroup.type"):
        return None  # We are in the root cgroup, which can pass controllers on.
    limits = unhidden(governing or ours[0])
    if not replica.plan.is_restore:
        config["mounts"].append(spec.bind(limits, cgroups.ROOT))
    return limits


def _tightest(folders: Sequence[str], limit: Callable[[str], float]) -> str | None:
    """Return the first of the cgroups with the lowest limit. `limit` raises if one has none."""
    limits = {}
    for folder in folders:
        with suppress(OSError, ValueError):
            limits[folder] = limit(folder)
    return min(limits, key=limits.__getitem__, default=None)
