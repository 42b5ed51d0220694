"""The Helm chart, as the real helm renders it."""

import subprocess

import yaml

from tools.nodes.node import tool
from tools.nodes.release import DEPLOY

REQUIRED = "image.repository=example.test/snapfs", "store.url=s3://bucket/prefix"


def helm(*arguments, chart=DEPLOY / "chart"):
    command = [tool("node/bin/helm"), *arguments, chart]
    env = {"HOME": "/nonexistent", "KUBECONFIG": "/nonexistent"}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def render(*values, flags=(), **options):
    """Return the chart's resources by their kinds."""
    chosen = [f"--set={value}" for value in (*REQUIRED, *values)]
    done = helm("template", *flags, *chosen, **options)
    assert done.returncode == 0, done.stderr
    return {item["kind"]: item for item in yaml.safe_load_all(done.stdout) if item}


def installer_values(resources):
    """Return the JSON that the chart hands to its pod."""
    return resources["DaemonSet"]["spec"]["template"]["metadata"]["annotations"]["snapfs.io/values"]
