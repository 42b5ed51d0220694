"""Publishing the layers that this node had to pull, in the background, from the lowest up.

What is left to do is in the layers' records, so a restarted service carries on. But containerd
doesn't sync what it unpacks, and a power cut can leave a committed layer with empty files. So a
layer is published only during the boot that unpacked it.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import msgspec

from snapfs import protocol, text
from snapfs.errors import NotFoundError, ReadOnlyError, SnapfsError
from snapfs.node.snapshotter.layers import Layers, NodeLayer
from snapfs.node.snapshotter.metrics import Metrics
from snapfs.restore.linux.processes import boot_id
from snapfs.settings import Settings

log = logging.getLogger(__name__)

# Work begins once no layer has been committed for this long, so that the pod starts first.
QUIET_SECONDS = 1.0
# A starting pod gets ten times the share of a core that the publisher does.
NICENESS = 10
# The pause after a failure doubles from the first of these to the second.
FIRST_PAUSE, LONGEST_PAUSE = 5.0, 3600.0


class LayerJob(msgspec.Struct, kw_only=True):
    settings: Settings
    chain: str
    folder: str
    parent_chain: str  # Empty for an image's lowest layer.
    parent_id: str  # Set if the parent is lazy, since its ref may be gone.


class Done(protocol.Outcome, kw_only=True):
    uploaded_bytes: int | None = None  # None if the store had the layer already.


class Publishing:
    def __init__(self, settings: Settings, layers: Layers, metrics: Metrics, *, on: bool) -> None:
        self._settings, self._layers, self._metrics, self._on = settings, layers, metrics, on
        self._woken = threading.Event()
        self._closed = False
        self._publisher: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._run, name="publishing", daemon=True)
        metrics.unpublished.set_function(lambda: len(self.waiting()))

    def start(self) -> None:
        self._thread.start()
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        """Stop at once. An interrupted layer leaves only unused packs, which `gc` removes."""
        self._closed = True
        self.wake()
        if publisher := self._publisher:
            publisher.kill()
        self._thread.join(1.0)

    def waiting(self) -> list[NodeLayer]:
        layers = self._layers if self._on else ()
        return [layer for layer in layers if layer.unpublished and layer.boot == boot_id()]

    def _run(self) -> None:
        pause = None
        while not self._closed:
            self._woken.wait(pause)
            while self._woken.is_set() and not self._closed:
                self._woken.clear()
                time.sleep(QUIET_SECONDS)
            try:
                is_done = self._publish_all()
            except Exception:
                log.exception("publishing failed")
                is_done = False
            finally:
                self._end_publisher()
            pause = None if is_done else min(2 * pause if pause else FIRST_PAUSE, LONGEST_PAUSE)

    def _publish_all(self) -> bool:
        """Try each waiting layer once, and say whether all have been published."""
        failed: set[str] = set()
        for layer in self.waiting():
            if layer.parent in failed:
                failed.add(layer.name)
                continue
            try:
                self._publish(layer)
            except SnapfsError as error:
                if self._closed:
                    break
                if layer.name in (other.name for other in self._layers):
                    self._report(layer, error)
                    failed.add(layer.name)
        return not failed

    def _publish(self, layer: NodeLayer) -> None:
        try:
            done = self._ask(layer)
        except NotFoundError:
            # The parent's ref has been removed since it was published.
            if not layer.parent or (parent := self._layers[layer.parent]).boot != boot_id():
                raise
            self._publish(parent)
            done = self._ask(layer)
        self._layers.change(layer.name, unpublished=False)
        if done.uploaded_bytes is None:
            log.info("another node has published layer %s", layer.chain)
        else:
            log.info("published layer %s: %s", layer.chain, text.size(done.uploaded_bytes))
            self._metrics.count("published")

    def _report(self, layer: NodeLayer, error: SnapfsError) -> None:
        self._metrics.count("publish_failed")
        advice = " Or set publish_images = false." if isinstance(error, ReadOnlyError) else ""
        log.warning("can't publish layer %s, and will try again: %s%s", layer.chain, error, advice)

    def _ask(self, layer: NodeLayer) -> Done:
        parent = self._layers[layer.parent] if layer.parent else None
        job = LayerJob(
            settings=self._settings,
            chain=layer.chain,
            folder=self._layers.folder(layer),
            parent_chain=parent.chain if parent else "",
            parent_id=parent.lazy if parent else "",
        )
        if self._closed:
            raise SnapfsError("the service is ending.")
        publisher = self._publisher = self._publisher or _start_publisher()
        assert publisher.stdin and publisher.stdout
        with suppress(BrokenPipeError):
            publisher.stdin.write(protocol.encode(job))
            publisher.stdin.flush()
        if not (line := publisher.stdout.readline()):
            raise SnapfsError(
                f"the publisher ended with status {self._end_publisher()}. If it was killed, "
                "give the service more memory."
            )
        done: Done = protocol.decode(line, Done)
        done.check()
        return done

    def _end_publisher(self) -> int | None:
        publisher, self._publisher = self._publisher, None
        if publisher is None:
            return None
        publisher.communicate()
        if not self._closed:
            self._layers.sweep()  # It may have held the folder of a layer that was removed.
        return publisher.returncode


def _start_publisher() -> subprocess.Popen[bytes]:
    publisher = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.publisher"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, publisher.pid, NICENESS)
    return publisher
