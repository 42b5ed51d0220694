"""containerd on a node, at its usual paths, with CNI and the runtime handlers runc and snapfs."""

import json
import shutil
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from tools.nodes import images
from tools.nodes.cri import Cri
from tools.nodes.node import SYSTEM_PATH, Node, tool

SOCKET = "/run/containerd/containerd.sock"
CONFIG = "/etc/containerd/config.toml"
PAUSE = "example.test/pause:1"
SUBNET, GATEWAY = "10.88.0.0/24", "10.88.0.1"
CRI = 'plugins."io.containerd.grpc.v1.cri"'

# Both containerd 1.7 and 2 read version 2 of the configuration.
_BASE = f"""
version = 2
[{CRI}]
sandbox_image = "{PAUSE}"
restrict_oom_score_adj = true # Root may lack CAP_SYS_RESOURCE.
stream_server_port = "10010" # A random one could be a port that `Node.reach` needs.
disable_hugetlb_controller = true
disable_apparmor = true # Its profiles belong to the whole machine.
registry.config_path = "/etc/containerd/certs.d"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
"""
_HANDLER = f"""
[{CRI}.containerd.runtimes.snapfs]
runtime_type = "io.containerd.runc.v2"
pod_annotations = ["snapfs.io/*"]
container_annotations = ["snapfs.io/*"]
options.BinaryName = {json.dumps(str(Path(sys.executable).with_name("snapfs-runc")))}
"""
_SNAPSHOTTER = f"""
[proxy_plugins.snapfs]
type = "snapshot"
address = SOCKET
[{CRI}.containerd]
disable_snapshot_annotations = false
runtimes.snapfs.snapshotter = "snapfs"
"""
# Without this, containerd 2 pulls into its default snapshotter whatever the handler says.
_PULLS = """
[plugins."io.containerd.cri.v1.images".runtime_platforms.snapfs]
snapshotter = "snapfs"
"""
_BRIDGE = {
    "type": "bridge",
    "bridge": "cni0",
    "isGateway": True,
    "ipam": {"type": "host-local", "subnet": SUBNET, "routes": [{"dst": "0.0.0.0/0"}]},
}


class Containerd:
    command = ("containerd",)

    def __init__(
        self,
        node: Node,
        *,
        version: str = "2",
        runc: str = "system",
        handler: bool = True,
        snapshotter: str | None = None,
        config: str = "",
        env: dict[str, str] | None = None,
    ) -> None:
        """`version` is "2" or "1.7", and `runc` is "system" or conda-forge's "1.4".

        `handler` adds the runtime handler snapfs. It uses the proxy snapshotter at the socket
        `snapshotter` if that is given, and otherwise overlayfs. `config` is TOML that is merged
        into the rest. Shims, runc and the wrapper inherit `env`, which is read at every start.
        """
        self.node, self.version, self.env = node, version, dict(env or {})
        self._runc = runc
        self._parts = [_BASE, _HANDLER if handler else ""]
        if snapshotter:
            self._parts += [_SNAPSHOTTER.replace("SOCKET", json.dumps(str(snapshotter)))]
            self._parts += [_PULLS] if version == "2" else []
        self._parts.append(config)

    def __enter__(self) -> "Containerd":
        node = self.node
        for program in tool(f"containerd-{self.version}").iterdir():
            node.link(program)
        system = shutil.which("runc", path=SYSTEM_PATH)
        node.link(Path(system) if self._runc == "system" else tool("node/bin/runc"))
        plugins = node.path("/opt/cni/bin")
        shutil.rmtree(plugins, ignore_errors=True)
        plugins.parent.mkdir(exist_ok=True)
        plugins.symlink_to(tool("cni"))
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [_BRIDGE]}
        node.write("/etc/cni/net.d/10-pods.conflist", json.dumps(network))
        settings = {}
        for part in self._parts:
            _merge(settings, tomllib.loads(part))
        node.write(CONFIG, _toml(settings))
        self.cri = Cri(node, SOCKET)
        try:
            self.start()
            with tempfile.TemporaryDirectory(dir=node.folder) as folder:
                self.load(images.pause(Path(folder)), PAUSE)
        except BaseException:
            self.cri.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.cri.close()  # The daemon and its pods end with the node.

    def start(self) -> None:
        self.daemon = self.node.start("containerd", *self.command, env=self.env)
        self.daemon.wait_for(self.cri.ready)

    def stop(self) -> None:
        """Stop the daemon. Its shims and their containers go on running."""
        self.daemon.stop()

    def restart(self) -> None:
        self.stop()
        self.start()

    def log(self) -> str:
        return self.daemon.log()

    def ctr(self, *arguments: object, **options):
        return self.node.run("ctr", "--namespace=k8s.io", *arguments, **options)

    def collect(self) -> None:
        """Run a garbage collection, and wait for it."""
        self.ctr("leases", "create", "--id=collect")
        self.ctr("leases", "rm", "--sync", "collect")

    def registry(self, port: int) -> None:
        """Let containerd pull from the machine's 127.0.0.1:PORT over plain HTTP."""
        self.node.reach(port)
        host = f"127.0.0.1:{port}"
        self.node.write(f"/etc/containerd/certs.d/{host}/hosts.toml", f'server = "http://{host}"\n')

    def load(self, layout: Path, name: str) -> str:
        """Import the one image of an OCI layout as HOST/NAME:TAG without a registry."""
        index = json.loads((layout / "index.json").read_text())
        index["manifests"][0]["annotations"] = {"io.containerd.image.name": name}
        with tempfile.TemporaryDirectory(dir=self.node.path("/var/tmp")) as folder:
            Path(folder, "index.json").write_text(json.dumps(index))
            with tarfile.open(f"{folder}/image.tar", "w") as archive:
                for path in (layout / "oci-layout", layout / "blobs", Path(folder, "index.json")):
                    archive.add(path, path.name)
            self.ctr("images", "import", f"/var/tmp/{Path(folder).name}/image.tar")
        self.daemon.wait_for(lambda: self.cri.image(name))
        return name


def _merge(settings: dict, more: dict) -> None:
    for key, value in more.items():
        if isinstance(value, dict):
            _merge(settings.setdefault(key, {}), value)
        else:
            settings[key] = value


def _toml(table: dict, path: tuple[str, ...] = ()) -> str:
    names = {key: key if key.isidentifier() else json.dumps(key) for key in table}
    tables = {key: value for key, value in table.items() if isinstance(value, dict)}
    text = "".join(
        f"{names[key]} = {json.dumps(table[key])}\n" for key in table if key not in tables
    )
    if path and text:
        text = f"\n[{'.'.join(path)}]\n{text}"
    return text + "".join(_toml(value, (*path, names[key])) for key, value in tables.items())
