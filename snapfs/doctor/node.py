"""Checks of a Kubernetes node: whether its containerd can restore pods and pull images lazily.

The handler is judged as containerd has loaded it. The other settings come from containerd's own
dump of its files, since version 2 doesn't report them while it runs.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from snapfs.doctor import snapshotter, wrapper
from snapfs.doctor.finding import Finding, finding
from snapfs.errors import SnapfsError
from snapfs.node import containerd
from snapfs.node.install import daemon, handler, records
from snapfs.node.install.daemon import RunningContainerd
from snapfs.node.install.handler import ANNOTATIONS, NAME, Table
from snapfs.restore.linux import ptrace

# Before this version, a handler can't have a snapshotter of its own.
OLDEST = (1, 7)
# The numbers of the capabilities without which CRIU restores nothing.
_NEEDED = {"CAP_NET_ADMIN": 12, "CAP_SYS_CHROOT": 18, "CAP_SYS_PTRACE": 19, "CAP_SYS_ADMIN": 21}
_SYS_RESOURCE = 24
_RESTART = "and restart containerd."


def check(address: str, *, is_required: bool) -> Iterator[Finding]:
    """Unless it `is_required`, a containerd that serves no kubelet, like Docker's, is no fault."""
    try:
        running = daemon.find(address)
        if not (version := containerd.cri_version(address)):
            if is_required:
                fix = f"Take cri out of disabled_plugins in {running.config}, {_RESTART}"
                yield finding("containerd", "problem", "it doesn't serve Kubernetes's CRI", fix)
            return
        loaded = records.handlers(address)
    except SnapfsError as error:
        fix = "Run this as root on the node itself, and name containerd's socket with --containerd."
        yield finding("containerd", "problem" if is_required else "absent", str(error), fix)
        return
    is_used = NAME in loaded
    try:
        dump = running.dump()
    except SnapfsError as error:
        fix = "Correct the file, or containerd won't start the next time."
        yield finding("containerd", "problem" if is_used else "warning", str(error), fix)
        return
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    yield _version(running, version, release, is_used, running.changed_file(address, dump))
    yield _handler(running, loaded, dump)
    if is_used:
        yield _annotations(loaded[NAME])
        yield _capabilities(running.pid)
        yield from wrapper.check(running, _option(loaded[NAME], "BinaryName") or "runc")
        yield from snapshotter.check(address, release, loaded[NAME].get("snapshotter", ""), dump)


def _version(
    running: RunningContainerd,
    version: str,
    release: tuple[int, ...],
    is_used: bool,
    changed: str | None,
) -> Finding:
    if release < OLDEST:
        detail, fix = f"{version} is too old for snapfs's pods", "Use containerd 1.7 or newer."
        return finding("containerd", "problem" if is_used else "absent", detail, fix)
    if changed:
        detail = f"{version} was started before the last change to {changed}"
        return finding("containerd", "warning", detail, "Restart containerd. Pods keep running.")
    return finding("containerd", "ok", f"{version} with {running.config}")


def _handler(running: RunningContainerd, loaded: Table, dump: Table) -> Finding:
    if NAME not in loaded:
        if NAME in handler.runtimes(dump):
            detail = f"{running.config} has the handler {NAME}, but containerd hasn't loaded it"
            return finding("handler", "problem", detail, "Restart containerd. Pods keep running.")
        detail = f"containerd has no handler {NAME}: only pods of that RuntimeClass need it"
        return finding("handler", "absent", detail, "Install the chart in tools/deploy/chart.")
    if "runc" not in (shim := loaded[NAME].get("runtimeType", "")):
        fix = f'Set its runtime_type to "io.containerd.runc.v2", {_RESTART}'
        return finding("handler", "problem", f"{NAME} uses {shim!r}, and not runc's shim", fix)
    usual = bool(_option(loaded["runc" if "runc" in loaded else NAME], "SystemdCgroup"))
    if bool(_option(loaded[NAME], "SystemdCgroup")) != usual:
        detail = f"{NAME} manages cgroups in another way than the handler runc"
        fix = f"Set SystemdCgroup = {str(usual).lower()} in its options, {_RESTART}"
        return finding("handler", "problem", detail, fix)
    return finding("handler", "ok", f"containerd has loaded {NAME}")


def _option(runtime: Table, name: str) -> str:
    """containerd reads the names of a handler's options in any letter case."""
    options = runtime.get("options") or {}
    return str(next((v or "" for key, v in options.items() if key.lower() == name.lower()), ""))


def _annotations(runtime: Table) -> Finding:
    patterns = runtime.get("PodAnnotations") or ()
    if any(fnmatchcase(ANNOTATIONS, pattern) for pattern in patterns):
        return finding("annotations", "ok", f"{ANNOTATIONS} reach the wrapper")
    detail = f"not all of {ANNOTATIONS} reach the wrapper, so it may miss a pod's ready check"
    fix = f'Add "{ANNOTATIONS}" to pod_annotations in the handler, {_RESTART}'
    return finding("annotations", "problem", detail, fix)


def _capabilities(pid: int) -> Finding:
    """The wrapper descends from containerd, and gets all that containerd's bounding set allows."""
    if Path(f"/proc/{pid}/uid_map").read_bytes().split() != [b"0", b"0", b"4294967295"]:
        detail = "containerd is in a user namespace, where CRIU can't restore"
        return finding("capabilities", "problem", detail, "Use a containerd that is not rootless.")
    status = Path(f"/proc/{pid}/status").read_bytes()
    bounding = int(status.partition(b"\nCapBnd:")[2].split()[0], 16)
    fix = "Allow it in containerd's unit, or in the container that the node runs in."
    for name, number in _NEEDED.items():
        if not bounding >> number & 1:
            detail = f"containerd lacks {name}, so every pod starts cold"
            return finding("capabilities", "problem", detail, fix)
    if not bounding >> _SYS_RESOURCE & 1:
        # Where ptrace can give CRIU a container's real ids, one user needs no capability.
        which = "with several users" if ptrace.CAN_BORROW else "that isn't root"
        detail = f"containerd lacks CAP_SYS_RESOURCE, so a container {which} gets no snapshot"
        return finding("capabilities", "warning", detail, fix)
    return finding("capabilities", "ok", "containerd has all that CRIU needs")
