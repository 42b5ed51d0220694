"""The part of containerd's gRPC API that snapfs calls or serves.

The messages are declared here by their field numbers, which containerd keeps stable. A field that
is left out is skipped when it arrives. Loading this module takes about 0.1 s.
"""

import hashlib
from collections.abc import Container, Iterator, Mapping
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
EVENTS = "containerd.services.events.v1.Events"
CRI_IMAGES = "runtime.v1.ImageService"
CRI_RUNTIME = "runtime.v1.RuntimeService"
CRI_NAMESPACE = "k8s.io"
# containerd answers from its own database in a few milliseconds, unless the node is overloaded.
DEADLINE = 5.0
MAX_DOCUMENT = 16 << 20  # Bytes in a manifest or a configuration. Real ones have a few thousand.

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
    "PrepareRequest": {"key": (2, "string"), "parent": (3, "string"), "labels": (4, _LABELS)},
    "CommitRequest": {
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
    "ContentRequest": {"digest": (1, "string"), "size": (3, "int64")},
    "ContentReply": {"data": (2, "bytes")},
    "SubscribeRequest": {"filters": (1, "*string")},
    "Envelope": {"namespace": (2, "string"), "event": (4, "Any")},
    "Any": {"value": (2, "bytes")},
    "RemoveEvent": {"key": (1, "string"), "snapshotter": (5, "string")},
    "Image": {
        "id": (1, "string"),
        "repo_tags": (2, "*string"),
        "repo_digests": (3, "*string"),
        "pinned": (8, "bool"),
    },
    "VersionReply": {"runtime_version": (3, "string")},
    "ImagesReply": {"images": (1, "*Image")},
    "ImageSpec": {"image": (1, "string")},
    "ImageRequest": {"image": (1, "ImageSpec")},
}


def declare(messages: Mapping[str, Mapping[str, tuple[int, str]]]) -> dict[str, type[Message]]:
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


MESSAGES = declare(_MESSAGES)


def chain_of(address: str, namespace: str, container_id: str) -> str:
    """Return the chain id of a container's image, whichever snapshotter holds its layers.

    `address` is the path of containerd's socket, and `namespace` is one of containerd's.
    """
    with connected(address, f"the image of container {container_id[:64]}") as channel:
        request = MESSAGES["ContainerRequest"](id=container_id)
        found = _call(channel, namespace, f"{CONTAINERS}/Get", request, "ContainerReply").container
        chain = ""
        if found.snapshot_key:
            request = MESSAGES["KeyRequest"](snapshotter=found.snapshotter, key=found.snapshot_key)
            chain = _call(channel, namespace, f"{SNAPSHOTS}/Stat", request, "InfoReply").info.parent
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


def remove_images(address: str, chain: str, tops: Container[str]) -> list[str]:
    """Remove kubelet's images that have this layer and end in one of `tops`. Return their names.

    Containers that were made from them keep running. An image that is pinned stays, and so does
    one that was imported, since it can't be pulled again.
    """
    removed = []
    with connected(address, f"the images with layer {chain}") as channel:
        call = partial(_call, channel, CRI_NAMESPACE)
        listing = call(f"{CRI_IMAGES}/ListImages", MESSAGES["Empty"](), "ImagesReply")
        for image in (one for one in listing.images if one.repo_digests and not one.pinned):
            with suppress(NotFoundError):
                # An image's id is the digest of its configuration.
                chains = _chains(channel, CRI_NAMESPACE, image.id)
                if chain in chains and chains[-1] in tops:
                    request = MESSAGES["ImageRequest"](image={"image": image.id})
                    call(f"{CRI_IMAGES}/RemoveImage", request, "Empty")
                    removed.append([*image.repo_tags, *image.repo_digests][0])
    return removed


def cri_version(address: str) -> str:
    """Return containerd's version, or "" if it doesn't serve the CRI."""
    with connected(address, "its version") as channel:
        try:
            request = MESSAGES["Empty"]()
            reply = _call(channel, CRI_NAMESPACE, f"{CRI_RUNTIME}/Version", request, "VersionReply")
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            return ""
    return str(reply.runtime_version) or "0"


def snapshotter_failure(address: str, snapshotter: str) -> str:
    """Return why a snapshotter doesn't answer, or "". The socket is its own, or containerd's."""
    request = MESSAGES["KeyRequest"](snapshotter=snapshotter, key="no such layer")
    try:
        with open_channel(address) as channel:
            _call(channel, CRI_NAMESPACE, f"{SNAPSHOTS}/Stat", request, "InfoReply")
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            return str(error.details()).rpartition(": ")[2]
    return ""


def removals(channel: grpc.Channel) -> Iterator[Message]:
    """Yield an event for each of kubelet's snapshots that is removed, until the channel closes."""
    request = MESSAGES["SubscribeRequest"](filters=['topic=="/snapshot/remove"'])
    send = channel.unary_stream(f"/{EVENTS}/Subscribe", _serialize, MESSAGES["Envelope"].FromString)
    for envelope in send(request, wait_for_ready=True):
        if envelope.namespace == CRI_NAMESPACE:
            yield MESSAGES["RemoveEvent"].FromString(envelope.event.value)


def open_channel(address: str) -> grpc.Channel:
    options = [
        ("grpc.enable_http_proxy", 0),  # It would apply even to a Unix socket.
        ("grpc.default_authority", "localhost"),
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


def _call(channel: grpc.Channel, namespace: str, method: str, request: Message, reply: str) -> Any:
    send = channel.unary_unary(f"/{method}", _serialize, MESSAGES[reply].FromString)
    return send(request, timeout=DEADLINE, metadata=((_NAMESPACE, namespace),))


def _serialize(message: Message) -> bytes:
    return bytes(message.SerializeToString())
