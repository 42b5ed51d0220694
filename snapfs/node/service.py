"""`snapfs node`: the parts of the snapshotter, started in order and served on a socket."""

import fcntl
import logging
import os
import socket
import stat
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple
from urllib.parse import quote

import grpc
from prometheus_client import CollectorRegistry

from snapfs.errors import CorruptError, NotFoundError, SnapfsError, UsageError
from snapfs.format.head import Head
from snapfs.node.snapshotter import rpc
from snapfs.node.snapshotter.calls import Snapshotter
from snapfs.node.snapshotter.layers import Layers
from snapfs.node.snapshotter.lookups import Lookups
from snapfs.node.snapshotter.metrics import Metrics
from snapfs.node.snapshotter.mount import Mount
from snapfs.node.snapshotter.publishing import Publishing
from snapfs.node.snapshotter.repulls import Repulls
from snapfs.node.starts import StartsCollector
from snapfs.node.wrapper import running as containers
from snapfs.repository import Repository
from snapfs.restore.linux.mounttable import mounts
from snapfs.settings import Settings
from snapfs.telemetry.metrics.exporter import outlet

log = logging.getLogger(__name__)

# A call waits for the store or the disk at most, and kubelet starts few pods at a time.
THREADS = 32
# Calls that are under way get this many seconds to finish when the service is ended.
GRACE_SECONDS = 5.0


class RunningService(NamedTuple):
    root: str
    mountpoint: str

    def wait(self) -> None:
        """Wait until a signal's handler raises an exception."""
        while True:  # A signal that reaches one of gRPC's threads doesn't wake this one.
            time.sleep(0.5)


@contextmanager
def running(settings: Settings, address: str, containerd: str) -> Iterator[RunningService]:
    """Serve at the socket `address` while the block runs. The mount stays afterwards."""
    with ExitStack() as stack:
        repository = stack.enter_context(Repository.open(settings))
        folder = stack.enter_context(_own_folder(settings))
        _check_disk(folder)
        _clear_socket(address)
        layers = stack.enter_context(closing(Layers(folder)))
        mount = Mount(settings, folder)
        metrics, lookups = Metrics(mount.metrics), Lookups(mount, containerd)
        publishes = settings.publish_images and repository.is_writable and settings.may_move_refs
        publishing = Publishing(settings, layers, metrics, on=publishes)
        try:
            mount.ensure()
            lookups.warm()
        except SnapfsError as error:
            log.warning("images are pulled as usual for now: %s", error)
        if settings.metrics:
            stack.enter_context(
                outlet(settings.metrics, "snapfs-node.prom", _all(settings, metrics))
            )
        stack.enter_context(repository.pins.renewing(lambda: _held(repository, layers)))
        publishing.start()
        stack.callback(publishing.close)
        threading.Thread(target=layers.sweep, name="sweep", daemon=True).start()
        repulls = stack.enter_context(closing(Repulls(containerd, layers, metrics)))
        snapshotter = Snapshotter(layers, mount, lookups, publishing, repulls, metrics)
        stack.enter_context(_served(snapshotter, address))
        repulls.start()
        yield RunningService(layers.root, mount.path)


def stop_mount(settings: Settings) -> tuple[str, bool]:
    """Unmount the images. Return the mountpoint, and whether anything was mounted there."""
    with _own_folder(settings) as folder:
        mount = Mount(settings, folder)
        return mount.path, mount.stop()


@contextmanager
def _own_folder(settings: Settings) -> Iterator[str]:
    """Make and lock the service's folder, which only root may enter: images can be private."""
    if os.geteuid() != 0:
        raise UsageError("`snapfs node` makes mounts for containerd. Run it as root.")
    folder = os.path.join(os.path.realpath(settings.state), "node")
    if not folder.isprintable() or set(folder) & set(':,\\"'):
        raise UsageError(
            f"an overlay can't use {folder!r}. Set `state` to a path without a colon, a comma, a "
            "backslash or a quote."
        )
    os.makedirs(folder, 0o700, exist_ok=True)
    os.chmod(folder, 0o700)
    with open(os.path.join(folder, "lock"), "w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # No child inherits this kind of lock.
        except (BlockingIOError, PermissionError):
            raise SnapfsError(f"a `snapfs node` is using {folder}. Stop that one first.") from None
        yield folder


def _check_disk(folder: str) -> None:
    device = os.stat(folder).st_dev
    name = f"{os.major(device)}:{os.minor(device)}"
    for mount in mounts():
        if mount.device == name and mount.type.startswith(("overlay", "nfs", "fuse.snapfs")):
            raise UsageError(
                f"{folder} is on {mount.type}, which can't hold an overlay's upper folder. Set "
                "`state` to a folder on a local disk."
            )


def _clear_socket(address: str) -> None:
    """Remove the socket of a service that has died. gRPC would also remove a living one's."""
    os.makedirs(os.path.dirname(address), 0o700, exist_ok=True)
    if not os.path.lexists(address):
        return
    if not stat.S_ISSOCK(os.lstat(address).st_mode):
        raise UsageError(f"{address} exists, and is not a socket. Give --socket another path.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(address)
        except ConnectionRefusedError:
            os.unlink(address)
            return
    raise SnapfsError(f"something listens at {address}. Stop it, or give --socket another path.")


@contextmanager
def _served(snapshotter: Snapshotter, address: str) -> Iterator[None]:
    server = grpc.server(ThreadPoolExecutor(THREADS, "call"), [rpc.handler(snapshotter)])
    umask = os.umask(0o077)  # Whoever can call the snapshotter can put files into any pod.
    try:
        server.add_insecure_port(f"unix:{quote(address)}")
    except RuntimeError:
        raise UsageError(
            f"can't listen at {address}. Give --socket a path of at most 107 bytes, in a folder "
            "that can be written."
        ) from None
    finally:
        os.umask(umask)
    server.start()
    try:
        yield
    finally:
        server.stop(GRACE_SECONDS).wait()
        with suppress(FileNotFoundError):
            os.unlink(address)


def _all(settings: Settings, metrics: Metrics) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(metrics)
    if not os.path.isabs(settings.metrics):  # In a folder, the wrapper writes a file of its own.
        registry.register(StartsCollector(settings))
    return registry


def _held(repository: Repository, layers: Layers) -> Iterator[Head]:
    """Yield the snapshots of running containers, and of lazy layers, which have no other copy."""
    lazy = {layer.lazy for layer in layers if layer.lazy}
    for id in lazy | containers.snapshots(repository.settings):
        with suppress(NotFoundError, CorruptError):
            yield repository.records.read_head(id)
