"""A cluster, and what a company has beside one: an S3 server and a registry."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tools import registry, servers
from tools.link import Link
from tools.nodes.kubernetes import Cluster


class Site:
    def __init__(self, folder: Path, stack: ExitStack, **options) -> None:
        """Start everything, until `stack` closes. `options` are those of `Containerd`."""
        self.folder = folder
        self.s3 = stack.enter_context(servers.minio(folder / "minio"))
        self.store = self.s3.bucket()
        self.store_env = self.s3.environment() | {"SNAPFS_STORE": self.store}
        self._registry = stack.enter_context(registry.running(folder / "registry"))
        # The node pulls through this link, which lists its requests.
        self.pulls = stack.enter_context(Link(self._registry.port))
        self.registry_host = f"127.0.0.1:{self.pulls.port}"
        self.cluster = stack.enter_context(Cluster(folder / "node", **options))
        self.cluster.node.reach(self.s3.port)
        self.cluster.containerd.registry(self.pulls.port)

    def push(self, layout: Path | str, name: str) -> str:
        """Push an OCI layout's image, DIR[:TAG], as NAME:TAG, and return the name that pods use."""
        self._registry.push(layout, name)
        return f"{self.registry_host}/{name}"

    def objects(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the bytes of every object in the store."""
        bucket = self.store.split("/")[2]
        for listing in self.s3.client.get_paginator("list_objects_v2").paginate(Bucket=bucket):
            for name in (item["Key"] for item in listing.get("Contents", ())):
                yield name, self.s3.client.get_object(Bucket=bucket, Key=name)["Body"].read()

    def diagnosis(self) -> str:
        """Return the state of the cluster and the ends of its logs, to explain a failure."""
        script = """
            kubectl get pods --all-namespaces --output=wide
            kubectl get events --all-namespaces --field-selector=type=Warning | tail -n 20
            tail -n 15 /var/log/containerd.log /var/log/pods/*/*/*.log
        """
        return self.cluster.node.run("sh", "-c", script, check=False).stdout
