"""What containerd has on record for snapfs: its handler, its pods and its images."""

import json
import uuid
from contextlib import suppress
from functools import partial
from typing import Any

from snapfs.errors import NotFoundError
from snapfs.node import containerd
from snapfs.node.containerd import CHILD, CONFIG, CRI_RUNTIME, IMAGES, LEASES, UNPACKED
from snapfs.node.install.handler import NAME

# containerd is slower than usual just after the installer has restarted it.
_call = partial(containerd.call, seconds=2 * containerd.DEADLINE)


def handlers(address: str) -> dict[str, Any]:
    """Return the handlers that containerd has loaded."""
    with containerd.connected(address, "its handlers") as channel:
        reply = _call(
            channel, f"{CRI_RUNTIME}/Status", "StatusReply", "StatusRequest", verbose=True
        )
    config = json.loads({item.key: item.value for item in reply.info}["config"])
    return dict(config["containerd"]["runtimes"])


def pods(address: str) -> list[str]:
    """Return the pods of snapfs's handler, including those that have ended but still exist."""
    with containerd.connected(address, "its pods") as channel:
        found = _call(channel, f"{CRI_RUNTIME}/ListPodSandbox", "PodsReply").items
    names = (pod.metadata for pod in found if pod.runtime_handler == NAME)
    return sorted({f"{name.namespace}/{name.name}" for name in names})


def release_images(address: str) -> list[str]:
    """Make containerd forget the snapshotter's layers, and return the images that this removed.

    An image goes if it can't be run without the snapshotter. kubelet pulls it again on demand.
    """
    with containerd.connected(address, "its images") as channel:
        blobs = containerd.blob_labels(channel)
        images = _call(channel, f"{IMAGES}/List", "ImageRecordsReply").images
        stale = [image.name for image in images if _needs_snapfs(image.target.digest, blobs)]
        for name in stale:
            _call(channel, f"{IMAGES}/Delete", "Empty", "ImageRecord", name=name)
    for digest in (digest for digest in blobs if UNPACKED + NAME in blobs[digest]):
        # The garbage collector may have taken the blob of a removed image by now.
        with suppress(NotFoundError), containerd.connected(address, "an image") as channel:
            containerd.set_unpacked(channel, digest, NAME, "")
    with containerd.connected(address, "its garbage") as channel:
        # Deleting a lease is the API's one way to wait for a garbage collection.
        lease = f"snapfs-{uuid.uuid4()}"
        _call(channel, f"{LEASES}/Create", "Empty", "NewLease", id=lease)
        seconds = containerd.LONG_DEADLINE
        _call(
            channel, f"{LEASES}/Delete", "Empty", "OldLease", id=lease, sync=True, seconds=seconds
        )
    return stale


def _needs_snapfs(digest: str, blobs: dict[str, dict[str, str]]) -> bool:
    """Return whether a manifest, or one in an index, lacks layers and is unpacked only here."""
    labels = blobs.get(digest, {})
    if not (config := labels.get(CONFIG)):
        children = (child for key, child in labels.items() if key.startswith(CHILD))
        return any(_needs_snapfs(child, blobs) for child in children)
    unpacked = [key for key in blobs.get(config, {}) if key.startswith(UNPACKED)]
    return unpacked == [UNPACKED + NAME] and not containerd.has_layers(labels, blobs)
