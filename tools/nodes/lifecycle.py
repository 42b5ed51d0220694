"""snapfs's whole life in a cluster, from the build of its image to its removal."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tools import keys
from tools.nodes.containerd import CONFIG
from tools.nodes.deployment import Deployment, WebPod
from tools.nodes.node import until
from tools.nodes.release import DEPLOY, Release
from tools.nodes.site import Site

_RELEASES, _ETC, _CACHE = "/opt/snapfs/releases", "/opt/snapfs/etc", "/var/cache/snapfs"


@contextmanager
def step(title: str):
    print(f"== {title}", flush=True)
    start = time.monotonic()
    yield
    print(f"   done in {time.monotonic() - start:.0f} s", flush=True)


def build_image(archive: Path) -> Path:
    with step("Build snapfs's image"):
        subprocess.run([DEPLOY / "build-image", "--bootstrap", archive], check=True)
    return archive


def run(site: Site, archive: Path, only_install: bool, plain: bool) -> None:
    life = Life(site, archive, plain)
    for stage in [life.install] if only_install else life.stages():
        with step(stage.__doc__.rstrip(".")):
            stage()


class Life:
    """The stages, in order. The docstring of each is its title."""

    def __init__(self, site: Site, archive: Path, plain: bool) -> None:
        self.site, self.cluster, self.node = site, site.cluster, site.cluster.node
        self.release, self.web = Release(site, archive), Deployment(site)
        self.original = self.node.path(CONFIG).read_bytes()
        self.keys = None if plain else keys.make(site.folder / "keys")
        self.origin = ""  # That of the pod whose snapshot the next pods should come from.
        self.elder: WebPod  # A pod that is to outlive what happens next.

    def stages(self):
        return (
            *(self.install, self.examine, self.start_cold, self.scale_up, self.update),
            self.pull_lazily,
            *((self.search_for_secrets, self.replace_key) if self.keys else ()),
            *(self.restart_daemonset, self.upgrade, self.restart_containerd),
            *((self.revoke_signer,) if self.keys else ()),
            *(self.remove, self.run_without),
        )

    def install(self) -> None:
        """Install the chart."""
        if self.keys:
            self.site.store_env |= self.keys.variables()
            self._snapfs("init")
        self.release.install(self.keys)
        assert self.release.restarts() == 0, self.release.log()

    def examine(self) -> None:
        """Run `snapfs doctor` on the node."""
        report = self.release.doctor()
        print(report, end="")
        assert "ok\tsnapshotter\t" in report

    def start_cold(self) -> None:
        """Start a Deployment's first pod, which stores a snapshot."""
        asked = self._count_downloads()
        (pod,) = self.web.create(runtimeClassName="snapfs")
        assert asked() == len(self.web.layers)
        self._adopt(pod)

    def scale_up(self) -> None:
        """Scale it to three: the new pods are restored, with logs, exec and probes."""
        restored = [pod for pod in self.web.scale(3) if pod.name != self.elder.name]
        assert len(restored) == 2
        for pod in restored:
            self._check_restored(pod)
            pod.ask("print('a line of', socket.gethostname(), flush=True)")
            pod.wait_for_log(f"a line of {pod.name}\n")
            assert pod.exec("cat", "/proc/1/cmdline") == "python3\0/server.py\0"
            pod.wait_for_probe()

    def update(self) -> None:
        """Roll out a changed variable: one pod starts cold, and the others are restored."""
        old = self.origin
        # A pod is ready before its snapshot is stored. This makes the rollout wait for that.
        self.web.patch(minReadySeconds=500)
        first = self.web.set_color("green")
        self._adopt(first)
        assert self.origin != old and "the variable COLOR" in first.log(), first.log()
        self.web.patch(minReadySeconds=0)
        for pod in self.web.settled(3):
            assert pod.ask("os.environ['COLOR']") == "green"
            if pod.name != first.name:
                self._check_restored(pod)

    def pull_lazily(self) -> None:
        """Empty the node: the next pod is restored, and no layer is downloaded."""
        containerd = self.cluster.containerd
        self.web.scale(0)
        published = "\nsnapfs_node_unpublished_layers 0"
        until(lambda: published in self.release.metrics(), "the image's publishing", interval=0.5)
        containerd.cri.remove_image(self.web.image)
        until(
            lambda: not any(map(containerd.ctr("content", "ls").stdout.count, self.web.layers)),
            "containerd to remove the layers",
            interval=0.5,
        )
        for entry in self.node.path(_CACHE).iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        asked = self._count_downloads()
        (self.elder,) = self.web.scale(1)
        self._check_restored(self.elder)
        assert self.web.reads_new_file(self.elder)
        assert asked() == 0

    def search_for_secrets(self) -> None:
        """Search the store for plain data, and the cluster for the keys."""
        refs = self._snapfs("ls")
        assert {ref["name"] for ref in refs} == {"pods.default", "node-images"}, refs
        assert all(ref["signer"] and not ref["refused"] for ref in refs), refs
        # Random bytes don't compress, so a plain pack would have them as they are.
        sample = bytes.fromhex(self.elder.ask("Path('/data/0').read_bytes()[:32].hex()"))
        for name, data in self.site.objects():
            assert sample not in data and not any(ref["id"] in name for ref in refs), name

        for path in self.keys[1:]:
            copy = self.node.path(_ETC) / path.name
            assert copy.read_bytes() == path.read_bytes() and copy.stat().st_mode & 0o077 == 0
        seen = [self.release.visible(), self.elder.log(), self.elder.ask("str(os.environ)")]
        seen += self.node.processes().values()
        signing_key = self.keys.signing_key.read_text().splitlines()[4]
        for secret in (self.keys.key_file.read_text()[-65:-1], signing_key):
            assert not any(secret in text for text in seen)

    def replace_key(self) -> None:
        """Replace the store's key under a running pod."""
        old, new = self.keys, keys.make(self.site.folder / "new-keys")
        self._snapfs("key", "add", new.key_file)
        self.release.change_keys(new.key_file, old.signing_key)
        copy = self.node.path(_ETC) / "key"
        until(lambda: copy.read_text() == new.key_file.read_text(), self.release.log, 120, 0.5)
        self.site.store_env["SNAPFS_KEY_FILE"] = str(new.key_file)
        self._snapfs("key", "remove", old.id)
        self._check_survival(2)
        (self.elder,) = self.web.scale(1)

    def restart_daemonset(self) -> None:
        """Restart the DaemonSet under a running pod."""
        with self._containerd_untouched():
            self.release.restart()
            self.release.wait()
        self._check_survival(2)

    def upgrade(self) -> None:
        """Upgrade snapfs under running pods."""
        with self._containerd_untouched():
            self.release.upgrade("image.tag=next")
            self.release.wait()
        self._check_survival(3)
        assert len(self._releases()) == 2

    def restart_containerd(self) -> None:
        """Restart containerd under running pods. The old release then goes with its last pod."""
        self.cluster.containerd.restart()
        self._check_survival(4)
        self.web.scale(0)
        until(lambda: self._releases() == ["next"], "the old release to go", interval=0.5)
        (self.elder,) = self.web.scale(1)
        self._check_restored(self.elder)

    def revoke_signer(self) -> None:
        """Allow only another signer: the running pod goes on, and a new one starts cold."""
        signers = keys.make(self.site.folder / "other-keys").allowed_signers.read_text().strip()
        self.release.upgrade("signing.secret=", f"signing.allowedSigners={signers}")
        self.release.wait()
        assert not (self.node.path(_ETC) / "signing-key").exists()
        before = self._snapfs("ls")
        (pod,) = [pod for pod in self.web.scale(2) if pod.name != self.elder.name]
        assert pod.origin() != self.origin and "allowed_signers" in pod.log(), pod.log()
        assert self.web.reads_new_file(self.elder) and self._snapfs("ls") == before

    def remove(self) -> None:
        """Remove snapfs, which waits for the last pod, and then leaves nothing."""
        self.release.upgrade("remove=true")
        waits = f"default/{self.elder.name}"
        until(lambda: waits in self.release.log(), self.release.log, 120, interval=1)
        assert self.web.reads_new_file(self.elder)
        self.web.delete()
        self.release.wait()
        self.release.uninstall()
        assert self.node.path(CONFIG).read_bytes() == self.original
        folders = "/etc", "/opt", "/run", "/var/cache", "/var/lib", "/var/tmp"
        left = [path for folder in folders for path in self.node.path(folder).glob("*snapfs*")]
        left += [path for path in self.node.mounts() if "/snapfs/" in path]
        left += [words for words in self.node.processes().values() if "/opt/snapfs" in words]
        kinds = "runtimeclasses,mutatingadmissionpolicies,mutatingadmissionpolicybindings"
        left += self.cluster.get(kinds)["items"]
        assert not left, left
        assert "snapfs" not in self.cluster.containerd.ctr("plugins", "ls").stdout

    def run_without(self) -> None:
        """Run the same image under runc."""
        (pod,) = self.web.create()
        assert pod.origin() != self.origin and self.web.reads_new_file(pod)

    def _snapfs(self, *words: object):
        """Run a command as the store's administrator, and return its result."""
        own = {"SNAPFS_CONFIG": os.devnull, "SNAPFS_CACHE": str(self.site.folder / "cache")}
        return json.loads(
            self.node.run("snapfs", "--json", *words, env=self.site.store_env | own).stdout
        )

    def _adopt(self, pod: WebPod) -> None:
        pod.wait_for_log("snapfs: stored snapshot")
        assert "setting up" in pod.log(), pod.log()
        self.elder, self.origin = pod, pod.origin()

    def _check_restored(self, pod: WebPod) -> None:
        log = pod.log()
        assert pod.origin() == self.origin, f"{pod.name} is not from the snapshot:\n{log}"
        assert "snapfs: restored" in log and "setting up" not in log, log
        assert pod.ask("socket.gethostname()") == pod.name and pod.restarts == 0

    def _check_survival(self, count: int) -> None:
        """The oldest pod still reads from the store, and one more pod is restored."""
        assert self.web.reads_new_file(self.elder)
        pods = self.web.scale(count)
        assert self.elder.name in [pod.name for pod in pods]
        for pod in pods:
            self._check_restored(pod)
        assert self.release.restarts() == 0, self.release.log()

    def _count_downloads(self):
        """Return a function that counts the layers that the node has asked for since this call."""
        start = len(self.site.pulls.requests())

        def count() -> int:
            asked = " ".join(request.path for request in self.site.pulls.requests()[start:])
            return sum(layer in asked for layer in self.web.layers)

        return count

    @contextmanager
    def _containerd_untouched(self):
        before = self.cluster.containerd.pid()
        yield
        assert self.cluster.containerd.pid() == before, "containerd was restarted"

    def _releases(self) -> list[str]:
        return sorted(os.listdir(self.node.path(_RELEASES)))
