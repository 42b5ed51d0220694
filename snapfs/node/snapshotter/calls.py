"""What the snapshotter does for each of containerd's calls.

Labels are not trusted: an image's manifest and a pod's annotations can both set them. What counts
is the key, which containerd makes itself. A key that unpacks a layer ends in that layer's chain id,
and containerd commits it under that id only once the content has matched its digest.
"""

import logging
import os
import re
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from snapfs.errors import CorruptError, NotFoundError, SnapfsError, UntrustedError, UsageError
from snapfs.node.containerd import MANIFEST_LABEL
from snapfs.node.images import CHAIN_FILE, is_pause
from snapfs.node.snapshotter.layers import (
    ExistsError,
    LayerKind,
    Layers,
    NodeLayer,
    StateError,
    disk_usage,
)
from snapfs.node.snapshotter.lookups import Lookups
from snapfs.node.snapshotter.metrics import Metrics
from snapfs.node.snapshotter.mount import Mount
from snapfs.node.snapshotter.publishing import Publishing
from snapfs.node.snapshotter.repulls import Repulls
from snapfs.restore.linux.processes import boot_id

log = logging.getLogger(__name__)

# A pull sets this to the chain id, to say that the snapshotter may supply the layer itself.
TARGET_LABEL = "containerd.io/snapshot.ref"
IMAGE_LABEL = "containerd.io/snapshot/cri.image-ref"

# With the first three features off, an upper folder holds each changed file in full and under its
# own name, so it can be published. "xino" would give the image's files inode numbers over 2^63.
OVERLAY_OPTIONS = ("index=off", "redirect_dir=off", "metacopy=off", "xino=off")

# containerd puts its namespace and a serial number before every key.
_UNPACKING = re.compile(r"(?P<namespace>[^/]+)/\d+/extract-\S+ (?P<chain>sha256:[0-9a-f]{64})")
# `recovery` copies a layer that containerd has verified for another snapshotter.
_COPYING = re.compile(r"[^/]+/\d+/copy-\S+ (?P<chain>sha256:[0-9a-f]{64})")


class MountSpec(NamedTuple):
    type: str
    source: str
    options: Sequence[str]


class Snapshotter:
    def __init__(
        self,
        layers: Layers,
        mount: Mount,
        lookups: Lookups,
        publishing: Publishing,
        repulls: Repulls,
        metrics: Metrics,
    ) -> None:
        self.layers = layers
        self._mount, self._lookups = mount, lookups
        self._publishing, self._repulls, self._metrics = publishing, repulls, metrics

    def prepare(self, new: NodeLayer) -> MountSpec:
        """Make an active layer or a view. For a layer that the store has, raise `ExistsError`."""
        unpacking = _UNPACKING.fullmatch(new.name)
        if unpacking and (id := self._find(new, unpacking["namespace"], unpacking["chain"])):
            # containerd now lists the layers, and takes the committed one with this label.
            self.layers.add(
                new.changed(kind=LayerKind.COMMITTED, chain=unpacking["chain"], lazy=id)
            )
            raise ExistsError(f"the store has layer {unpacking['chain']}.")
        if lazy := self._lazy_below(new):
            self._stream(lazy)
        elif not unpacking:
            self._lookups.warm()  # A sandbox is made just before its pod's images are pulled.
        return self.mounts(self.layers.add(new, self._fill).name)

    def mounts(self, name: str) -> MountSpec:
        layer = self.layers[name]
        if layer.kind == LayerKind.COMMITTED:
            raise StateError(f"the layer {name!r} is committed, so it can't be mounted.")
        if self._lazy_below(layer):
            self._mount.ensure()
        lowers = [
            os.path.join(self._mount.path, lower.lazy) if lower.lazy else self.layers.files(lower)
            for lower in self.layers.below(layer.parent)
        ]
        upper = self.layers.files(layer)
        options = [f"lowerdir={':'.join(lowers)}", *OVERLAY_OPTIONS]
        if layer.kind == LayerKind.VIEW:
            if len(lowers) < 2:  # An overlay without an upper folder needs two lower ones.
                return MountSpec("bind", [*lowers, upper][0], ["ro", "rbind"])
            return MountSpec("overlay", "overlay", options)
        if not lowers:
            return MountSpec("bind", upper, ["rw", "rbind"])
        work = os.path.join(self.layers.folder(layer), "work")
        return MountSpec("overlay", "overlay", [f"workdir={work}", f"upperdir={upper}", *options])

    def commit(self, key: str, name: str, labels: dict[str, str]) -> None:
        layer = self.layers[key]
        if layer.kind != LayerKind.ACTIVE:
            raise StateError(f"the layer {key!r} is not active, so it can't be committed.")
        unpacking, chain = _UNPACKING.fullmatch(key), name.split("/", 2)[-1]
        is_verified = (filled := unpacking or _COPYING.fullmatch(key)) and filled["chain"] == chain
        if not is_verified or (layer.parent and not self.layers[layer.parent].chain):
            chain = ""
        now = time.time_ns()
        self.layers.change(
            key,
            name=name,
            kind=LayerKind.COMMITTED,
            labels=labels,
            created=now,
            updated=now,
            chain=chain,
            # A copy is never published, since a power cut may have damaged its original.
            boot=boot_id() if unpacking else "",
            unpublished=bool(chain and unpacking) and not _is_pause(layer),
        )
        self._publishing.wake()

    def update(self, name: str, labels: dict[str, str], paths: Sequence[str]) -> NodeLayer:
        """Replace the labels that `paths` names, or else all of them."""
        new = dict(self.layers[name].labels)
        for path in paths or ["labels"]:
            field, _, label = path.partition(".")
            if field != "labels":
                raise UsageError(f"only a layer's labels can be changed, and not {path!r}.")
            new = new | {label: labels.get(label, "")} if label else labels
        new = {label: value for label, value in new.items() if value}
        return self.layers.change(name, labels=new, updated=time.time_ns())

    def usage(self, name: str) -> tuple[int, int]:
        """Return the bytes and inodes on this node's disk. The cache has a limit of its own."""
        layer = self.layers[name]
        if layer.lazy:
            return 0, 0
        usage = layer.usage or disk_usage(self.layers.files(layer))
        if layer.kind == LayerKind.COMMITTED and not layer.usage:
            self.layers.change(name, usage=usage)
        return usage

    def _find(self, new: NodeLayer, namespace: str, chain: str) -> str:
        """Return the id of the layer's snapshot, or "" if containerd is to unpack the layer."""
        if new.labels.get(TARGET_LABEL) != chain or _is_pause(new):
            return ""
        subject = f"layer {chain} of {new.labels.get(IMAGE_LABEL, 'an image')}"
        try:
            id = self._lookups.find(chain, namespace, new.labels.get(MANIFEST_LABEL, ""))
        except NotFoundError as error:
            if isinstance(error, UntrustedError):
                log.warning("pulling %s: %s", subject, error)
            else:
                log.info("pulling %s: the store doesn't have it", subject)
            self._metrics.count("missing")
            return ""
        except SnapfsError as error:
            log.warning("pulling %s: %s", subject, error)
            self._metrics.count("failed")
            return ""
        log.info("%s comes from the store", subject)
        self._metrics.count("lazy")
        return id

    def _lazy_below(self, layer: NodeLayer) -> NodeLayer | None:
        return next((lower for lower in self.layers.below(layer.parent) if lower.lazy), None)

    def _stream(self, lazy: NodeLayer) -> None:
        """Get a lazy layer ready for one on top of it, or have it pulled if the store fails."""
        idle = self.layers.lowest_idle(lazy.name)
        try:
            try:
                self._lookups.stream(lazy.lazy, is_in_use=idle is None)
            except (NotFoundError, CorruptError):  # Its ref may name another snapshot by now.
                self.layers.change(lazy.name, lazy=self._lookups.find(lazy.chain))
        except NotFoundError:
            self._give_up(lazy, "the store no longer has it.")
        except SnapfsError as error:
            if idle:
                self._give_up(idle, str(error))
            # containerd won't replace a layer that is in use, and the cache may hold all of it.
            log.warning("going on with what the cache has of layer %s: %s", lazy.chain, error)

    def _give_up(self, lazy: NodeLayer, cause: str) -> NoReturn:
        problem = (
            f"snapfs can't read layer {lazy.chain}, which this node never downloaded: {cause} "
            "kubelet pulls it from the registry once no container on this node uses it."
        )
        log.error("%s", problem)
        self._metrics.count("lost")
        self._repulls.ask_for(lazy.chain)
        raise StateError(problem)

    def _fill(self, layer: NodeLayer) -> None:
        folder, files = self.layers.folder(layer), self.layers.files(layer)
        os.mkdir(files)
        os.chmod(files, 0o755)  # This becomes the mode of the container's root, whatever our umask.
        os.mkdir(os.path.join(folder, "work"), 0o711)
        if not layer.parent:
            return
        parent = self.layers[layer.parent]
        if not parent.lazy:  # In a user namespace, containerd has given the root another owner.
            found = os.stat(self.layers.files(parent))
            os.chown(files, found.st_uid, found.st_gid)
        if parent.chain:
            with open(os.path.join(folder, CHAIN_FILE), "w", encoding="ascii") as file:
                file.write(parent.chain)


def _is_pause(layer: NodeLayer) -> bool:
    """Say whether this is the sandbox image, which stays local so that every sandbox can start."""
    return is_pause(layer.labels.get(IMAGE_LABEL, ""))
