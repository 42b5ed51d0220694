"""Making a node's mount part of the host, so that it outlives the pod or the unit that started it.

A runtime ends a pod by killing everything in its cgroup, and systemd does the same to a unit. So
the keeper moves to where the host's first process is, before it forks a server.
"""

import logging
import os
import time
from contextlib import suppress

from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, syscalls
from snapfs.restore.linux.mounttable import mounts

log = logging.getLogger(__name__)

# The cgroup namespace comes first, because a process can't move to a cgroup outside its own.
NAMESPACES = ("cgroup", "net", "ipc", "uts")
# The container runtime has the same score. Every pod waits while the server is gone, and gets
# errors if the keeper is killed.
OOM_SCORE = "-999"
# systemd answers first, and moves the process a moment later.
SCOPE_SECONDS = 5.0


def join() -> None:
    """Move this process, which has no threads. Where that fails, say so and carry on."""
    try:
        # The mount namespace stays: it is containerd's, which may differ from that of process 1.
        if not _shares("pid"):
            raise RestoreError("the service isn't in the PID namespace of process 1")
        for name in NAMESPACES:
            if not _shares(name):
                with open(f"/proc/1/ns/{name}", "rb") as namespace:
                    syscalls.setns(namespace.fileno(), 0)
        with suppress(OSError):  # This needs CAP_SYS_RESOURCE.
            _write("/proc/self/oom_score_adj", OOM_SCORE)
        _join_cgroups()
        if os.path.isdir("/run/systemd/system"):
            _start_scope()
    except (OSError, RestoreError) as error:
        log.warning("the mount may end together with the service's pod or unit: %s", error)


def _shares(namespace: str) -> bool:
    return os.path.samefile(f"/proc/self/ns/{namespace}", f"/proc/1/ns/{namespace}")


def _cgroups(pid: str) -> dict[str, str]:
    """Map each hierarchy's controllers to a process's cgroup. Version 2's controllers are ""."""
    with open(f"/proc/{pid}/cgroup", encoding="utf-8", errors="surrogateescape") as file:
        fields = [line.rstrip("\n").split(":", 2) for line in file]
    return {controllers: path for _, controllers, path in fields}


def _join_cgroups() -> None:
    """Join process 1's. Unlike a hierarchy's root, they take processes even inside a container."""
    ours, table = _cgroups("self"), mounts()
    for controllers, path in _cgroups("1").items():
        kind, wanted = ("cgroup", controllers.split(",")) if controllers else ("cgroup2", [])
        folders = [
            os.path.join(mount.path, os.path.relpath(path, mount.root))
            for mount in table
            if mount.type == kind and set(wanted) <= set(mount.options.split(","))
            if os.path.commonpath((path, mount.root)) == mount.root
        ]
        if folders and ours[controllers] != path:
            _write(os.path.join(folders[-1], "cgroup.procs"), "0")


def _start_scope() -> None:
    """Have systemd give this process a unit of its own, which goes when its last process does."""
    unit = f"snapfs-images-{os.getpid()}.scope"
    manager = ["org.freedesktop.systemd1", "/org/freedesktop/systemd1"]
    method = ["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"]
    properties = [
        ["Description", "s", "The mount of snapfs's lazy images"],
        ["PIDs", "au", "1", str(os.getpid())],
        ["CollectMode", "s", "inactive-or-failed"],
        # At a shutdown, pods need their files until they have been stopped themselves.
        ["DefaultDependencies", "b", "false"],
    ]
    words = [unit, "fail", str(len(properties)), *(word for p in properties for word in p), "0"]
    done = deadlines.run(["busctl", "--timeout=5", "call", *manager, *method, *words])
    if done.returncode:
        log.info("the mount stays in the cgroup of process 1: %s", done.stderr.strip())
        return
    deadline = time.monotonic() + SCOPE_SECONDS
    while time.monotonic() < deadline and not any(unit in p for p in _cgroups("self").values()):
        time.sleep(0.01)


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())
