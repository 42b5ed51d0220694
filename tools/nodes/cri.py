"""A client of the Container Runtime Interface. Its protocol is .tools/cri-api/api.proto."""

import functools

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tools.nodes.node import Node, tool
from tools.nodes.pods import Pod

# Without these, gRPC waits for seconds before it tries a restarted containerd again.
_RECONNECT = [(f"grpc.{name}_reconnect_backoff_ms", 100) for name in ("initial", "max")]


class CriError(Exception):
    def __init__(self, method: str, code: grpc.StatusCode, details: str) -> None:
        super().__init__(f"{method}: {code.name}: {details}")
        self.code = code


@functools.cache
def _methods() -> dict:
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(tool("cri-api/api.pb").read_bytes()).file
    pool = descriptor_pool.DescriptorPool()
    services = pool.AddSerializedFile(file.SerializeToString()).services_by_name.values()
    return {method.name: method for service in services for method in service.methods}


class Cri:
    def __init__(self, node: Node, socket: str) -> None:
        self.node = node
        options = [*_RECONNECT, ("grpc.enable_http_proxy", 0), ("grpc.default_authority", "cri")]
        self._channel = grpc.insecure_channel(f"unix:{node.path(socket)}", options)

    def close(self) -> None:
        self._channel.close()

    def call(self, name: str, /, seconds: float = 120, **fields):
        """Call any method. Nested messages are given as dicts, and enums by their names."""
        method = _methods()[name]
        request, reply = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        function = self._channel.unary_unary(
            f"/{method.containing_service.full_name}/{name}",
            request.SerializeToString,
            reply.FromString,
        )
        try:
            return function(request(**fields), timeout=seconds)
        except grpc.RpcError as error:
            raise CriError(name, error.code(), error.details()) from None

    def ready(self) -> bool:
        try:
            conditions = {item.type: item.status for item in self.call("Status").status.conditions}
        except CriError:
            return False
        return conditions["RuntimeReady"] and conditions["NetworkReady"]

    def image(self, name: str):
        """Return the status of an image, or None if the node lacks it."""
        reply = self.call("ImageStatus", image={"image": name})
        return reply.image if reply.HasField("image") else None

    def remove_image(self, name: str) -> None:
        self.call("RemoveImage", image={"image": name})

    def pod(self, name: str, **options) -> Pod:
        """Run a pod's sandbox. As a context manager, the pod is removed afterwards."""
        return Pod(self, name, **options)
