"""Making images usable that containerd has on record, but can't give to the snapshotter.

containerd unpacks an image from its blobs. Under `discard_unpacked_layers` it has deleted those,
and the sandbox image may have no registry to come from. But overlayfs has the same layers under the
same chain ids, so they are copied from there. Each step goes through containerd, which then has the
layers on record as if it had unpacked them.
"""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import grpc

from snapfs.errors import NotFoundError, SnapfsError
from snapfs.node import containerd
from snapfs.node.containerd import CONTAINERS, LEASES, SNAPSHOTS, Message, call
from snapfs.node.install.handler import NAME
from snapfs.node.snapshotter.layers import NO_LAYER
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines

log = logging.getLogger(__name__)

SOURCE = "overlayfs"
# If the service is killed during a copy, containerd removes the remains after this time.
LEASE = timedelta(hours=6)
# Naming xattr makes a failure to copy one an error. Opaque folders are marked by them.
_COPY = "cp", "--archive", "--preserve=xattr", "--reflink=auto", "--no-target-directory", "--"


def stranded(channel: grpc.Channel) -> Iterator[tuple[Message, list[str]]]:
    """Yield kubelet's images that neither are in the snapshotter nor have all their blobs."""
    blobs = containerd.blob_labels(channel)
    whole = {
        labels.get(containerd.CONFIG)
        for labels in blobs.values()
        if containerd.has_layers(labels, blobs)
    }
    for image, chains in containerd.images(channel):
        if image.id not in whole and not has(channel, NAME, chains[-1]):
            yield image, chains


def has(channel: grpc.Channel, snapshotter: str, key: str) -> bool:
    return _absence(channel, snapshotter, key) is None


def copy(channel: grpc.Channel, image: Message, chains: list[str]) -> None:
    """Copy the layers that the snapshotter lacks, and have containerd keep them with the image."""
    with _leased(channel) as lease:
        for parent, chain in zip(["", *chains], chains, strict=False):
            if not has(channel, NAME, chain):
                _copy_layer(channel, lease, parent, chain)
        containerd.set_unpacked(channel, image.id, NAME, chains[-1])
    log.info("copied the image %s from %s", containerd.name_of(image), SOURCE)


def forget_lost(channel: grpc.Channel) -> None:
    """Remove containerd's records of layers that were lost with the state folder.

    While it has such a record, containerd neither uses that layer nor unpacks it again.
    """
    containers = call(channel, f"{CONTAINERS}/List", "ContainersReply").containers
    keys = [one.snapshot_key for one in containers if one.snapshotter == NAME]
    depths = {c: n for _, chains in containerd.images(channel) for n, c in enumerate(chains)}
    for key in (*keys, *sorted(depths, key=depths.__getitem__, reverse=True)):  # Children first.
        if NO_LAYER in (_absence(channel, NAME, key) or ""):
            log.warning("layer %s is gone from the state folder, so containerd must forget it", key)
            call(channel, f"{SNAPSHOTS}/Remove", "Empty", "KeyRequest", snapshotter=NAME, key=key)


def _absence(channel: grpc.Channel, snapshotter: str, key: str) -> str | None:
    """Return the message with which a snapshot isn't found, or None if it is."""
    try:
        call(channel, f"{SNAPSHOTS}/Stat", "Empty", "KeyRequest", snapshotter=snapshotter, key=key)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            raise
        return str(error.details())
    return None


def _copy_layer(channel: grpc.Channel, lease: str, parent: str, chain: str) -> None:
    key = f"copy-{uuid.uuid4()} {chain}"

    def send(method: str, reply: str, request: str, **fields: str) -> Message:
        return call(
            channel, f"{SNAPSHOTS}/{method}", reply, request, lease=lease, key=key, **fields
        )

    view = send("View", "MountsReply", "PrepareRequest", snapshotter=SOURCE, parent=chain)
    new = send("Prepare", "MountsReply", "PrepareRequest", snapshotter=NAME, parent=parent)
    try:
        done = deadlines.run([*_COPY, _top(view, "lowerdir="), _top(new, "upperdir=")])
    except (OSError, RestoreError) as error:
        raise SnapfsError(f"can't copy layer {chain}: {error}") from error
    if done.returncode:
        raise SnapfsError(f"can't copy layer {chain}: {done.stderr.strip()[:300]}")
    send("Commit", "Empty", "CommitRequest", snapshotter=NAME, name=chain)


def _top(reply: Message, option: str) -> str:
    """Return the first folder in an overlay's option. A lone layer is a bind mount instead."""
    mount = reply.mounts[0]
    found = (one.removeprefix(option) for one in mount.options if one.startswith(option))
    if not (folder := next(found, mount.source).partition(":")[0]).startswith("/"):
        raise NotFoundError(f"containerd gave a mount of the type {mount.type}, and no folder.")
    return str(folder)


@contextmanager
def _leased(channel: grpc.Channel) -> Iterator[str]:
    """Yield a lease. When it ends, containerd removes all that nothing else has come to hold."""
    id = f"snapfs-{uuid.uuid4()}"
    end = (datetime.now(UTC) + LEASE).isoformat(timespec="seconds")
    labels = [{"key": "containerd.io/gc.expire", "value": end}]
    call(channel, f"{LEASES}/Create", "Empty", "NewLease", id=id, labels=labels)
    try:
        yield id
    finally:
        with suppress(grpc.RpcError):
            call(channel, f"{LEASES}/Delete", "Empty", "OldLease", id=id)
