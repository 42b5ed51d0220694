"""What containerd has on record for snapfs: its handler, its pods and its images."""

import json
import uuid
from contextlib import suppress
from typing import Any

from snapfs.errors import NotFoundError
from snapfs.node import containerd
from snapfs.node.containerd import CONTENT, CRI_RUNTIME, Message
from snapfs.node.install.handler import NAME

_IMAGES = "containerd.services.images.v1.Images"
_LEASES = "containerd.services.leases.v1.Leases"
_NAMESPACE = (("containerd-namespace", containerd.CRI_NAMESPACE),)
_SECONDS = 120  # A call that waits for containerd's garbage collection removes whole images.

# containerd keeps these labels on an image's blobs, to tell its garbage collector what they need.
_CHILD = "containerd.io/gc.ref.content."
_LAYER = f"{_CHILD}l."
_UNPACKED = "containerd.io/gc.ref.snapshot."
_OWN_LABEL = f"labels.{_UNPACKED}{NAME}"

_MESSAGES = containerd.declare(
    {
        "Empty": {},
        "Label": {"key": (1, "string"), "value": (2, "string")},
        "Mask": {"paths": (1, "*string")},
        "StatusRequest": {"verbose": (1, "int32")},
        "StatusReply": {"info": (2, "*Label")},
        "PodName": {"name": (1, "string"), "namespace": (3, "string")},
        "Pod": {"metadata": (2, "PodName"), "runtime_handler": (7, "string")},
        "Pods": {"items": (1, "*Pod")},
        "Target": {"digest": (2, "string")},
        "Image": {"name": (1, "string"), "target": (3, "Target")},
        "Images": {"images": (1, "*Image")},
        "Blob": {"digest": (1, "string"), "labels": (5, "*Label")},
        "Blobs": {"info": (1, "*Blob")},
        "BlobUpdate": {"info": (1, "Blob"), "update_mask": (2, "Mask")},
        "Named": {"name": (1, "string"), "sync": (2, "int32")},
    }
)


def handlers(address: str) -> dict[str, Any]:
    """Return the handlers that containerd has loaded."""
    with containerd.connected(address, "its handlers") as channel:
        reply = _call(channel, f"{CRI_RUNTIME}/Status", "StatusReply", "StatusRequest", verbose=1)
    config = json.loads({item.key: item.value for item in reply.info}["config"])
    return dict(config["containerd"]["runtimes"])


def pods(address: str) -> list[str]:
    """Return the pods of snapfs's handler, including those that have ended but still exist."""
    with containerd.connected(address, "its pods") as channel:
        found = _call(channel, f"{CRI_RUNTIME}/ListPodSandbox", "Pods").items
    names = (pod.metadata for pod in found if pod.runtime_handler == NAME)
    return sorted({f"{name.namespace}/{name.name}" for name in names})


def release_images(address: str) -> list[str]:
    """Make containerd forget the snapshotter's layers, and return the images that this removed.

    An image goes if it can't be run without the snapshotter. kubelet pulls it again on demand.
    """
    with containerd.connected(address, "its images") as channel:
        send = channel.unary_stream(f"/{CONTENT}/List", bytes, _MESSAGES["Blobs"].FromString)
        blobs = {
            blob.digest: {label.key: label.value for label in blob.labels}
            for reply in send(b"", timeout=_SECONDS, metadata=_NAMESPACE)
            for blob in reply.info
        }
        images = _call(channel, f"{_IMAGES}/List", "Images").images
        stale = [image.name for image in images if _needs_snapfs(image.target.digest, blobs)]
        for name in stale:
            _call(channel, f"{_IMAGES}/Delete", "Empty", "Named", name=name)
    for digest in (digest for digest in blobs if _UNPACKED + NAME in blobs[digest]):
        change = {"info": {"digest": digest}, "update_mask": {"paths": [_OWN_LABEL]}}
        # The garbage collector may have taken the blob of a removed image by now.
        with suppress(NotFoundError), containerd.connected(address, "an image") as channel:
            _call(channel, f"{CONTENT}/Update", "Empty", "BlobUpdate", **change)
    with containerd.connected(address, "its garbage") as channel:
        # Deleting a lease is the API's one way to wait for a garbage collection.
        lease = f"snapfs-{uuid.uuid4()}"
        _call(channel, f"{_LEASES}/Create", "Empty", "Named", name=lease)
        _call(channel, f"{_LEASES}/Delete", "Empty", "Named", name=lease, sync=1)
    return stale


def _needs_snapfs(digest: str, blobs: dict[str, dict[str, str]]) -> bool:
    """Return whether a manifest, or one in an index, lacks layers and is unpacked only here."""
    labels = blobs.get(digest, {})
    if not (config := labels.get(f"{_CHILD}config")):
        children = (child for key, child in labels.items() if key.startswith(_CHILD))
        return any(_needs_snapfs(child, blobs) for child in children)
    unpacked = [key for key in blobs.get(config, {}) if key.startswith(_UNPACKED)]
    layers = [child for key, child in labels.items() if key.startswith(_LAYER)]
    return unpacked == [_UNPACKED + NAME] and not (layers and blobs.keys() >= set(layers))


def _call(channel: Any, method: str, reply: str, kind: str = "Empty", **fields: Any) -> Message:
    request = _MESSAGES[kind](**fields).SerializeToString()
    send = channel.unary_unary(f"/{method}", bytes, _MESSAGES[reply].FromString)
    seconds = _SECONDS if fields.get("sync") else 2 * containerd.DEADLINE
    return send(request, timeout=seconds, metadata=_NAMESPACE)
