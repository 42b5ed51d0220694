"""The part of containerd's gRPC API that snapfs calls or serves.

The messages are declared here by their field numbers, which containerd keeps stable. A field that
is left out is skipped when it arrives. Loading this module takes about 0.1 s.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from snapfs.errors import NotFoundError, SnapfsError

SNAPSHOTS = "containerd.services.snapshots.v1.Snapshots"
CONTAINERS = "containerd.services.containers.v1.Containers"
CONTENT = "containerd.services.content.v1.Content"
# containerd answers from its own database in a few milliseconds, unless the node is overloaded.
DEADLINE = 5.0

Message = Any  # The classes are made at run time, so a type checker knows none of their fields.

_NAMESPACE = "containerd-namespace"  # The header in which a call names one.
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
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
    "ContentRequest": {"digest": (1, "string")},
    "ContentReply": {"data": (2, "bytes")},
}


def _declare() -> dict[str, type[Message]]:
    file = descriptor_pb2.FileDescriptorProto(name="snapfs.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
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
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name in _MESSAGES
    }


MESSAGES = _declare()


def chain_of(address: str, namespace: str, container_id: str) -> str:
    """Return the chain id of a container's image, whichever snapshotter holds its layers.

    `address` is the path of containerd's socket, and `namespace` is one of containerd's.
    """
    with _connected(address, f"the image of container {container_id[:64]}") as channel:

        def call(method: str, request: Message, reply: str) -> Message:
            send = channel.unary_unary(method, _serialize, MESSAGES[reply].FromString)
            return send(request, timeout=DEADLINE, metadata=((_NAMESPACE, namespace),))

        request = MESSAGES["ContainerRequest"](id=container_id)
        container = call(f"/{CONTAINERS}/Get", request, "ContainerReply").container
        chain = ""
        if container.snapshot_key:
            request = MESSAGES["KeyRequest"](
                snapshotter=container.snapshotter, key=container.snapshot_key
            )
            chain = call(f"/{SNAPSHOTS}/Stat", request, "InfoReply").info.parent
    if not chain:
        raise NotFoundError(f"containerd didn't make container {container_id[:64]} from an image.")
    return str(chain)


def chains_of_manifest(address: str, namespace: str, manifest: str) -> list[str]:
    """Return the chain id of each layer of an image that is being pulled, from the lowest up.

    containerd has fetched the manifest and the configuration before it asks for the first layer.
    """
    with _connected(address, f"the layers of manifest {manifest[:80]}") as channel:

        def read(digest: str) -> Any:
            request = MESSAGES["ContentRequest"](digest=digest)
            send = channel.unary_stream(
                f"/{CONTENT}/Read", _serialize, MESSAGES["ContentReply"].FromString
            )
            parts = send(request, timeout=DEADLINE, metadata=((_NAMESPACE, namespace),))
            return json.loads(b"".join(part.data for part in parts))

        chains: list[str] = []
        try:
            for diff in read(read(manifest)["config"]["digest"])["rootfs"]["diff_ids"]:
                joined = f"{chains[-1]} {diff}".encode() if chains else b""
                chains.append(f"sha256:{hashlib.sha256(joined).hexdigest()}" if chains else diff)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise SnapfsError(f"{manifest[:80]} is not an image's manifest: {error!r}") from None
    return [str(chain) for chain in chains]


def _serialize(message: Message) -> bytes:
    return bytes(message.SerializeToString())


@contextmanager
def _connected(address: str, subject: str) -> Iterator[grpc.Channel]:
    path = address.removeprefix("unix://")
    # gRPC would send even a Unix socket's calls to the proxy that the environment names.
    options = [("grpc.enable_http_proxy", 0), ("grpc.default_authority", "localhost")]
    try:
        with grpc.insecure_channel(f"unix:{path}", options) as channel:
            yield channel
    except grpc.RpcError as error:
        kind = NotFoundError if error.code() == grpc.StatusCode.NOT_FOUND else SnapfsError
        raise kind(f"containerd at {path} didn't name {subject}: {error.details()}") from None
