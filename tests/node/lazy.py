"""Nodes whose containerd uses `snapfs node`, as the snapshotter's tests use them."""

import hashlib
import json
import re
import shutil
import sys
import uuid
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from snapfs.api.node import SOCKET
from tools import registry as registries
from tools.nodes import images
from tools.nodes.containerd import CRI
from tools.nodes.node import until

STATE = "/var/lib/snapfs"
MOUNT, LAYERS = f"{STATE}/node/images", f"{STATE}/node/layers"
HANDLER = {"io.containerd.cri.runtime-handler": "snapfs"}
IDLE = ["sleep", "infinity"]
METRICS = "127.0.0.1:9750"
_EXPORTS = f'proxy_plugins.snapfs.exports.root = "{LAYERS}"\n'
_PLAIN_RUNC = f'{CRI}.containerd.runtimes.snapfs.options.BinaryName = "runc"\n'
# The `snapfs` command, without the pauses that would only make a test wait. It waits longer for the
# store, since a busy machine must not pass for an outage. A test of an outage sets `IMPATIENT`.
IMPATIENT = {"LOOKUP_SECONDS": "1"}
_HURRIED = """
import os, runpy
from snapfs.node.snapshotter import lookups, publishing, repulls
from snapfs.repository import pins
publishing.QUIET_SECONDS, lookups.PAUSE_SECONDS, pins.FIRST_RENEWAL = 0.1, 2, 0
repulls.PAUSE_SECONDS, lookups.WAIT_SECONDS = 0.2, float(os.environ.get("LOOKUP_SECONDS", 30))
runpy.run_module("snapfs", run_name="__main__")
"""


class Images:
    """A registry, and the images that tests push to it."""

    def __init__(self, server, folder):
        self.server, self._folder = server, folder

    def push(self, *layers, build=images.shell, name="app", edit=None):
        """Return an image with these layers on the shell's. `edit` may change its manifest."""
        tag = uuid.uuid4().hex[:8]
        layout = build(self._folder / tag, *layers)
        index = json.loads((layout / "index.json").read_text())
        item = index["manifests"][0]
        manifest = _blob(layout, item)
        if edit:
            edit(manifest)
            data = json.dumps(manifest).encode()
            item |= {"digest": _digest(data), "size": len(data)}
            (layout / "blobs" / item["digest"].replace(":", "/")).write_bytes(data)
            (layout / "index.json").write_text(json.dumps(index))
        image = Image(self.server.push(f"{layout}:latest", f"{name}:{tag}"))
        image.blobs = [layer["digest"] for layer in manifest["layers"]]
        image.chains = []
        for diff in _blob(layout, manifest["config"])["rootfs"]["diff_ids"]:
            below = image.chains[-1:]
            image.chains.append(_digest(f"{below[0]} {diff}".encode()) if below else diff)
        return image

    @contextmanager
    def downloads(self, image):
        """Yield a list, which afterwards has the positions of the layers that were downloaded."""
        log = self._folder / "registry/server.log"
        start, found = log.stat().st_size, []
        yield found
        asked = re.findall(r'"GET /v2/\S+/blobs/(\S+) ', log.read_bytes()[start:].decode())
        found += [position for position, blob in enumerate(image.blobs) if blob in asked]


class Image(str):
    blobs: list[str]
    chains: list[str]


@contextmanager
def registry_of_images(folder):
    with registries.running(folder / "registry") as server:
        yield Images(server, folder)


class LazyNode:
    def __init__(self, start, registry, env, *, wrapper=False, config="", ports=(), **options):
        """`start` is a fixture that starts containerd. `env` names the store."""
        self.env = {
            "SNAPFS_STATE": STATE,
            "SNAPFS_CACHE": "/var/cache/snapfs",
            "SNAPFS_LOG_LEVEL": "info",
        } | env
        config = _EXPORTS + ("" if wrapper else _PLAIN_RUNC) + config
        self.containerd = start(snapshotter=SOCKET, config=config, env=self.env, **options)
        self.node, self.cri = self.containerd.node, self.containerd.cri
        if registry:
            self.containerd.registry(registry.server.port)
        self.node.reach(*ports)
        self.start()

    def start(self, *prefix, **env):
        """Start the service, and wait until containerd has connected to it."""
        command = [*prefix, sys.executable, "-c", _HURRIED, "node", "--metrics", METRICS]
        self.service = self.node.start("snapfs-node", *command, env=self.env | env)
        self.service.wait_for(self.node.path(SOCKET).exists)
        # After a failure to connect, containerd refuses calls for up to 3 s.
        # containerd's garbage collector could take a view, but not what `ctr` prepares.
        probe = partial(self.snapshots, "prepare", "probe", check=False)
        self.service.wait_for(lambda: not probe().returncode)
        self.snapshots("rm", "probe")

    def restart(self, **env):
        assert self.service.stop() == 0
        self.start(**env)

    def kill(self, *pids):
        self.node.run("sh", "-c", 'kill -KILL "$@"', "sh", *pids, check=False)
        until(lambda: all(map(self._has_ended, pids)), "the end of processes")

    def _has_ended(self, pid):
        """A dying process loses its command line before it gives up its locks."""
        with suppress(OSError):
            return ") Z " in self.node.path(f"/proc/{pid}/stat").read_text()
        return True

    def reboot(self):
        """Lose every process, every mount and /run, and start containerd alone."""
        self.kill(*self.node.processes().keys() - {1})
        for path in reversed(self.node.mounts()):
            if path.startswith(("/run/", "/var/lib/")):
                self.node.run("umount", "--lazy", "--no-canonicalize", path, check=False)
        for path in self.node.path("/run").iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.containerd.restart()

    def snapfs(self, *arguments, env=None, **options):
        command = sys.executable, "-m", "snapfs", *arguments
        return self.node.run(*command, env=self.env | (env or {}), **options)

    def snapshots(self, *arguments, **options):
        return self.containerd.ctr("snapshots", "--snapshotter=snapfs", *arguments, **options)

    def pod(self, annotations=None, **options):
        name = f"pod-{uuid.uuid4().hex[:8]}"
        return self.cri.pod(name, annotations=HANDLER | (annotations or {}), **options)

    def pull(self, image):
        config = {"metadata": {"name": "pull"}, "annotations": HANDLER}
        self.cri.call("PullImage", image={"image": image}, sandbox_config=config)

    def publish(self, image):
        """Pull an image that the store lacks, and wait until the node has published it."""
        self.pull(image)
        self.await_publishing()

    def await_publishing(self):
        self.service.wait_for(lambda: self.metric("snapfs_node_unpublished_layers") == 0)

    def forget(self, *removed):
        """Remove images, and wait until containerd has removed their layers."""
        for image in removed:
            self.cri.remove_image(image)
        self.await_collection(*removed)

    def await_collection(self, *removed):
        chains = [chain for image in removed for chain in image.chains[1:]]  # All share the first.
        until(
            lambda: not any(map(self.snapshots("ls").stdout.__contains__, chains)), "a collection"
        )

    def metrics(self):
        return self.node.get(f"http://{METRICS}/metrics")

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (\S+)", self.metrics(), re.M)[1])

    def counted(self, outcome):
        return self.metric(f'snapfs_node_layers_total{{outcome="{outcome}"}}')

    def lower_folders(self, container):
        for line in Path(f"/proc/{self.node.pid}/mounts").read_text().splitlines():
            if line.split()[1] == f"{container.bundle}/rootfs":
                return re.search("lowerdir=([^,]+)", line)[1].split(":")
        raise AssertionError("the container has no root filesystem")

    def mount_processes(self):
        """Return the keepers and servers, by their ids inside the node."""
        found = []
        for pid in self.node.processes():
            with suppress(OSError):
                fds = self.node.path(f"/proc/{pid}/fd").iterdir()
                found += [pid] * any(str(fd.readlink()) == "/dev/fuse" for fd in fds)
        return sorted(found)


def _blob(layout, item):
    return json.loads((layout / "blobs" / item["digest"].replace(":", "/")).read_text())


def _digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()
