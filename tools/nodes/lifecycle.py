"""snapfs's whole life in a cluster, from the build of its image to its removal."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tools.nodes.containerd import CONFIG
from tools.nodes.deployment import Deployment, WebPod
from tools.nodes.node import until
from tools.nodes.release import DEPLOY, Release
from tools.nodes.site import Site

_RELEASES, _CACHE = "/opt/snapfs/releases", "/var/cache/snapfs"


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


def run(site: Site, archive: Path, only_install: bool) -> None:
    life = Life(site, archive)
    for stage in [life.install] if only_install else life.stages():
        with step(stage.__doc__.rstrip(".")):
            stage()


class Life:
    """The stages, in order. The docstring of each is its title."""

    def __init__(self, site: Site, archive: Path) -> None:
        self.site, self.cluster, self.node = site, site.cluster, site.cluster.node
        self.release, self.web = Release(site, archive), Deployment(site)
        self.original = self.node.path(CONFIG).read_bytes()
        self.origin = ""  # That of the pod whose snapshot the next pods should come from.
        self.elder: WebPod  # A pod that is to outlive what happens next.

    def stages(self):
        return (
            *(self.install, self.examine, self.start_cold, self.scale_up, self.update),
            *(self.pull_lazily, self.restart_daemonset, self.upgrade, self.restart_containerd),
            *(self.remove, self.run_without),
        )

    def install(self) -> None:
        """Install the chart."""
        self.release.install()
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
