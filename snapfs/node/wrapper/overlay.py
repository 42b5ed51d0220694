"""The container's root filesystem, which the engine has mounted: its image, and its upper folder.

A pod's snapshot holds only that upper folder. A restore puts it in place of the new container's
own, before any process uses the mount.
"""

import json
import os
import re
import shutil
from contextlib import suppress

from msgspec import Struct

from snapfs.node import images
from snapfs.node.wrapper.container import ColdStartError, Container
from snapfs.restore.linux import syscalls
from snapfs.restore.linux.mounttable import mounts

_KEPT_FLAGS = os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC | os.ST_NOATIME


class Overlay(Struct, kw_only=True):
    path: str
    upper: str
    features: list[str]  # The mount's options that decide how the upper folder is read.
    image: str  # A digest: the chain id under containerd, and the image's id under podman.

    @property
    def _aside(self) -> str:
        return f"{self.upper}.snapfs"

    def clear(self) -> None:
        """Move what the engine has put into the upper folder aside."""
        os.mkdir(partial := f"{self._aside}.new", 0o700)
        _move_all(self.upper, partial)
        os.rename(partial, self._aside)

    def revert(self) -> None:
        """Undo `clear` and all that followed it, even if the process that did those has died."""
        if os.path.isdir(self._aside):
            os.mkdir(spoiled := f"{self._aside}.old", 0o700)
            _move_all(self.upper, spoiled)
            shutil.rmtree(spoiled)
        for folder in filter(os.path.isdir, (self._aside, f"{self._aside}.new")):
            _move_all(folder, self.upper)
            os.rmdir(folder)
            self.refresh()

    def keep(self) -> None:
        shutil.rmtree(self._aside, ignore_errors=True)

    def refresh(self) -> None:
        """Make the mount forget what it has cached of the upper folder."""
        flags = os.statvfs(self.path).f_flag & _KEPT_FLAGS
        syscalls.mount("", self.path, flags=syscalls.MS_REMOUNT | flags)


def find(container: Container) -> Overlay:
    root = container.root
    mounted = [mount for mount in mounts() if mount.path == root][-1:]
    options = mounted[0].options if mounted and mounted[0].type == "overlay" else ""
    if not (upper := re.search(r"(?:^|,)upperdir=(/[^,]*)", options)):
        raise ColdStartError(
            "unsupported",
            "snapfs can't tell what the container writes, since its root filesystem is no overlay. "
            "Use the snapshotter snapfs or overlayfs.",
        )
    features = re.findall(r"(?:^|,)(metacopy=on|redirect_dir=on|userxattr)", options)
    return Overlay(path=root, upper=upper[1], features=features, image=_image(container, upper[1]))


def _image(container: Container, upper: str) -> str:
    """Find out which image the container is of. Its configuration has only the image's name."""
    path = os.path.join(os.path.dirname(upper), images.CHAIN_FILE)
    with suppress(FileNotFoundError), open(path, encoding="ascii") as file:
        if chain := file.read().strip():
            return chain
    parent = os.path.dirname(container.bundle)
    if address := os.environ.get("TTRPC_ADDRESS"):  # containerd sets it for its shims.
        from snapfs.node import containerd  # gRPC is slow to load.

        namespace = os.path.basename(parent)
        return containerd.chain_of(address.removesuffix(".ttrpc"), namespace, container.id)
    for name in ("containers.json", "volatile-containers.json"):  # These are podman's.
        with suppress(FileNotFoundError), open(f"{os.path.dirname(parent)}/{name}", "rb") as listed:
            for item in json.load(listed):
                if item["id"] == container.id and item.get("image"):
                    return f"sha256:{item['image']}"
    raise ColdStartError(
        "unsupported",
        "snapfs can't tell which image this container is of. It knows containerd and podman.",
    )


def _move_all(source: str, target: str) -> None:
    for name in os.listdir(source):
        os.rename(os.path.join(source, name), os.path.join(target, name))
