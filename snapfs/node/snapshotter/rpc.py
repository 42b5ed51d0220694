"""containerd's snapshotter service over gRPC. Each message becomes a call of `Snapshotter`."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from snapfs.errors import NotFoundError, SnapfsError, UsageError
from snapfs.node.containerd import MESSAGES, SNAPSHOTS, Message
from snapfs.node.snapshotter.calls import TARGET_LABEL, MountSpec, Snapshotter
from snapfs.node.snapshotter.layers import ExistsError, LayerKind, NodeLayer, StateError
from snapfs.telemetry.logs import redact

log = logging.getLogger(__name__)

# containerd acts on these codes, and only shows the text of any other failure.
_CODES: dict[type[Exception], grpc.StatusCode] = {
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    ExistsError: grpc.StatusCode.ALREADY_EXISTS,
    StateError: grpc.StatusCode.FAILED_PRECONDITION,
    UsageError: grpc.StatusCode.INVALID_ARGUMENT,
}
# A layer can have many KiB of labels, and gRPC limits a message to a few MiB.
_LAYERS_IN_A_REPLY = 20
# The only filter that containerd sends, after a layer was skipped. It checks the answer itself.
_BY_TARGET = re.compile(rf'labels\."{re.escape(TARGET_LABEL)}"==([\w:]+),.*')

Fields = dict[str, Any]  # Those of a reply.


def handler(snapshotter: Snapshotter) -> grpc.GenericRpcHandler:
    layers = snapshotter.layers

    def prepare(request: Message, kind: LayerKind = LayerKind.ACTIVE) -> Fields:
        new = NodeLayer(name=request.key, parent=request.parent, kind=kind, labels=_labels(request))
        return _mounts(snapshotter.prepare(new))

    def commit(request: Message) -> None:
        snapshotter.commit(request.key, request.name, _labels(request))

    def update(request: Message) -> Fields:
        info, paths = request.info, request.update_mask.paths
        return {"info": _info(snapshotter.update(info.name, _labels(info), paths))}

    def usage(request: Message) -> Fields:
        size, inodes = snapshotter.usage(request.key)
        return {"size": size, "inodes": inodes}

    def listing(request: Message, _: grpc.ServicerContext) -> Iterator[Message]:
        found = list(layers)
        if len(request.filters) == 1 and (wanted := _BY_TARGET.fullmatch(request.filters[0])):
            found = [layer for layer in found if layer.chain == wanted[1]]
        for start in range(0, len(found), _LAYERS_IN_A_REPLY):
            yield MESSAGES["ListReply"](info=map(_info, found[start : start + _LAYERS_IN_A_REPLY]))

    methods = {
        "Prepare": _unary("PrepareRequest", "MountsReply", prepare),
        "View": _unary("PrepareRequest", "MountsReply", lambda r: prepare(r, LayerKind.VIEW)),
        "Mounts": _unary("KeyRequest", "MountsReply", lambda r: _mounts(snapshotter.mounts(r.key))),
        "Commit": _unary("CommitRequest", "Empty", commit),
        "Remove": _unary("KeyRequest", "Empty", lambda r: layers.remove(r.key)),
        "Stat": _unary("KeyRequest", "InfoReply", lambda r: {"info": _info(layers[r.key])}),
        "Update": _unary("UpdateRequest", "InfoReply", update),
        "Usage": _unary("KeyRequest", "UsageReply", usage),
        # containerd calls this after each round of removals, once it has released its lock.
        "Cleanup": _unary("Empty", "Empty", lambda _: layers.sweep()),
        "List": grpc.unary_stream_rpc_method_handler(
            listing, MESSAGES["ListRequest"].FromString, MESSAGES["ListReply"].SerializeToString
        ),
    }
    return grpc.method_handlers_generic_handler(SNAPSHOTS, methods)


def _unary(
    request: str, reply: str, call: Callable[[Message], Fields | None]
) -> "grpc.RpcMethodHandler[Any, Any]":
    def answer(message: Message, context: grpc.ServicerContext) -> Message:
        with _translated(context):
            return MESSAGES[reply](**call(message) or {})

    return grpc.unary_unary_rpc_method_handler(
        answer, MESSAGES[request].FromString, MESSAGES[reply].SerializeToString
    )


@contextmanager
def _translated(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) not in _CODES:
            log.error("%s", error, exc_info=not isinstance(error, SnapfsError | OSError))
        context.abort(_CODES.get(type(error), grpc.StatusCode.UNKNOWN), redact(str(error))[:2000])


def _labels(message: Message) -> dict[str, str]:
    return {label.key: label.value for label in message.labels}


def _mounts(mount: MountSpec) -> Fields:
    return {"mounts": [mount._asdict()]}


def _info(layer: NodeLayer) -> Fields:
    def time(nanoseconds: int) -> Fields:
        return {"seconds": nanoseconds // 10**9, "nanos": nanoseconds % 10**9}

    return {
        "name": layer.name,
        "parent": layer.parent,
        "kind": int(layer.kind),
        "created_at": time(layer.created),
        "updated_at": time(layer.updated),
        "labels": [{"key": key, "value": value} for key, value in layer.labels.items()],
    }
