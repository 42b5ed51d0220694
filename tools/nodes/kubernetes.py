"""A real cluster of one node. Its control plane runs in that node too, as plain processes.

It has no kube-proxy and no name server. Pods reach the API server all the same, because the node
itself has the address of the service `kubernetes`.
"""

import json
import secrets
import sys
from contextlib import ExitStack
from pathlib import Path

from tools.nodes.containerd import SOCKET, Containerd
from tools.nodes.node import Node, tool

ADDRESS, API_ADDRESS, SERVICES = "10.99.0.1", "10.96.0.1", "10.96.0.0/24"
FOLDER = "/etc/kubernetes"
KUBECONFIG, KEY, CERTIFICATE = (f"{FOLDER}/{name}" for name in ("admin.conf", "key", "crt"))
_HERE = Path(__file__).resolve().parent
_PID_FILE = "/run/node-containerd.pid"  # The stand-in for systemctl reads it.
_ETCD = "http://127.0.0.1:2379"
_CONTROLLER = f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0"
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "cgroupDriver": "cgroupfs",
    "address": ADDRESS,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "volumePluginDir": "/var/lib/volume-plugins",
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    # The machine's swap, memory and disk are not the node's to judge.
    "failSwapOn": False,
    "evictionHard": {"memory.available": "10Mi"},
    "imageGCHighThresholdPercent": 100,
}


class ContainerdService(Containerd):
    """containerd as under systemd: it comes back whenever it ends."""

    # The pid file is replaced whole, so that no reader gets parts of two pids.
    _note = f"echo $! >{_PID_FILE}.new; mv {_PID_FILE}.new {_PID_FILE}"
    command = "sh", "-c", f"while :; do containerd & {_note}; wait; sleep 0.1; done"

    def __enter__(self) -> "ContainerdService":
        self.node.link(_HERE / "systemctl")
        return super().__enter__()

    def pid(self) -> int:
        """Return containerd's process id inside the node."""
        return int(self.node.path(_PID_FILE).read_text())

    def restart(self) -> None:
        self.node.run("systemctl", "restart", "containerd")
        self.daemon.wait_for(self.cri.ready)


class Cluster:
    def __init__(self, folder: Path, **options) -> None:
        """`options` are those of `Containerd`. The node starts with only the handler runc."""
        self.node = Node(folder)
        self.containerd = ContainerdService(self.node, **{"handler": False} | options)

    def __enter__(self) -> "Cluster":
        with ExitStack() as stack:
            node = stack.enter_context(self.node)
            for program in ("kubernetes/bin/kubectl", "node/bin/helm"):
                node.link(tool(program, "cluster"))
            stack.enter_context(self.containerd)
            node.env |= {"KUBECONFIG": KUBECONFIG, "HOME": "/var/lib/admin"}
            node.run("ip", "link", "add", "node0", "type", "bridge")
            for address in (ADDRESS, API_ADDRESS):
                node.run("ip", "address", "add", f"{address}/32", "dev", "node0")
            node.run("ip", "link", "set", "node0", "up")
            self._write_credentials()
            self._start_control_plane()
            self._start_kubelet()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def kubectl(self, *arguments: object, **options) -> str:
        return self.node.run("kubectl", *arguments, **{"timeout": 600} | options).stdout

    def helm(self, *arguments: object) -> str:
        return self.node.run("helm", *arguments, timeout=600).stdout

    def get(self, *arguments: object) -> dict:
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def apply(self, resource: dict) -> None:
        self.kubectl("apply", "--filename=-", input=json.dumps(resource))

    def _answers(self, *arguments: object) -> bool:
        return self.node.run("kubectl", *arguments, check=False).returncode == 0

    def _write_credentials(self) -> None:
        token = secrets.token_hex(16)
        self.node.write(f"{FOLDER}/tokens", f"{token},admin,1,system:masters\n", 0o600)
        self.node.run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"),
            *("-subj", "/CN=kubernetes"),
            *("-addext", f"subjectAltName=IP:{API_ADDRESS},IP:{ADDRESS},IP:127.0.0.1"),
            *("-keyout", KEY, "-out", CERTIFICATE),
        )
        server = {"server": f"https://{API_ADDRESS}", "certificate-authority": CERTIFICATE}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
        }
        self.node.write(KUBECONFIG, json.dumps(config), 0o600)

    def _start(self, name: str, *flags: str):
        return self.node.start(name, tool(f"kubernetes/bin/{name}", "cluster"), *flags)

    def _start_control_plane(self) -> None:
        self.node.start(
            "etcd",
            tool("etcd/etcd", "cluster"),
            *("--data-dir=/var/lib/etcd", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"),
        )
        server = self._start(
            "kube-apiserver",
            f"--etcd-servers={_ETCD}",
            *("--secure-port=443", f"--advertise-address={ADDRESS}"),
            f"--service-cluster-ip-range={SERVICES}",
            *(f"--tls-cert-file={CERTIFICATE}", f"--tls-private-key-file={KEY}"),
            *(f"--token-auth-file={FOLDER}/tokens", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={KEY}", f"--service-account-signing-key-file={KEY}"),
            "--service-account-issuer=https://kubernetes.default.svc",
            "--kubelet-preferred-address-types=InternalIP",
            "--allow-privileged",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        )
        server.wait_for(lambda: self._answers("get", "--raw=/readyz"), 180)
        self._start("kube-scheduler", *_CONTROLLER)
        self._controllers = self._start(
            "kube-controller-manager",
            *_CONTROLLER,
            *(f"--root-ca-file={CERTIFICATE}", f"--service-account-private-key-file={KEY}"),
            f"--flex-volume-plugin-dir={_KUBELET['volumePluginDir']}",
        )

    def _start_kubelet(self) -> None:
        self.node.write(f"{FOLDER}/kubelet.json", json.dumps(_KUBELET))
        kubelet = self.node.start(
            "kubelet",
            *(sys.executable, "-I", "-S", _HERE / "userns.py"),
            tool("kubernetes/bin/kubelet", "cluster"),
            *(f"--config={FOLDER}/kubelet.json", f"--kubeconfig={KUBECONFIG}"),
            *(f"--node-ip={ADDRESS}", "--v=2"),
        )
        ready = "wait", "--for=condition=Ready", f"node/{self.node.hostname}", "--timeout=5s"
        kubelet.wait_for(lambda: self._answers(*ready), 180)
        needed = "get", "serviceaccount/default", "configmap/kube-root-ca.crt"
        self._controllers.wait_for(lambda: self._answers(*needed), 180)
