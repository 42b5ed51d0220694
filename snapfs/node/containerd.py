"""The part of containerd's gRPC API that snapfs calls or serves.

The messages are declared here by their field numbers, which containerd keeps stable. A field that
is left out is skipped when it arrives. Loading this module takes about 0.1 s.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import grpc
import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from snapfs.errors import NotFoundError, SnapfsError

SNAPSHOTS = "containerd.services.snapshots.v1.Snapshots"
CONTAINERS = "containerd.services.containers.v1.Containers"
CONTENT = "containerd.services.content.v1.Content"
IMAGES = "containerd.services.images.v1.Images"
EVENTS = "containerd.services.events.v1.Events"
LEASES = "containerd.services.leases.v1.Leases"
CRI_IMAGES = "runtime.v1.ImageService"
CRI_RUNTIME = "runtime.v1.RuntimeService"
CRI_NAMESPACE = "k8s.io"
# containerd answers from its own database in a few milliseconds, unless the node is overloaded.
DEADLINE = 5.0
LONG_DEADLINE = 120.0  # For a call that goes through all images, like a garbage collection.
MAX_DOCUMENT = 16 << 20  # Bytes in a manifest or a configuration. Real ones have a few thousand.

# containerd keeps these labels on an image's blobs, to tell its garbage collector what they need.
CHILD = "containerd.io/gc.ref.content."
CONFIG = f"{CHILD}config"
UNPACKED = "containerd.io/gc.ref.snapshot."
# A pull puts this one on each snapshot that it prepares.
MANIFEST_LABEL = "containerd.io/snapshot/cri.manifest-digest"

T = TypeVar("T")
Message = Any  # The classes are made at run time, so a type checker knows none of their fields.

_NAMESPACE = "containerd-namespace"  # The header in which a call names one.
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bool": _Field.TYPE_BOOL,
    "bytes": _Field.TYPE_BYTES,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
    "string": _Field.TYPE_STRING,
}
_LABELS = "*Label"  # On the wire, a map is a list of pairs.

# Each field has its number and its type. A star makes it a list.
_MESSAGES: Mapping[str, Mapping[str, tuple[int, str]]] = {
    "Empty": {},
    "Label": {"key": (1, "string"), "value": (2, "string")},
    "Time": {"seconds": (1, "int64"), "nanos": (2, "int32")},
    "Mask": {"paths": (1, "*string")},
    "Mount": {"type": (1, "string"), "source": (2, "string"), "options": (4, "*string")},
    "Info": {
        "name": (1, "string"),
        "parent": (2, "string"),
        "kind": (3, "int32"),
        "created_at": (4, "Time"),
        "updated_at": (5, "Time"),
        "labels": (6, _LABELS),
    },
    "KeyRequest": {"snapshotter": (1, "string"), "key": (2, "string")},
    "PrepareRequest": {
        "snapshotter": (1, "string"),
        "key": (2, "string"),
        "parent": (3, "string"),
        "labels": (4, _LABELS),
    },
    "CommitRequest": {
        "snapshotter": (1, "string"),
        "name": (2, "string"),
        "key": (3, "string"),
        "labels": (4, _LABELS),
    },
    "UpdateRequest": {"info": (2, "Info"), "update_mask": (3, "Mask")},
    "ListRequest": {"snapshotter": (1, "string"), "filters": (2, "*string")},
    "MountsReply": {"mounts": (1, "*Mount")},
    "InfoReply": {"info": (1, "Info")},
    "ListReply": {"info": (1, "*Info")},
    "UsageReply": {"size": (1, "int64"), "inodes": (2, "int64")},
    "Container": {"snapshotter": (6, "string"), "snapshot_key": (7, "string")},
    "ContainerRequest": {"id": (1, "string")},
    "ContainerReply": {"container": (1, "Container")},
    "ContainersReply": {"containers": (1, "*Container")},
    "Blob": {"digest": (1, "string"), "labels": (5, _LABELS)},
    "BlobsReply": {"info": (1, "*Blob")},
    "BlobUpdate": {"info": (1, "Blob"), "update_mask": (2, "Mask")},
    "NewLease": {"id": (1, "string"), "labels": (3, _LABELS)},
    "OldLease": {"id": (1, "string"), "sync": (2, "bool")},
    "ContentRequest": {"digest": (1, "string"), "size": (3, "int64")},
    "ContentReply": {"data": (2, "bytes")},
    "SubscribeRequest": {"filters": (1, "*string")},
    "Envelope": {"namespace": (2, "string"), "topic": (3, "string"), "event": (4, "Any")},
    "Any": {"value": (2, "bytes")},
    "SnapshotEvent": {"key": (1, "string"), "snapshotter": (5, "string")},
    "Image": {
        "id": (1, "string"),
        "repo_tags": (2, "*string"),
        "repo_digests": (3, "*string"),
        "pinned": (8, "bool"),
    },
    "StatusRequest": {"verbose": (1, "bool")},
    "StatusReply": {"info": (2, _LABELS)},
    "PodName": {"name": (1, "string"), "namespace": (3, "string")},
    "Pod": {"metadata": (2, "PodName"), "runtime_handler": (7, "string")},
    "PodsReply": {"items": (1, "*Pod")},
    "Target": {"digest": (2, "string")},
    "ImageRecord": {"name": (1, "string"), "target": (3, "Target")},
    "ImageRecordsReply": {"images": (1, "*ImageRecord")},
    "VersionReply": {"runtime_version": (3, "string")},
    "ImagesReply": {"images": (1, "*Image")},
    "ImageSpec": {"image": (1, "string")},
    "ImageRequest": {"image": (1, "ImageSpec")},
}


def _declare(messages: Mapping[str, Mapping[str, tuple[int, str]]]) -> dict[str, type[Message]]:
    """Return a class for each message of a table like the one above."""
    file = descriptor_pb2.FileDescriptorProto(name="snapfs.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            label = _Field.LABEL_REPEATED if kind.startswith("*") else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if (kind := kind.removeprefix("*")) in _SCALARS:
                field.type = _SCALARS[kind]
            else:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages
    }


MESSAGES = _declare(_MESSAGES)


def chain_of(address: str, namespace: str, container_id: str) -> str:
    """Return the chain id of a container's image, whichever snapshotter holds its layers.

    `address` is the path of containerd's socket, and `namespace` is one of containerd's.
    """
    with connected(address, f"the image of container {container_id[:64]}") as channel:
        ask = partial(call, channel, namespace=namespace)
        reply = ask(f"{CONTAINERS}/Get", "ContainerReply", "ContainerRequest", id=container_id)
        chain = ""
        if key := reply.container.snapshot_key:
            fields = {"snapshotter": reply.container.snapshotter, "key": key}
            chain = ask(f"{SNAPSHOTS}/Stat", "InfoReply", "KeyRequest", **fields).info.parent
    if not chain:
        raise NotFoundError(f"containerd didn't make container {container_id[:64]} from an image.")
    return str(chain)


def chains_of_manifest(address: str, namespace: str, manifest: str) -> list[str]:
    """Return the chain id of each layer of an image that is being pulled, from the lowest up.

    containerd has fetched the manifest and the configuration before it asks for the first layer.
    """
    with connected(address, f"the layers of manifest {manifest[:80]}") as channel:
        configuration = _read(channel, namespace, manifest, _Manifest).config.digest
        return _chains(channel, namespace, configuration)


def images(channel: grpc.Channel) -> Iterator[tuple[Message, list[str]]]:
    """Yield each of kubelet's images that has layers, with their chain ids from the lowest up."""
    for image in call(channel, f"{CRI_IMAGES}/ListImages", "ImagesReply").images:
        try:
            # An image's id is the digest of its configuration.
            chains = _chains(channel, CRI_NAMESPACE, image.id)
        except NotFoundError:
            continue
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                raise
            continue  # It has just been removed.
        if chains:
            yield image, chains


def name_of(image: Message) -> str:
    return str([*image.repo_tags, *image.repo_digests, image.id][0])


def remove_image(channel: grpc.Channel, id: str) -> None:
    call(channel, f"{CRI_IMAGES}/RemoveImage", "Empty", "ImageRequest", image={"image": id})


def image_being_pulled(channel: grpc.Channel, event: Message) -> str:
    """Return the id of the image for which a snapshot was prepared, or "" if nothing tells."""
    with suppress(grpc.RpcError, NotFoundError):
        fields = {"snapshotter": event.snapshotter, "key": event.key}
        for label in call(
            channel, f"{SNAPSHOTS}/Stat", "InfoReply", "KeyRequest", **fields
        ).info.labels:
            if label.key == MANIFEST_LABEL:
                return _read(channel, CRI_NAMESPACE, label.value, _Manifest).config.digest
    return ""


def blob_labels(channel: grpc.Channel) -> dict[str, dict[str, str]]:
    """Return the labels of each of kubelet's blobs, by its digest."""
    send = channel.unary_stream(f"/{CONTENT}/List", bytes, MESSAGES["BlobsReply"].FromString)
    return {
        blob.digest: {label.key: label.value for label in blob.labels}
        for reply in send(b"", timeout=LONG_DEADLINE, metadata=((_NAMESPACE, CRI_NAMESPACE),))
        for blob in reply.info
    }


def set_unpacked(channel: grpc.Channel, id: str, snapshotter: str, chain: str) -> None:
    """Have containerd keep a snapshot for as long as an image. An empty `chain` undoes that."""
    label = UNPACKED + snapshotter
    blob = {"digest": id, "labels": [{"key": label, "value": chain}]}
    mask = {"paths": [f"labels.{label}"]}
    call(channel, f"{CONTENT}/Update", "Empty", "BlobUpdate", info=blob, update_mask=mask)


def has_layers(labels: Mapping[str, str], blobs: Mapping[str, object]) -> bool:
    """Say whether containerd has the blobs of all layers of the manifest with these labels."""
    layers = [child for key, child in labels.items() if key.startswith(f"{CHILD}l.")]
    return bool(layers) and all(layer in blobs for layer in layers)


def cri_version(address: str) -> str:
    """Return containerd's version, or "" if it doesn't serve the CRI."""
    with connected(address, "its version") as channel:
        try:
            reply = call(channel, f"{CRI_RUNTIME}/Version", "VersionReply")
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            return ""
    return str(reply.runtime_version) or "0"


def snapshotter_failure(address: str, snapshotter: str) -> str:
    """Return why a snapshotter doesn't answer, or "". The socket is its own, or containerd's."""
    fields = {"snapshotter": snapshotter, "key": "no such layer"}
    try:
        with open_channel(address) as channel:
            call(channel, f"{SNAPSHOTS}/Stat", "InfoReply", "KeyRequest", **fields)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            return str(error.details()).rpartition(": ")[2]
    return ""


def snapshot_events(channel: grpc.Channel) -> Iterator[tuple[str, Message]]:
    """Yield "prepare", "commit" or "remove" with each event of kubelet's snapshots."""
    request = MESSAGES["SubscribeRequest"](filters=['topic~="^/snapshot/"'])
    send = channel.unary_stream(f"/{EVENTS}/Subscribe", _serialize, MESSAGES["Envelope"].FromString)
    for envelope in send(request, wait_for_ready=True):
        if envelope.namespace == CRI_NAMESPACE:
            event = MESSAGES["SnapshotEvent"].FromString(envelope.event.value)
            yield envelope.topic.rpartition("/")[2], event


def call(
    channel: grpc.Channel,
    method: str,
    reply: str,
    request: str = "Empty",
    /,
    **fields: Any,
) -> Message:
    """Send a request with these fields. `namespace`, `lease` and `seconds` are for the call."""
    headers = [(_NAMESPACE, fields.pop("namespace", CRI_NAMESPACE))]
    if lease := fields.pop("lease", ""):
        headers.append(("containerd-lease", lease))
    seconds = fields.pop("seconds", DEADLINE)
    send = channel.unary_unary(f"/{method}", _serialize, MESSAGES[reply].FromString)
    return send(MESSAGES[request](**fields), timeout=seconds, metadata=tuple(headers))


def open_channel(address: str) -> grpc.Channel:
    options = [
        ("grpc.enable_http_proxy", 0),  # It would apply even to a Unix socket.
        ("grpc.default_authority", "localhost"),
        ("grpc.max_receive_message_length", MAX_DOCUMENT),  # A full node's list of containers.
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Otherwise a new channel shares another's pause after a failure to connect.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.insecure_channel(f"unix:{quote(address.removeprefix('unix://'))}", options)


@contextmanager
def connected(address: str, subject: str) -> Iterator[grpc.Channel]:
    """Yield a channel to containerd. A call that fails in the block raises `SnapfsError`."""
    try:
        with open_channel(address) as channel:
            yield channel
    except grpc.RpcError as error:
        kind = NotFoundError if error.code() == grpc.StatusCode.NOT_FOUND else SnapfsError
        raise kind(f"containerd at {address} didn't name {subject}: {error.details()}") from None


class _Descriptor(msgspec.Struct):
    digest: str


class _Manifest(msgspec.Struct):
    config: _Descriptor


class _Rootfs(msgspec.Struct):
    diff_ids: list[str] | None = None


class _Configuration(msgspec.Struct):
    rootfs: _Rootfs


def _chains(channel: grpc.Channel, namespace: str, configuration: str) -> list[str]:
    chains: list[str] = []
    for diff in _read(channel, namespace, configuration, _Configuration).rootfs.diff_ids or ():
        joined = f"{chains[-1]} {diff}".encode() if chains else b""
        chains.append(f"sha256:{hashlib.sha256(joined).hexdigest()}" if chains else diff)
    return chains


def _read(channel: grpc.Channel, namespace: str, digest: str, shape: type[T]) -> T:
    """Read a document from containerd's content store."""
    send = channel.unary_stream(f"/{CONTENT}/Read", _serialize, MESSAGES["ContentReply"].FromString)
    request = MESSAGES["ContentRequest"](digest=digest, size=MAX_DOCUMENT)
    try:
        parts = send(request, timeout=DEADLINE, metadata=((_NAMESPACE, namespace),))
        return msgspec.json.decode(b"".join(part.data for part in parts), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise NotFoundError(f"{digest[:80]} doesn't describe an image: {error}") from None


def _serialize(message: Message) -> bytes:
    return bytes(message.SerializeToString())
