"""Pods under `snapfs-runc` on a real containerd, as the wrapper's tests use them."""

import json
import re
import uuid
from contextlib import ExitStack
from pathlib import Path

from tools.nodes import images
from tools.nodes.node import until

READY = {"snapfs.io/ready": "http://localhost:8000/"}
COMMAND = ["python3", "/app/server.py"]
STATE = "/var/lib/snapfs"
FILES = {
    "app/server.py": Path(__file__).with_name("pod_server.py"),
    "app/deleted": "of the image",
    "app/replaced/old": "of the image",
}


def environment(store):
    folders = {"SNAPFS_STATE": STATE, "SNAPFS_CACHE": "/var/cache/snapfs"}
    return {"SNAPFS_STORE": str(store), "SNAPFS_METRICS": "/var/tmp"} | folders


def load_image(containerd, folder, name="example.test/app:1", **more):
    return containerd.load(images.python(folder, FILES | more), name)


class Pods(ExitStack):
    """The pods of one test. They are in a namespace of their own, and so start with no snapshot."""

    def __init__(self, containerd, image):
        super().__init__()
        self.containerd, self.node, self.image = containerd, containerd.node, image
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        self._count = 0

    def pod(self, annotations=READY, name=None, **options):
        self._count += 1
        options.setdefault("namespace", self.namespace)
        name = name or f"web-{self._count}-bcdfg"
        return self.enter_context(self.containerd.cri.pod(name, annotations=annotations, **options))

    def run(self, setup="", pod=None, image=None, **options):
        return (pod or self.pod()).run(image or self.image, [*COMMAND, setup], **options)

    def first(self, *arguments, **options):
        """Run a pod that starts cold, and wait for its snapshot."""
        container = self.run(*arguments, **options)

        def is_decided():
            return re.search("snapfs: .*stored", container.logs()) or container.state() == "exited"

        until(is_decided, container.logs)
        log = container.logs()
        assert "starting cold" in log and "snapfs: stored snapshot" in log, log
        return container

    def restored(self, *arguments, **options):
        container = self.run(*arguments, **options)
        assert "snapfs: restored pods." in (log := how_it_started(container)), log
        return container

    def cold(self, *arguments, **options):
        """Run a pod that must start cold and answer. Return the reason in its log."""
        container = self.run(*arguments, **options)
        assert ask(container, "1 + 1") == 2
        log = container.wait_for_log("setting up")
        assert "snapfs: starting cold: " in log, log
        return log

    def counted(self, event, reason=""):
        path = self.node.path("/var/tmp/snapfs-containers.prom")
        line = rf'snapfs_containers_total{{event="{event}",reason="{reason}"}} (\d+)'
        return sum(map(int, re.findall(line, path.read_text() if path.exists() else "")))

    def supervisors(self):
        """Return the pids of the wrapper's processes: supervisors and their guards."""
        return [pid for pid, text in self.node.processes().items() if "snapfs" in text]


def how_it_started(container):
    """Return the log once it says whether the container was restored. A warning may come first."""
    until(lambda: re.search("snapfs: (restored|starting cold)", container.logs()), container.logs)
    return container.logs()


def ask(container, expression):
    return json.loads(container.pod.get(8000, data=expression.encode()))
