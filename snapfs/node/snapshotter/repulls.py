"""Acting when containerd fails to unpack an image, so that kubelet's next try succeeds.

containerd keeps one record of an image for all snapshotters. So for a pod of another runtime,
kubelet finds a lazy image present, and containerd then fails to unpack layers that it never
downloaded. Only kubelet has the credentials to download them, and it does so at its next try if the
image's record is gone. The same cures an image that the store has lost, or can't supply for now.

An image that can't be unpacked into this snapshotter is copied instead, if `recovery` can do that.
"""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import grpc

from snapfs.errors import SnapfsError
from snapfs.node import containerd
from snapfs.node.containerd import Message
from snapfs.node.images import is_pause
from snapfs.node.install.handler import NAME
from snapfs.node.snapshotter import recovery
from snapfs.node.snapshotter.layers import Layers
from snapfs.node.snapshotter.metrics import Metrics

log = logging.getLogger(__name__)

# The pause before asking containerd again, after it has stopped or refused.
PAUSE_SECONDS = 1.0
# A snapshot with such a key is removed only if its layer could not be downloaded or unpacked.
_UNPACKING = re.compile(r"extract-\S+ (sha256:[0-9a-f]{64})")


class Repulls:
    def __init__(self, containerd_socket: str, layers: Layers, metrics: Metrics) -> None:
        self._layers, self._metrics = layers, metrics
        self._channel = containerd.open_channel(containerd_socket)
        self._closed = threading.Event()
        self._copying = threading.Lock()

    def start(self) -> None:
        """Call this once the snapshotter is served, since containerd will call it back."""
        _in_background(self._watch)
        _in_background(self._get_ready)

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def ask_for(self, chain: str) -> None:
        """Remove the images that have this layer. It can't wait, as containerd may call us back."""
        _in_background(self._remove_lazy, chain, "")

    def _get_ready(self) -> None:
        """Make the first sandbox start at its first try. containerd may not know us yet."""
        while not self._closed.is_set():
            with self._copying, self._reported(), suppress(grpc.RpcError):
                recovery.forget_lost(self._channel)
                log.info("containerd's records match this node's layers")
                for image, chains in recovery.stranded(self._channel):
                    if image.pinned or any(map(is_pause, image.repo_tags)):
                        with self._reported():  # The sandbox that needs it tries again.
                            self._bring(image, chains)
                return
            self._closed.wait(PAUSE_SECONDS)

    def _watch(self) -> None:
        while not self._closed.is_set():
            # A pull labels its snapshots with the image, which can be read only while they exist.
            pulls: dict[str, str] = {}
            with suppress(grpc.RpcError, ValueError):  # The second is for a closed channel.
                for verb, event in containerd.snapshot_events(self._channel):
                    if not (unpacking := _UNPACKING.fullmatch(event.key)):
                        continue
                    chain, id = unpacking[1], pulls.pop(event.key, "")
                    is_ours = event.snapshotter == NAME
                    if not is_ours and not any(o.lazy and o.chain == chain for o in self._layers):
                        continue
                    if verb == "prepare":
                        pulls[event.key] = containerd.image_being_pulled(self._channel, event)
                    elif verb == "remove":
                        _in_background(self._supply if is_ours else self._remove_lazy, chain, id)
            self._closed.wait(PAUSE_SECONDS)

    def _supply(self, chain: str, id: str) -> None:
        """`id` is that of the image that needed the layer, or "" if it could be any."""
        with self._copying, self._reported():
            for image, chains in recovery.stranded(self._channel):
                if chain in chains and id in ("", image.id):
                    with self._reported():
                        if not self._bring(image, chains):
                            self._remove(image)

    def _bring(self, image: Message, chains: list[str]) -> bool:
        if is_there := recovery.has(self._channel, recovery.SOURCE, chains[-1]):
            recovery.copy(self._channel, image, chains)
            self._metrics.count("copied")
        return is_there

    def _remove_lazy(self, chain: str, id: str) -> None:
        # An image that only another snapshotter has unpacked doesn't depend on a lazy layer.
        ours = {layer.chain for layer in self._layers}
        with self._reported():
            affected = [
                image
                for image, chains in containerd.images(self._channel)
                if chain in chains and chains[-1] in ours and id in ("", image.id)
            ]
            if not affected:
                log.info("layer %s could not be unpacked, but no lazy image is at fault", chain)
            for image in affected:
                self._remove(image)

    def _remove(self, image: Message) -> None:
        """Containers that were made from the image keep running."""
        name = containerd.name_of(image)
        if image.pinned or not image.repo_digests:
            log.warning("%s lacks layers, but is pinned or imported. Import it again.", name)
            return
        containerd.remove_image(self._channel, image.id)
        log.warning("removed the image %s, so that kubelet pulls it again", name)
        self._metrics.count("repulled")

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, SnapfsError, ValueError) as error:
            if not self._closed.is_set():
                cause = error.details() if isinstance(error, grpc.RpcError) else error
                log.warning("can't recover an image. Remove it with `crictl rmi`: %s", cause)


def _in_background(work: Callable[..., None], *arguments: str) -> None:
    threading.Thread(target=work, args=arguments, name="repull", daemon=True).start()
