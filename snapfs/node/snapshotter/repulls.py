"""Having kubelet pull a lazy image again, when the node turns out to need its real layers.

containerd keeps one record of an image for all snapshotters. So for a pod of another runtime,
kubelet finds a lazy image present, and containerd then fails to unpack layers that it never
downloaded. Only kubelet has the credentials to download them, and it does so at its next try if the
image's record is gone. The same cures an image that the store has lost, or can't supply for now.
"""

import logging
import re
import threading
from contextlib import suppress

import grpc

from snapfs.errors import SnapfsError
from snapfs.node import containerd
from snapfs.node.snapshotter.layers import Layers
from snapfs.node.snapshotter.metrics import Metrics

log = logging.getLogger(__name__)

# The pause before following containerd's events again, after it has stopped.
PAUSE_SECONDS = 1.0
# A snapshot with such a key is removed only if its layer could not be unpacked.
_UNPACKING = re.compile(r"extract-\S+ (sha256:[0-9a-f]{64})")


class Repulls:
    def __init__(self, containerd_socket: str, layers: Layers, metrics: Metrics) -> None:
        self._containerd, self._layers, self._metrics = containerd_socket, layers, metrics
        self._channel = containerd.open_channel(containerd_socket)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="events", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def ask_for(self, chain: str) -> None:
        """Remove the images that have this layer. It can't wait, as containerd may call us back."""
        threading.Thread(target=self._remove, args=[chain], name="repull", daemon=True).start()

    def _watch(self) -> None:
        while not self._closed.is_set():
            with suppress(grpc.RpcError, ValueError):  # The second is for a closed channel.
                for event in containerd.removals(self._channel):
                    failed = _UNPACKING.fullmatch(event.key)
                    if failed and any(one.lazy and one.chain == failed[1] for one in self._layers):
                        log.warning("%s needs lazy layer %s", event.snapshotter, failed[1])
                        self._remove(failed[1])
            self._closed.wait(PAUSE_SECONDS)

    def _remove(self, chain: str) -> None:
        # An image that only another snapshotter has unpacked doesn't depend on a lazy layer.
        ours = {layer.chain for layer in self._layers}
        try:
            for name in containerd.remove_images(self._containerd, chain, ours):
                log.warning("removed the lazy image %s, so that kubelet pulls it again", name)
                self._metrics.count("repulled")
        except SnapfsError as error:
            log.warning("can't remove a lazy image. Use `crictl rmi`. The cause: %s", error)
