"""The key of a container's snapshot: everything that its memory may depend on.

A restore silently keeps the old container's user, capabilities, mounts and variables. So whatever
can differ in those must lead to another snapshot. Fields of the configuration are therefore left
out by name, and one that this release doesn't know is part of the key.
"""

import os
import re
import stat

from msgspec import Struct

from snapfs.format.ref import Ref
from snapfs.node.wrapper import identity, overlay, variables, volumes
from snapfs.node.wrapper.annotations import Options
from snapfs.node.wrapper.container import Container
from snapfs.node.wrapper.overlay import Overlay
from snapfs.node.wrapper.volumes import PodVolume
from snapfs.restore.addresses import PAGE
from snapfs.restore.description import Json
from snapfs.restore.linux.namespaces import entered
from snapfs.restore.runtimes.container import spec
from snapfs.restore.steps.host import worker_class
from snapfs.warm.fingerprint.code import identify

# Each GPU has device nodes with numbers of its own, and a restore can move to another GPU.
GPU_DEVICE = re.compile(r"/dev/(nvidia|dri/)")

# A restore applies these anew, or they are covered by another part of the key.
_OTHER_PROCESS_FIELDS = {"args", "cwd", "env", "oomScoreAdj"}
_OTHER_LINUX_FIELDS = {"cgroupsPath", "resources", "devices", "namespaces"}
# A dump holds these settings of its IPC namespace, and a restore writes them to the new pod's.
_IPC_SETTINGS = (
    *("kernel/msgmax", "kernel/msgmnb", "kernel/msgmni", "kernel/sem", "kernel/shmall"),
    *("kernel/shmmax", "kernel/shmmni", "kernel/shm_rmid_forced", "fs/mqueue/msg_default"),
    *("fs/mqueue/msg_max", "fs/mqueue/msgsize_default", "fs/mqueue/msgsize_max"),
    "fs/mqueue/queues_max",
)


class Fit(Struct, kw_only=True):
    """What decides which snapshot fits a container."""

    ref: Ref
    parts: dict[str, str]  # The hash of each part of the key, by the words that name it to a user.
    overlay: Overlay
    volumes: list[PodVolume]
    workload: str  # The name of the pod's Deployment or the like.
    own: dict[str, str]  # The variables that are this pod's own, with their values.
    noticed: list[str]  # The names of those in `own` whose old values would be worth a warning.
    services: dict[str, str]


def of(container: Container, options: Options) -> Fit:
    config, process = container.config, container.config["process"]
    root = overlay.find(container)
    mounted = volumes.survey(container, options.ignore)
    pod = identity.of(container)
    found = variables.split(container, pod, options.ignore)
    # A StatefulSet's pod takes its role from its name, such as the shard that it owns.
    is_keyed_by_name = pod.is_member and "HOSTNAME" not in options.ignore
    unnoticed = variables.ENGINES - ({"HOSTNAME"} if pod.is_named and not pod.is_member else set())
    parts = {
        "the namespace": container.namespace,
        "the image": root.image,
        "the host name": container.pod_name if is_keyed_by_name else None,
        "the command": [process["args"], process["cwd"]],
        "the standard input": stat.S_IFMT(os.fstat(0).st_mode),
        "the ready check": options.ready,
        "the security context": [_security(container), options.seccomp],
        "the mounts": sorted(map(_mount, config.get("mounts") or ())),
        "the devices": sorted(map(_device, config["linux"].get("devices") or ())),
        "the kind of node": _node(root),
        "the names of the per-pod variables": sorted(found.own),
        **{f"the variable {name}": value for name, value in found.shared.items()},
        **{f"the volume at {volume.destination}": volume.digest for volume in mounted},
    }
    hashed = {name: identify(value) for name, value in parts.items()}
    name = f"pods.{container.namespace}" if container.namespace else "containers"
    return Fit(
        ref=Ref.parse_name(f"{name}:{identify(hashed)}"),
        parts=hashed,
        overlay=root,
        volumes=mounted,
        workload=pod.workload,
        own=found.own,
        noticed=sorted(found.own.keys() - unnoticed),
        services=found.services,
    )


def _security(container: Container) -> Json:
    config, linux = container.config, container.config["linux"]
    ipc = []
    if path := container.joins("ipc"):
        with entered("ipc", path):
            for name in _IPC_SETTINGS:
                with open(f"/proc/sys/{name}", encoding="ascii") as file:
                    ipc.append(file.read())
    process = {k: v for k, v in config["process"].items() if k not in _OTHER_PROCESS_FIELDS}
    # podman lists capabilities in a different order each time.
    process["capabilities"] = {k: sorted(v) for k, v in (process.get("capabilities") or {}).items()}
    return {
        "process": process,
        "linux": {k: v for k, v in linux.items() if k not in _OTHER_LINUX_FIELDS},
        "namespaces": sorted((item["type"], "path" in item) for item in linux["namespaces"]),
        "the node's": [kind for kind in ("network", "uts") if container.shares_with_node(kind)],
        "read-only": bool(config["root"].get("readonly")),
        "ipc": ipc,
    }


def _mount(mount: Json) -> list[object]:
    source = "" if spec.is_bind(mount) else mount.get("source")
    return [mount["destination"], mount.get("type"), source, sorted(mount.get("options") or ())]


def _device(device: Json) -> list[object]:
    if GPU_DEVICE.match(device["path"]):
        return [re.sub(r"\d+$", "", device["path"])]
    return [device.get(name) for name in ("path", "type", "major", "minor")]


def _node(root: Overlay) -> list[object]:
    return [worker_class(), os.uname().release, PAGE, root.features]
