"""What a container's volumes hold when it starts, since its memory may depend on any of that.

A snapshot fits only a container whose volumes start out the same. So none is stored if a volume
changes before the container is ready. The exception is a new file in a volume that lasts only as
long as the pod: the snapshot carries that file.
"""

import base64
import glob
import json
import os
import re
import stat
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import Literal

from blake3 import blake3
from msgspec import Struct

from snapfs.node.wrapper import folders
from snapfs.node.wrapper.annotations import PREFIX
from snapfs.node.wrapper.container import ColdStartError, Container
from snapfs.restore.description import Json
from snapfs.restore.runtimes.container import spec
from snapfs.warm.fingerprint.code import identify

# Every start lists these, so more would cost a noticeable part of a restore.
MAX_ENTRIES = 10_000
# A persistent volume's files are compared by size and time. If it has at most this many, the small
# ones are compared by content, so that the same few files on several nodes count as the same.
FEW_FILES, SMALL_FILE = 64, 1 << 20

# "config": a Secret, a ConfigMap or a projected volume. "scratch": it ends with the pod.
# "ignored": its content is no part of the key.
Kind = Literal["config", "scratch", "persistent", "ignored"]

# The engine writes these for each container.
_ENGINES = {"/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/run/.containerenv"}
# The version of the GPU's driver is in the key already.
_DRIVER_FOLDER = re.compile(r"/usr/local/nvidia|(/var)?/run/nvidia-\w+")
_DRIVER_FILE = re.compile(
    r"(libcuda(debugger)?|libnv(cuvid|optix|idia-[\w-]+)|lib\w+_nvidia|nvidia_drv)\.so[.\d]*"
    r"|(gsp_\w+|nvoptix)\.bin|nvidia-(smi|debugdump|persistenced|cuda-mps-\w+|imex[\w-]*)"
)
_KUBELETS = re.compile(
    r"(?P<pod>.*/pods/[^/]+)/(?:volumes/kubernetes\.io~(?P<plugin>[\w-]+)/"
    r"|volume-subpaths/(?P<volume>[^/]+)/|(?P<log>containers/))"
)
_PLUGINS: dict[str, Kind] = {
    "secret": "config",
    "configmap": "config",
    "projected": "config",
    "empty-dir": "scratch",
    "downward-api": "ignored",
}
# An image's VOLUME, under containerd and under podman.
_ANONYMOUS = re.compile(r"/volumes/[0-9a-f]{64}(/_data)?$")
_DEFAULT_TOKEN = re.compile(r"~projected/kube-api-access-\w+/token$")
_TOKEN = re.compile(rb"eyJ[\w-]+\.([\w-]+)\.[\w-]+\s*")


class PodVolume(Struct, kw_only=True):
    destination: str
    source: str
    kind: Kind
    digest: str = ""  # Of its content, and for a persistent one also of which volume it is.
    stamps: dict[str, str] = {}  # For each path in it, a value that changes when that does.


def survey(container: Container, ignored: Collection[str]) -> list[PodVolume]:
    """Return the container's volumes, in the order of their destinations."""
    found = []
    for mount in filter(spec.is_bind, container.config.get("mounts") or ()):
        source = os.path.join(container.bundle, mount["source"])
        destination = os.path.normpath(mount["destination"])
        volume = PodVolume(destination=destination, source=source, kind=_kind(container, mount))
        origin = None
        if volume.kind == "persistent":
            origin = source.replace(container.pod_uid or "\0", "").replace(container.id, "")
        if destination in ignored:
            volume.kind = "ignored"
        volume.digest = identify([origin, _contents(volume)])
        found.append(volume)
    return sorted(found, key=lambda volume: volume.destination)


def check_unchanged(volume: PodVolume) -> None:
    """Raise if a snapshot taken now would not fit a container that starts as this one did."""
    if volume.kind == "ignored":
        return
    if volume.kind == "config":
        now = PodVolume(destination=volume.destination, source=volume.source, kind="config")
        changed = [] if identify([None, _contents(now)]) == volume.digest else [""]
    else:
        items = folders.walk(volume.source)
        stamps = {item.path: _stamp(item.status) for item in items}
        paths = volume.stamps.keys() | (() if volume.kind == "scratch" else stamps)
        changed = [path for path in paths if stamps.get(path) != volume.stamps.get(path)]
    if changed:
        is_folder = os.path.isdir(volume.source)
        path = os.path.join(volume.destination, min(changed) if is_folder else "").rstrip("/")
        raise ColdStartError(
            "volume",
            f"{path} has changed since the container started. {_way_out(volume)}",
        )


def _kind(container: Container, mount: Json) -> Kind:
    source, destination = mount["source"], os.path.normpath(mount["destination"])
    if destination in _ENGINES or destination.startswith("/sys/fs/cgroup"):
        return "ignored"
    if destination == "/dev/shm" and source != "/dev/shm" and not _KUBELETS.match(source):
        return "scratch" if os.path.basename(source) == "shm" else "persistent"
    if (found := _KUBELETS.match(source)) and found["pod"].endswith(f"/{container.pod_uid}"):
        if found["log"]:
            return "ignored"
        plugin = found["plugin"]
        if found["volume"]:  # A subPath. The volume of that name shows what kind it is.
            pattern = f"{glob.escape(found['pod'])}/volumes/*/{glob.escape(found['volume'])}"
            plugin = "".join(path.split("/")[-2].partition("~")[2] for path in glob.glob(pattern))
        return _PLUGINS.get(plugin, "persistent")
    if _ANONYMOUS.search(source):
        return "scratch"
    is_drivers = _DRIVER_FOLDER.fullmatch(destination) or (
        _DRIVER_FILE.fullmatch(os.path.basename(destination)) and os.path.isfile(source)
    )
    return "ignored" if is_drivers else "persistent"


def _contents(volume: PodVolume) -> dict[str, object]:
    """Describe each file in a volume, and note the volume's stamps."""
    if volume.kind == "ignored":
        return {}
    root = volume.source
    # kubelet keeps the files in a folder whose name is a time, and links to it.
    if volume.kind == "config" and os.path.islink(current := os.path.join(root, "..data")):
        root = current
    statuses = {item.path: item.status for item in islice(folders.walk(root), MAX_ENTRIES + 1)}
    if len(statuses) > MAX_ENTRIES:
        raise ColdStartError(
            "volume",
            f"the volume at {volume.destination} has over {MAX_ENTRIES:,} entries, which is too "
            f"many to compare with a snapshot's. {_way_out(volume)}",
        )
    volume.stamps = {path: _stamp(status) for path, status in statuses.items()}
    is_folder = os.path.isdir(root)
    return {
        item.path if is_folder else "": _describe(volume, item, len(statuses))
        for item in islice(folders.walk(root), MAX_ENTRIES)
    }


def _describe(volume: PodVolume, item: folders.FolderEntry, count: int) -> object:
    status = item.status
    facts: list[object] = [status.st_mode, status.st_uid, status.st_gid]
    if stat.S_ISLNK(status.st_mode):
        return [*facts, os.readlink(item.name, dir_fd=item.parent)]
    if not stat.S_ISREG(status.st_mode):
        return facts
    is_small = status.st_size <= SMALL_FILE
    if volume.kind == "persistent" and not (is_small and status.st_size and count <= FEW_FILES):
        return [*facts, status.st_size, status.st_mtime_ns]
    with folders.reading(item) as file:
        hasher = blake3(start := file.read(status.st_size if is_small else SMALL_FILE))
        if "kubernetes.io~projected" in volume.source and (account := _account(start)):
            return [*facts, account]
        if _DEFAULT_TOKEN.search(f"{volume.source}/{item.path}"):  # Its form is not promised.
            return facts
        while not is_small and (block := file.read(SMALL_FILE)):
            hasher.update(block)
    return [*facts, hasher.hexdigest()]


def _account(data: bytes) -> list[object] | None:
    """If this is a service account's token, which each pod has its own of, say whose it is."""
    with suppress(ValueError, TypeError, AttributeError):
        if token := _TOKEN.fullmatch(data):
            claims = json.loads(base64.urlsafe_b64decode(token[1] + b"=="))
            if "pod" in claims.get("kubernetes.io", ()):
                return [claims.get(name) for name in ("iss", "sub", "aud")]
    return None


def _stamp(status: os.stat_result) -> str:
    if not stat.S_ISREG(status.st_mode):
        return f"{status.st_mode}"
    return f"{status.st_mode}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def _way_out(volume: PodVolume) -> str:
    return (
        "If the container's memory doesn't depend on what that volume holds, add "
        f"{volume.destination} to the annotation {PREFIX}ignore."
    )
