"""snapfs's Helm chart in a test cluster, with the commands of docs/kubernetes-install.md."""

import json
import subprocess
from pathlib import Path

from tools.keys import Keys
from tools.nodes.site import Site

DEPLOY = Path(__file__).resolve().parents[1] / "deploy"
METRICS_PORT = 9750
_IN = "--namespace=snapfs"
_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"


class Release:
    def __init__(self, site: Site, archive: Path) -> None:
        """Push the image in `archive` with the tag `first`, and as a later release with `next`."""
        self._site, self._cluster = site, site.cluster
        layout, name = site.folder / "snapfs-image", site.folder / "release"
        name.write_text("next\n")
        unpack = "copy", f"oci-archive:{archive}", f"oci:{layout}:first"
        add = f"--image={layout}:first", "--tag=next", name, "/opt/snapfs/release"
        for command in (["skopeo", "--insecure-policy", *unpack], ["umoci", "insert", *add]):
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        for tag in ("first", "next"):
            self._repository = site.push(f"{layout}:{tag}", f"snapfs:{tag}").rpartition(":")[0]

    def install(self, keys: Keys | None) -> None:
        """Install the chart. With `keys`, the store must be encrypted."""
        kubectl, env = self._cluster.kubectl, self._site.store_env
        kubectl("create", "namespace", "snapfs")
        kubectl("label", "namespace", "snapfs", "pod-security.kubernetes.io/enforce=privileged")
        credentials = [f"--from-literal={name}={env[name]}" for name in _KEYS]
        kubectl(_IN, "create", "secret", "generic", "store", *credentials)
        flags = []
        if keys:
            self._put_keys(keys.key_file, keys.signing_key)
            flags += ["--set=encryption.secret=keys", "--set=signing.secret=keys"]
            flags += [f"--set-file=signing.allowedSigners={keys.allowed_signers}"]
        self._helm(
            "install",
            f"image.repository={self._repository}",
            "image.tag=first",
            f"store.url={self._site.store}",
            f"store.region={env['AWS_DEFAULT_REGION']}",
            f"store.endpoint={env['AWS_ENDPOINT_URL']}",
            "credentials.secret=store",
            "env.AWS_EC2_METADATA_DISABLED=true",
            "metrics.enabled=true",
            "settings.log_level=info",
            flags=flags,
        )
        self.wait()

    def change_keys(self, key: Path, signing_key: Path) -> None:
        self._put_keys(key, signing_key)
        # kubelet updates a pod's volumes once a minute, and whenever the pod changes.
        self._cluster.kubectl(_IN, "annotate", "pods", "--all", "example.test/keys=changed")

    def visible(self) -> str:
        """Return what can be seen of the chart without the right to read Secrets."""
        resources = self._cluster.kubectl(_IN, "get", "all,configmaps,events", "--output=yaml")
        return resources + self.log() + self.doctor()

    def upgrade(self, *values: str) -> None:
        self._helm("upgrade", *values, flags=["--reuse-values"])

    def restart(self) -> None:
        self._cluster.kubectl(_IN, "rollout", "restart", "daemonset/snapfs")

    def wait(self) -> None:
        self._cluster.kubectl(_IN, "rollout", "status", "daemonset/snapfs", "--timeout=5m")

    def uninstall(self) -> None:
        self._cluster.helm(_IN, "uninstall", "snapfs", "--wait")
        self._cluster.kubectl("delete", "namespace", "snapfs")

    def log(self) -> str:
        return self._cluster.kubectl(_IN, "logs", "daemonset/snapfs", check=False)

    def doctor(self) -> str:
        on_node = "nsenter", "--target=1", "--mount", "--cgroup", "/opt/snapfs/bin/snapfs", "doctor"
        return self._cluster.kubectl(_IN, "exec", "daemonset/snapfs", "--", *on_node)

    def restarts(self) -> int:
        (pod,) = json.loads(self._cluster.kubectl(_IN, "get", "pods", "--output=json"))["items"]
        return pod["status"]["containerStatuses"][0]["restartCount"]

    def metrics(self) -> str:
        return self._cluster.node.get(f"http://127.0.0.1:{METRICS_PORT}/metrics")

    def _put_keys(self, key: Path, signing_key: Path) -> None:
        items = f"--from-file=key={key}", f"--from-file=signing-key={signing_key}"
        create = "create", "secret", "generic", "keys", *items, "--dry-run=client", "--output=json"
        self._cluster.apply(json.loads(self._cluster.kubectl(_IN, *create)))

    def _helm(self, verb: str, *values: str, flags=()) -> None:
        chosen = [f"--set={value}" for value in values]
        self._cluster.helm(_IN, verb, "snapfs", DEPLOY / "chart", *flags, *chosen)
