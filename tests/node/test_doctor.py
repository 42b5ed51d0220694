"""`doctor` on real nodes with containerd, each set up well or with known faults."""

import json
import os
import sys
import time

import pytest

from snapfs.api.node import SOCKET
from tests.node.lazy import LazyNode
from tools.link import Link
from tools.nodes.containerd import CONFIG, CRI

# The node's checks alone. The worker's take seconds, and have tests of their own.
NODE_CHECKS = """
import json, sys
from snapfs.doctor import node
print(json.dumps(list(node.check("/run/containerd/containerd.sock", is_required=False))))
"""
HANDLER = f"{CRI}.containerd.runtimes.snapfs"


def check(containerd):
    return by_check(containerd.node.run(sys.executable, "-c", NODE_CHECKS))


def by_check(done):
    assert done.stdout, done.stderr
    found = {}
    for item in json.loads(done.stdout):
        assert item["fix"] or item["status"] in ("ok", "absent"), item
        text = f"{item['status']}: {item['detail']}. {item['fix']}"
        found[item["check"]] = f"{found.get(item['check'], '')}{text}\n"
    return found


def problems(found):
    return {name for name, text in found.items() if text.startswith("problem")}


def test_a_fit_node_is_checked_with_the_wrappers_own_settings(new_containerd, minio):
    bucket = minio.bucket()
    env = minio.environment() | {"SNAPFS_STORE": bucket}
    lazy = LazyNode(new_containerd, None, env, wrapper=True, ports=[minio.port])
    own = {"SNAPFS_STORE": "/var/tmp/store", "SNAPFS_CACHE_SIZE": "1M"}
    found = by_check(lazy.snapfs("doctor", "--json", env=own, check=False))
    assert not problems(found), [found[name] for name in problems(found)]
    names = "containerd handler annotations wrapper snapshotter pulls images"
    for name in (*names.split(), "wrapper-runc", "wrapper-criu", "wrapper-replica"):
        assert found[name].startswith("ok"), found
    assert "/var/tmp/store" in found["store"] and found["wrapper-store"].startswith(f"ok: {bucket}")


@pytest.mark.parametrize("version", ["1.7", "2"])
def test_each_fault_of_the_configuration_is_named(new_containerd, version):
    config = f"""
    {HANDLER}.pod_annotations = ["snapfs.io/ready"]
    {HANDLER}.options = {{BinaryName = "/opt/gone/snapfs-runc", SystemdCgroup = true}}
    {CRI}.containerd.disable_snapshot_annotations = true
    {CRI}.containerd.discard_unpacked_layers = true
    plugins."io.containerd.cri.v1.images".runtime_platforms.snapfs.snapshotter = "overlayfs"
    """
    containerd = new_containerd(version=version, snapshotter=SOCKET, config=config)
    found = check(containerd)
    assert problems(found) == {"handler", "annotations", "wrapper", "snapshotter", "pulls"}
    assert found["containerd"].startswith(f"ok: {version}")
    assert "SystemdCgroup = false" in found["handler"]
    assert f"nothing answers at {SOCKET}" in found["snapshotter"]
    for name in ("disable_snapshot_annotations", "discard_unpacked_layers"):
        assert f"Set {name} = false" in found["pulls"]
    assert ("runtime_platforms.snapfs]" in found["pulls"]) == (version == "2")

    text = containerd.node.path(CONFIG).read_text()
    containerd.node.write(CONFIG, text.replace("[proxy_plugins.snapfs]", "[proxy_plugins.other]"))
    os.utime(containerd.node.path(CONFIG), (0, time.time() + 5))
    found = check(containerd)
    assert "before the last change" in found["containerd"]
    assert "hasn't loaded a snapshotter" in found["snapshotter"]
    containerd.node.write(CONFIG, "[broken")
    assert "problem: containerd can't load" in check(containerd)["containerd"]


def test_what_containerd_gives_the_wrapper_is_checked(new_containerd):
    containerd = new_containerd(env={"SNAPFS_RUNC": "/no/runc"})
    found = check(containerd)
    assert "can't call runc" in found["wrapper"]
    assert found["snapshotter"].startswith("absent: the handler uses overlayfs")

    containerd.env = {"SNAPFS_CACHE_SIZE": "plenty"}
    containerd.command = "setpriv", "--bounding-set=-sys_ptrace", "containerd"
    containerd.restart()
    found = check(containerd)
    assert problems(found) == {"wrapper", "capabilities"}
    assert "SNAPFS_CACHE_SIZE" in found["wrapper"] and "CAP_SYS_PTRACE" in found["capabilities"]

    containerd.env = {"SNAPFS_CRIU": "/no/criu", "SNAPFS_STORE": "/var/tmp/store"}
    containerd.restart()
    found = check(containerd)
    assert "problem: SNAPFS_CRIU names /no/criu" in found["wrapper-criu"]
    assert "is a folder on this node" in found["wrapper-store"]


def test_a_mount_that_cannot_serve_is_a_problem(new_containerd, minio):
    with Link(minio.port) as wire:
        env = minio.environment(wire.endpoint) | {"SNAPFS_STORE": minio.bucket()}
        lazy = LazyNode(new_containerd, None, env, version="1.7", ports=[wire.port])
        wire.inject("deny", None)
        found = check(lazy.containerd)
        assert problems(found) == {"images"} and "AccessDenied" in found["images"]
        assert "no pod is restored" in found["wrapper"]
        lazy.service.stop()
        lazy.snapfs("node", "--stop-mount")
        lazy.start("unshare", "--mount")  # containerd can't see the mount that this one makes.
        assert "problem: nothing is mounted" in check(lazy.containerd)["images"]


def test_a_machine_that_runs_no_pods_of_snapfs_has_no_new_problem(new_containerd):
    containerd = new_containerd(handler=False)
    found = check(containerd)
    assert list(found) == ["containerd", "handler"] and found["handler"].startswith("absent")

    text = containerd.node.path(CONFIG).read_text()
    containerd.node.write(CONFIG, f'{text}\n[{HANDLER}]\nruntime_type = "io.containerd.runc.v2"\n')
    assert "containerd hasn't loaded it" in check(containerd)["handler"]

    containerd.stop()  # Docker's containerd runs without the CRI.
    containerd.node.write(CONFIG, 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]')
    daemon = containerd.node.start("containerd", "containerd")
    daemon.wait_for(lambda: not containerd.ctr("version", check=False).returncode)
    assert check(containerd) == {}


def test_a_socket_that_was_named_must_answer(cli, tmp_path):
    env = {"SNAPFS_CRIU": "/no/criu"}  # This saves the time of a restore.
    found = by_check(cli("doctor", "--json", "--containerd", tmp_path / "no", env=env, status=1))
    assert "problem: can't reach containerd" in found["containerd"]
