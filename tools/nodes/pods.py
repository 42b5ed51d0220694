"""Pods and containers, made with the calls, names, files and defaults that kubelet uses."""

import json
import shutil
import uuid
from typing import NamedTuple

from tools.nodes.node import until

TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount"
SERVICE_VARIABLES = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "KUBERNETES_SERVICE_PORT": "443"}
_NAMESPACES = {"network": "POD", "ipc": "POD", "pid": "CONTAINER"}
_MASKED = [
    *(f"/proc/{name}" for name in ("asound", "acpi", "interrupts", "kcore", "keys", "scsi")),
    *(f"/proc/{name}" for name in ("latency_stats", "timer_list", "timer_stats", "sched_debug")),
    *("/sys/firmware", "/sys/devices/virtual/powercap"),
]
_READ_ONLY = [f"/proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger")]
_STATES = ("created", "running", "exited", "unknown")


class Output(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


class Pod:
    def __init__(
        self,
        cri,
        name: str,
        *,
        handler: str = "snapfs",
        namespace: str = "default",
        annotations: dict[str, str] | None = None,
        security: dict | None = None,
        sysctls: dict[str, str] | None = None,
    ) -> None:
        """`security` has fields of LinuxSandboxSecurityContext, such as `namespace_options`."""
        self.cri, self.node, self.name, self.handler = cri, cri.node, name, handler
        self.uid = str(uuid.uuid4())
        self.folder = f"/var/lib/kubelet/pods/{self.uid}"
        self._attempts = {}
        security = dict(security or {})
        security["namespace_options"] = _NAMESPACES | security.get("namespace_options", {})
        on_host = security["namespace_options"]["network"] == "NODE"
        self.config = {
            "metadata": {"name": name, "namespace": namespace, "uid": self.uid},
            "hostname": "" if on_host else name,
            "log_directory": f"/var/log/pods/{namespace}_{name}_{self.uid}",
            "dns_config": {
                "servers": ["10.96.0.10"],
                "searches": [f"{namespace}.svc.cluster.local"],
            },
            "labels": {
                "io.kubernetes.pod.name": name,
                "io.kubernetes.pod.namespace": namespace,
                "io.kubernetes.pod.uid": self.uid,
            },
            "annotations": {"kubernetes.io/config.source": "api"} | (annotations or {}),
            "linux": {
                "cgroup_parent": f"/kubepods/burstable/pod{self.uid}",
                "security_context": security,
                "sysctls": sysctls or {},
            },
        }
        self.id = cri.call(
            "RunPodSandbox", config=self.config, runtime_handler=handler
        ).pod_sandbox_id
        status = cri.call("PodSandboxStatus", pod_sandbox_id=self.id).status
        self.ip = status.network.ip or "127.0.0.1"
        self.node.write(f"{self.folder}/etc-hosts", f"127.0.0.1\tlocalhost\n{self.ip}\t{name}\n")
        files = {"token": uuid.uuid4().hex, "namespace": namespace}
        self._token = self.volume(f"kube-api-access-{self.uid[:5]}", files, kind="projected")

    def __enter__(self) -> "Pod":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Stop and remove the pod, with its containers, volumes and logs."""
        self.cri.call("StopPodSandbox", pod_sandbox_id=self.id)
        self.cri.call("RemovePodSandbox", pod_sandbox_id=self.id)
        for folder in (self.folder, self.config["log_directory"]):
            shutil.rmtree(self.node.path(folder), ignore_errors=True)

    def network(self):
        """Return a context manager that puts this thread in the pod's network."""
        status = self.cri.call("PodSandboxStatus", pod_sandbox_id=self.id, verbose=True)
        return self.node.network(json.loads(status.info["info"])["pid"])

    def volume(self, name: str, files: dict[str, str] | None = None, kind="empty-dir") -> str:
        """Make a volume, and return its path on the node. Other kinds are "secret" and "configmap".

        Calling it again replaces the files. As under kubelet, those of the other kinds are links
        into a folder that is swapped as a whole.
        """
        inside = f"{self.folder}/volumes/kubernetes.io~{kind}/{name}"
        folder = self.node.path(inside)
        data = folder if kind == "empty-dir" else folder / f"..{uuid.uuid4().hex}"
        data.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        for file, text in (files or {}).items():
            (data / file).write_text(text)
            if data != folder and not (folder / file).is_symlink():
                (folder / file).symlink_to(f"..data/{file}")
        if data != folder:
            (folder / "..data_tmp").symlink_to(data.name)
            (folder / "..data_tmp").replace(folder / "..data")
            for old in set(folder.glob("..*")) - {data, folder / "..data"}:
                shutil.rmtree(old)
        return inside

    def pull(self, image: str, auth: dict[str, str] | None = None, **spec) -> str:
        """Pull an image for this pod. kubelet adds `runtime_handler` only behind a feature gate."""
        spec = {"image": image, "annotations": self.config["annotations"]} | spec
        call = {"image": spec, "sandbox_config": self.config, "auth": auth}
        return self.cri.call("PullImage", seconds=1800, **call).image_ref

    def create(
        self,
        image: str,
        command: list[str] | None = None,
        *,
        name: str = "app",
        env: dict[str, str] | None = None,
        mounts: dict[str, str] | None = None,
        memory: int = 0,
        cpus: float = 0,
        security: dict | None = None,
        **fields,
    ) -> "Container":
        """Create a container, after a pull if the node lacks the image.

        `mounts` maps a path in the container to one on the node, which may end in ":ro". `security`
        has fields of LinuxContainerSecurityContext, and `fields` are others of ContainerConfig.
        """
        if not (found := self.cri.image(image)):
            found = self.cri.image(self.pull(image))
        attempt = self._attempts[name] = self._attempts.get(name, -1) + 1
        message = f"{self.folder}/containers/{name}/{uuid.uuid4().hex[:8]}"
        self.node.write(message, "", 0o666)
        self.node.path(f"{self.config['log_directory']}/{name}").mkdir(parents=True, exist_ok=True)
        mounts = (mounts or {}) | {
            TOKEN: f"{self._token}:ro",
            "/etc/hosts": f"{self.folder}/etc-hosts",
            "/dev/termination-log": message,
        }
        limits = {"memory_limit_in_bytes": memory, "oom_score_adj": 999, "cpu_period": 100_000}
        limits |= {"cpu_quota": int(cpus * 100_000), "cpu_shares": int(cpus * 1024) or 2}
        defaults = {
            "namespace_options": self.config["linux"]["security_context"]["namespace_options"],
            "masked_paths": _MASKED,
            "readonly_paths": _READ_ONLY,
            "seccomp": {"profile_type": "Unconfined"},
        }
        variables = (env or {}) | SERVICE_VARIABLES
        config = {
            "metadata": {"name": name, "attempt": attempt},
            "image": {"image": found.id, "user_specified_image": image},
            "command": command,
            "envs": [{"key": key, "value": value.encode()} for key, value in variables.items()],
            "mounts": [
                {
                    "container_path": path,
                    "host_path": str(source).removesuffix(":ro"),
                    "readonly": str(source).endswith(":ro"),
                }
                for path, source in mounts.items()
            ],
            "labels": self.config["labels"] | {"io.kubernetes.container.name": name},
            "annotations": {"io.kubernetes.container.restartCount": str(attempt)},
            "log_path": f"{name}/{attempt}.log",
            "linux": {"resources": limits, "security_context": defaults | (security or {})},
        } | fields
        call = {"pod_sandbox_id": self.id, "config": config, "sandbox_config": self.config}
        created = self.cri.call("CreateContainer", **call).container_id
        return Container(self, created, f"{self.config['log_directory']}/{config['log_path']}")

    def run(self, image: str, command: list[str] | None = None, **options) -> "Container":
        container = self.create(image, command, **options)
        container.start()
        return container

    def get(self, port: int, path: str = "/", data: bytes | None = None, seconds=60) -> str:
        """Make an HTTP request to the pod as soon as it listens, and return the reply's body."""

        def reply():
            try:
                return [self.node.get(f"http://{self.ip}:{port}{path}", data, seconds)]
            except OSError as error:
                if not isinstance(getattr(error, "reason", None), ConnectionRefusedError):
                    raise

        return until(reply, f"pod {self.name} to listen on port {port}", seconds)[0]


class Container:
    def __init__(self, pod: Pod, id: str, log: str) -> None:
        self.pod, self.id = pod, id
        self.bundle = f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}"
        self._log = pod.node.path(log)

    def _call(self, method: str, **fields):
        return self.pod.cri.call(method, container_id=self.id, **fields)

    def start(self) -> None:
        """Start it. This is when containerd calls both `runc create` and `runc start`."""
        self._call("StartContainer")

    def stop(self, grace: int = 30) -> int:
        """Send its stop signal, then SIGKILL after `grace` seconds, and return its exit code."""
        self._call("StopContainer", timeout=grace)
        return self.wait()

    def remove(self) -> None:
        self._call("RemoveContainer")

    def status(self):
        return self._call("ContainerStatus").status

    def state(self) -> str:
        return _STATES[self.status().state]

    def wait(self, seconds: float = 60) -> int:
        until(lambda: self.state() == "exited", lambda: f"an exit:\n{self.logs()}", seconds)
        return self.status().exit_code

    def stats(self):
        return self._call("ContainerStats").stats

    def exec(self, *command: str, timeout: int = 60) -> Output:
        reply = self._call("ExecSync", cmd=command, timeout=timeout)
        return Output(reply.exit_code, reply.stdout.decode(), reply.stderr.decode())

    def logs(self, stream: str | None = None) -> str:
        """Return what `kubectl logs` would, or only the stream "stdout" or "stderr"."""
        text = ""
        for line in self._log.read_text(errors="replace").split("\n")[:-1]:
            _, source, tag, content = line.split(" ", 3)
            if stream in (None, source):
                text += content + ("\n" if tag == "F" else "")
        return text

    def wait_for_log(self, text: str, seconds: float = 60) -> str:
        """Wait until the log holds `text`, and return all of it."""
        until(lambda: text in self.logs(), lambda: f"{text!r} in this log:\n{self.logs()}", seconds)
        return self.logs()
