"""The operations of `snapfs node`, on a Kubernetes node."""

import os
from collections.abc import Callable
from typing import TypedDict

from snapfs.api.base import StrPath, Verbs

SOCKET = "/run/snapfs/snapshotter.sock"
CONTAINERD = "/run/containerd/containerd.sock"


class NodeService(TypedDict):
    socket: str
    root: str  # The folder of the layers, which containerd's configuration names too.
    mountpoint: str


class NodeMountStopped(TypedDict):
    mountpoint: str
    was_mounted: bool


class NodeVerbs(Verbs):
    def node(
        self,
        *,
        socket: StrPath = SOCKET,
        containerd: StrPath = CONTAINERD,
        on_ready: Callable[[NodeService], None] | None = None,
    ) -> None:
        """Serve containerd as a snapshotter whose images come lazily from the store.

        This needs root, and runs until an exception such as KeyboardInterrupt ends it. The mount
        of the images stays, so that running pods keep their files.
        """
        from snapfs.node import service

        path = os.path.abspath(os.fsdecode(socket).removeprefix("unix://"))
        with service.running(self._settings, path, os.fsdecode(containerd)) as running:
            if on_ready:
                on_ready(NodeService(socket=path, root=running.root, mountpoint=running.mountpoint))
            running.wait()

    def stop_node_mount(self) -> NodeMountStopped:
        """End the mount that outlives `node`. Pods that use it keep it until they have ended."""
        from snapfs.node import service

        mountpoint, was_mounted = service.stop_mount(self._settings)
        return NodeMountStopped(mountpoint=mountpoint, was_mounted=was_mounted)
