"""A Deployment of a small web server, whose pods can show which process they come from."""

import hashlib
import json
import os
from pathlib import Path

from tools.nodes import images
from tools.nodes.node import until
from tools.nodes.site import Site

_SERVER = Path(__file__).resolve().parents[2] / "tests/node/pod_server.py"
_DATA_FILES, _DATA_BYTES = 8, 4 << 20


class WebPod:
    def __init__(self, cluster, resource: dict) -> None:
        self._cluster = cluster
        self.name, self._address = resource["metadata"]["name"], resource["status"]["podIP"]
        self.restarts = resource["status"]["containerStatuses"][0]["restartCount"]

    def ask(self, expression: str):
        """Return the value of a Python expression in the pod's server."""
        url = f"http://{self._address}:8000/"
        return json.loads(self._cluster.node.get(url, expression.encode()))

    def origin(self) -> str:
        """Return a random number that the server drew when it started, and has only in memory."""
        return self.ask("BORN")

    def log(self) -> str:
        return self._cluster.kubectl("logs", self.name)

    def exec(self, *command: str) -> str:
        return self._cluster.kubectl("exec", self.name, "--", *command)

    def wait_for_log(self, text: str) -> None:
        until(lambda: text in self.log(), lambda: f"{text!r} in:\n{self.log()}", 120, interval=0.5)

    def wait_for_probe(self) -> None:
        self.exec("rm", "-f", "/tmp/probed")
        until(lambda: self.ask("Path('/tmp/probed').exists()"), "a probe", interval=0.5)


class Deployment:
    def __init__(self, site: Site) -> None:
        self._cluster = site.cluster
        data = {f"/data/{number}": os.urandom(_DATA_BYTES) for number in range(_DATA_FILES)}
        self._unread = {path: hashlib.sha256(value).hexdigest() for path, value in data.items()}
        layout = images.python(site.folder / "web-image", {"server.py": _SERVER}, data)
        self.image = site.push(layout, "web:1")
        (item,) = json.loads((layout / "index.json").read_text())["manifests"]
        manifest = json.loads((layout / "blobs" / item["digest"].replace(":", "/")).read_text())
        self.layers = [layer["digest"] for layer in manifest["layers"]]

    def create(self, **spec) -> list[WebPod]:
        """Start one pod. `spec` has more fields of the pod's spec."""
        probe = {"periodSeconds": 2, "timeoutSeconds": 20}
        container = {
            "name": "web",
            "image": self.image,
            "command": ["python3", "/server.py"],
            "env": [{"name": "COLOR", "value": "blue"}],
            "resources": {"limits": {"memory": "256Mi"}},
            "readinessProbe": probe | {"httpGet": {"port": 8000}},
            "livenessProbe": probe | {"exec": {"command": ["touch", "/tmp/probed"]}},
        }
        labels = {"app": "web"}
        template = {
            "metadata": {
                "labels": labels,
                "annotations": {"snapfs.io/ready": "http://localhost:8000/"},
            },
            "spec": {"containers": [container], "dnsPolicy": "Default"} | spec,
        }
        self._cluster.apply(
            {
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": {"name": "web"},
                "spec": {"selector": {"matchLabels": labels}, "template": template},
            }
        )
        return self.settled(1)

    def scale(self, count: int) -> list[WebPod]:
        self._cluster.kubectl("scale", "deployment/web", f"--replicas={count}")
        return self.settled(count)

    def patch(self, **spec) -> None:
        self._cluster.kubectl("patch", "deployment/web", f"--patch={json.dumps({'spec': spec})}")

    def set_color(self, color: str) -> WebPod:
        """Begin a rolling update, and return its first pod."""
        self._cluster.kubectl("set", "env", "deployment/web", f"COLOR={color}")

        def started():
            for pod in self._resources():
                is_new = pod["spec"]["containers"][0]["env"][0]["value"] == color
                if is_new and pod["status"]["phase"] == "Running":
                    return WebPod(self._cluster, pod)
            return None

        return until(started, "a new pod", 120, interval=0.5)

    def delete(self) -> None:
        self._cluster.kubectl("delete", "deployment/web", "--cascade=foreground")

    def settled(self, count: int) -> list[WebPod]:
        """Wait until there are just `count` pods, all ready and of the newest template."""
        self._cluster.kubectl("rollout", "status", "deployment/web", "--timeout=4m")
        until(lambda: len(self._resources()) == count, f"{count} pods", 120, interval=0.5)
        return [WebPod(self._cluster, resource) for resource in self._resources()]

    def reads_new_file(self, pod: WebPod) -> bool:
        """Return whether a pod gets the right bytes from a file that no pod has read before."""
        path, digest = self._unread.popitem()
        data = f"Path({path!r}).read_bytes()"
        return pod.ask(f"__import__('hashlib').sha256({data}).hexdigest()") == digest

    def _resources(self) -> list[dict]:
        return self._cluster.get("pods", "--selector=app=web")["items"]
