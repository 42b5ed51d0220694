"""The chart's pod on a test node, without a cluster or the image. `tools/cluster` has both.

The installer enters the namespaces of process 1, so it must only ever run inside a test node.
"""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from snapfs.restore.criu import program
from tests.node.chart import installer_values, render
from tools.nodes.containerd import CONFIG
from tools.nodes.node import until

ROOT, SECRET = "/opt/snapfs", "/etc/snapfs-secret"
KEY_ITEM, SIGNING_ITEM = "/etc/snapfs-key/key", "/etc/snapfs-signing-key/signing-key"
_VALUES, _READY = "/run/pod-values.json", "/run/pod-ready"


def make_tree(folder, release):
    """Make what stands for the image's /opt/snapfs. It runs this checkout."""
    venv.create(folder, symlinks=False)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "all.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    )
    programs = Path(sys.executable).parent
    shutil.copy(programs / "snapfs-runc", folder / "bin")
    for name in ("snapfs", "snapfs-runc-create"):
        code = (programs / name).read_text().partition("\n")[2]
        (folder / "bin" / name).write_text(f"#!{folder}/bin/python3\n{code}")
        (folder / "bin" / name).chmod(0o755)
    (folder / "bin/criu").symlink_to(program.find())
    (folder / "release").write_text(release)
    return folder


class Installer:
    def __init__(self, containerd, tree):
        self.containerd, self.node, self.tree = containerd, containerd.node, tree
        self.config = self.node.path(CONFIG)
        self.pod, self._count = None, 0

    def start(self, *values, tree=None):
        """Replace the pod with one that has these values of the chart."""
        self.stop()
        self.node.path(_READY).unlink(missing_ok=True)
        fixed = "store.url=/var/lib/store", "env.AWS_EC2_METADATA_DISABLED=true"
        self.node.write(_VALUES, installer_values(render(*fixed, *values)))
        command = (tree or self.tree) / "bin/python3", "-m", "snapfs.node.install", _VALUES, _READY
        self._count += 1
        self.pod = self.node.start(f"installer-{self._count}", "unshare", "--mount", *command)

    def stop(self):
        if self.pod and self.pod.running():
            assert self.pod.stop() == 0, self.pod.log()

    def ready(self):
        return self.node.path(_READY).exists()

    def run(self, *values, **options):
        self.start(*values, **options)
        self.pod.wait_for(self.ready)

    def wait_for_log(self, text):
        self.pod.wait_for(lambda: text in self.pod.log())
        return self.pod.log()

    def refusal(self, *values):
        """Return the message of a pod that fails, and neither changes nor restarts containerd."""
        before = self.config.read_bytes(), self.containerd.pid()
        self.start(*values)
        until(lambda: not self.pod.running(), self.pod.log)
        assert self.pod.returncode and "Traceback" not in self.pod.log(), self.pod.log()
        assert (self.config.read_bytes(), self.containerd.pid()) == before
        return self.pod.log()
