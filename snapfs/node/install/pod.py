"""The life of the DaemonSet's pod, once it runs from the node's own copy of snapfs.

A pod that ends removes nothing, since it can't know whether another will follow. Only a pod that
was started with the value `remove` does.
"""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from snapfs.errors import SnapfsError
from snapfs.node.install import daemon, handler, launchers, records, releases, unlock
from snapfs.node.install.configure import Configuration, RestartError
from snapfs.node.install.folders import Installation
from snapfs.node.install.keys import NodeKeys
from snapfs.node.install.values import InstallValues

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
START_SECONDS = 120  # The service may first wait for a store that doesn't answer.
STOP_SECONDS = 20  # The service gives its calls 5 s, and then stops its publisher.
# A launcher that has just been started may not have reached its release's Python yet.
PRUNE_SECONDS = 10.0
# Each try to open the store may run `key_command`, and a KMS charges for that.
UNLOCK_SECONDS = 10.0


class InstallerPod:
    def __init__(self, values: InstallValues, release: Path, pod_root: Path, ready: Path) -> None:
        self._values, self._release, self._ready = values, release, ready
        self._installation = Installation(values.root)
        self._containerd = daemon.find(values.containerd.socket)
        self._snapfs = Path(values.root, "bin/snapfs")
        self._secret = pod_root / values.secret.lstrip("/") if values.secret else None
        self._keys = NodeKeys(values, pod_root)
        # What the launchers set, once they have this pod's values. Until then the node keeps its
        # keys, which belong to the earlier settings.
        self._variables: dict[str, str] = {}
        # The wrapper inherits containerd's environment, and the service must reach the same store.
        inherited = self._containerd.environ.items()
        self._env = {name: value for name, value in inherited if name.lower().endswith("_proxy")}
        self._env["PATH"] = self._containerd.path
        self._last_warning = ""

    def install(self) -> None:
        written = self._attempt(self._write_files)
        with self._service() as service:
            if written and self._attempt(self._add_handler):
                self._until(self._lacks_handler, service)
                self._until(self._locked, service, UNLOCK_SECONDS)
                self._ready.touch()
                log.info("snapfs %s is installed in %s", self._release.name, self._values.root)
            self._keep_pruning(service)

    def remove(self) -> None:
        values, installation = self._values, self._installation
        address = values.containerd.socket
        if self._snapfs.exists() and handler.NAME in records.handlers(address):
            # Pods can be deleted, and layers removed, only while the snapshotter answers.
            with self._service() as service:
                self._until(self._pods_left, service)
                for name in records.release_images(address):
                    log.info("removed the image %s, which has no layers on this node", name)
        if installation.record.edited:
            try:
                self._configuration(installation.record.edited).remove_handler()
            except RestartError as error:
                log.error("%s Delete this pod to try again.", error)
                signal.pause()
        self._until(self._has_handler)
        if self._snapfs.exists():
            subprocess.run([self._snapfs, "node", "--stop-mount"], env=self._env, check=False)
        self._until(self._still_used)
        Path(installation.record.socket or values.socket).unlink(missing_ok=True)
        installation.remove()
        self._ready.touch()
        log.info("snapfs is removed from this node")
        signal.pause()

    def _attempt(self, step: Callable[[], None]) -> bool:
        """Run a step, and return whether it worked. A failure ends the pod only if that is safe.

        A new pod would restart containerd again, and an earlier installation needs its snapshotter.
        The pod stays unready, which stops a rollout before it reaches the next node.
        """
        try:
            step()
        except SnapfsError as error:
            in_use = self._snapfs.exists() and not self._lacks_handler()
            if not (in_use or isinstance(error, RestartError)):
                raise
            log.error("%s Delete this pod to try again.", error)
            return False
        return True

    def _write_files(self) -> None:
        values, installation = self._values, self._installation
        record = installation.record
        if (record.state, record.socket) != (values.state, values.socket) and (
            record.state and not self._lacks_handler()
        ):
            raise SnapfsError(
                f"paths.state is {record.state} on this node, and paths.socket is {record.socket}. "
                "Set them back, and remove snapfs before you change them."
            )
        record.state, record.socket = values.state, values.socket
        installation.claim(Path(values.state), Path(values.cache))
        installation.create(Path(values.socket).parent, 0o700)
        base = handler.base(self._containerd.dump(), values.containerd.inherit)
        runc = base.get("options", {}).get("BinaryName", "")
        self._variables = launchers.write(values, self._release, self._secret, self._keys, runc)

    def _add_handler(self) -> None:
        values, installation = self._values, self._installation
        if not values.containerd.configure:
            return
        file = values.containerd.file or str(self._containerd.config)
        earlier = installation.record.edited
        if earlier not in ("", file) and not self._lacks_handler():
            raise SnapfsError(
                f"the handler is in {earlier}. Set the value containerd.file back to that, and "
                "remove snapfs before you change it."
            )
        installation.record.edited = file
        installation.create(Path(file).parent)
        paths = f"{values.root}/bin/snapfs-runc", values.socket, f"{values.state}/node/layers"
        self._configuration(file).add_handler(handler.HandlerPaths(*paths))

    def _configuration(self, file: str) -> Configuration:
        return Configuration(self._containerd, self._values.containerd, Path(file))

    def _keep_pruning(self, service: "subprocess.Popen[bytes]") -> None:
        """Remove old releases, until the service ends."""
        next_prune = time.monotonic() + PRUNE_SECONDS
        while True:
            self._pause(service)
            if time.monotonic() > next_prune:
                next_prune = time.monotonic() + PRUNE_SECONDS
                for name in releases.prune(self._installation.releases, self._release.name):
                    log.info("removed the release %s, which nothing runs from", name)

    @contextmanager
    def _service(self) -> Iterator["subprocess.Popen[bytes]"]:
        values, socket = self._values, self._installation.record.socket
        command = [str(self._snapfs), "node", "--socket", socket]
        command += ["--containerd", values.containerd.socket]
        command += ["--metrics", values.metrics] if values.metrics else []
        with subprocess.Popen(command, env=self._env, stdin=subprocess.DEVNULL) as service:
            try:
                deadline = time.monotonic() + START_SECONDS
                while not _listens(socket):
                    if time.monotonic() > deadline:
                        raise SnapfsError(f"`snapfs node` didn't start in {START_SECONDS} s.")
                    self._pause(service, 0.05)
                yield service
            finally:
                service.terminate()
                with suppress(subprocess.TimeoutExpired):
                    service.wait(STOP_SECONDS)
                service.kill()

    def _until(
        self,
        obstacle: Callable[[], str],
        service: "subprocess.Popen[bytes] | None" = None,
        seconds: float = POLL_SECONDS,
    ) -> None:
        """Wait until there is no obstacle, and log each new one."""
        while True:
            try:
                if not (found := obstacle()):
                    return
            except SnapfsError as error:
                found = str(error)
            self._warn(f"waiting: {found}")
            self._pause(service, seconds)

    def _locked(self, key_file: Path | None = None) -> str:
        other = {"SNAPFS_KEY_FILE": str(key_file)} if key_file else {}
        return unlock.obstacle(self._env | self._variables | other)

    def _lacks_handler(self) -> str:
        if handler.NAME in records.handlers(self._values.containerd.socket):
            return ""
        return (
            "containerd has not loaded the handler snapfs. See that its configuration has it, as "
            "docs/kubernetes-install.md shows, and restart containerd."
        )

    def _has_handler(self) -> str:
        if handler.NAME not in records.handlers(self._values.containerd.socket):
            return ""
        return "containerd has the handler snapfs. Take it out by hand, and restart containerd."

    def _pods_left(self) -> str:
        if not (pods := records.pods(self._values.containerd.socket)):
            return ""
        return (
            f"snapfs can't be removed while these pods use it: {', '.join(pods)}. Delete them, or "
            "take runtimeClassName out of their templates. "
            "kubelet keeps a deleted pod for up to a minute."
        )

    def _still_used(self) -> str:
        if others := releases.users(self._installation.releases).keys() - {os.getpid()}:
            return f"these processes still run from {self._values.root}: {sorted(others)}."
        if mounts := self._installation.mounts():
            return f"{mounts[0]} is still mounted. Unmount it."
        return ""

    def _warn(self, text: str) -> None:
        if text != self._last_warning:
            log.warning("%s", text)
        self._last_warning = text

    def _pause(
        self, service: "subprocess.Popen[bytes] | None", seconds: float = POLL_SECONDS
    ) -> None:
        """Wait a moment. Then check the service, and copy the Secrets that have changed."""
        time.sleep(seconds)
        if service and service.poll() is not None:
            raise SnapfsError(f"`snapfs node` has ended with status {service.returncode}.")
        if self._secret:
            try:
                launchers.copy_secret(self._secret, Path(self._values.root, "etc"))
            except (OSError, SnapfsError) as error:
                self._warn(f"keeping the old credentials: {error}")
        if self._variables:
            self._keys.follow(self._locked)


def _listens(address: str) -> bool:
    try:
        daemon.listener(address)
    except OSError:
        return False
    return True
