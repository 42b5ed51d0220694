"""Nodes that get over discarded blobs, failed pulls, damaged packs and a lost state folder."""

import os
import uuid

import pytest

from snapfs.node.images import ref_of
from tests.node.lazy import IDLE, MOUNT, STATE, LazyNode, registry_of_images
from tools.link import Link
from tools.nodes.containerd import CONFIG, CRI, PAUSE
from tools.nodes.cri import CriError
from tools.nodes.node import until

STORE = {"SNAPFS_STORE": "/var/lib/store"}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    with registry_of_images(tmp_path_factory.mktemp("images")) as found:
        yield found


@pytest.fixture(scope="module")
def lazy(module_containerd, images):
    return LazyNode(module_containerd, images, STORE)


def unique():
    return {"unique": uuid.uuid4().hex}


def make_lazy(node, image):
    node.publish(image)
    node.forget(image)
    node.pull(image)


@pytest.mark.parametrize("version", ["1.7", "2"])
def test_images_whose_blobs_were_discarded_are_copied(new_containerd, images, version):
    config = f"{CRI}.containerd.discard_unpacked_layers = true\n"
    lazy = LazyNode(new_containerd, images, STORE, version=version, config=config)
    lower = {"kept": "lower", "deleted": "x", "opaque/old": "x"} | unique()
    app = images.push(lower, {".wh.deleted": "", "opaque/.wh..wh..opq": "", "opaque/new": "new"})
    lazy.service.stop()
    lazy.cri.call("PullImage", image={"image": app})
    # The sandbox image was imported, so no registry has it.
    blobs = lazy.containerd.ctr("content", "ls").stdout.splitlines()
    labels = ",".join(line.split()[-1] for line in blobs).split(",")
    (pause,) = (label.partition("=")[2] for label in labels if ".content.l.0=" in label)
    lazy.containerd.ctr("content", "rm", pause)
    lazy.containerd.ctr("content", "rm", *app.blobs, check=False)  # Don't wait for a collection.
    path = lazy.node.path(CONFIG)
    path.write_text(path.read_text().replace("layers = true", "layers = false"))
    lazy.containerd.restart()
    lazy.start()

    until(lambda: lazy.counted("copied") == 1, "the copy of the sandbox image")
    with images.downloads(app) as downloaded, lazy.pod() as pod:
        with pytest.raises(CriError, match=r"content digest .* not found"):
            pod.run(app, IDLE)
        until(lambda: lazy.counted("copied") == 2, "the copy of the image")
        lazy.containerd.collect()
        with lazy.cri.pod("plain", handler="runc") as plain:
            for container in (pod.run(app, IDLE), plain.run(app, IDLE)):
                found = container.exec("sh", "-c", "cat /kept /deleted /opaque/* 2>/dev/null")
                assert found.stdout == "lowernew"
    assert downloaded == [] and lazy.cri.image(PAUSE)
    assert not lazy.node.path("/var/lib/store/refs/node-images").exists()


def test_a_node_that_is_told_not_to_publish_only_downloads(images, lazy):
    image = images.push(unique())
    lazy.restart(SNAPFS_PUBLISH_IMAGES="false")
    lazy.publish(image)  # This waits for any layer that the node means to publish.
    with lazy.pod() as pod:
        assert pod.run(image, IDLE).exec("ls", "/unique").returncode == 0
    lazy.forget(image)
    lazy.restart()
    with images.downloads(image) as downloaded:
        lazy.publish(image)
    assert 1 in downloaded
    lazy.forget(image)


def test_a_failed_pull_removes_no_other_image(images, lazy):
    running, failing = images.push(unique()), images.push(unique())
    make_lazy(lazy, running)
    with Link(images.server.port) as wire, lazy.pod() as pod:
        pod.run(running, IDLE)
        lazy.containerd.registry(wire.port)
        wire.inject("stall", None, path=failing.blobs[0])  # Both images have this layer.
        name = failing.replace(str(images.server.port), str(wire.port), 1)
        with pytest.raises(CriError, match="DEADLINE_EXCEEDED"):
            lazy.cri.call("PullImage", seconds=8, image={"image": name})
        assert wire.counters().faults
        lazy.service.wait_for(lambda: "no lazy image is at fault" in lazy.service.log())
        assert lazy.cri.image(running)
    lazy.forget(running)


def test_a_damaged_layer_is_downloaded_and_published_again(images, lazy):
    data = os.urandom(300_000).hex()
    image, packs = images.push({"data": data}, unique()), lazy.node.path("/var/lib/store/packs")
    base = images.push()
    lazy.publish(base)
    before = set(packs.iterdir())
    make_lazy(lazy, image)
    pack = max(set(packs.iterdir()) - before, key=lambda path: path.stat().st_size)
    with open(pack, "r+b") as file:
        file.seek(100_000)
        file.write(bytes(1000))
    ref = ref_of(image.chains[-1])
    assert lazy.snapfs("verify", ref, check=False).returncode == 1
    lazy.restart()  # It now has no recent answer from the store.

    with images.downloads(image) as downloaded, lazy.pod() as pod:
        with pytest.raises(CriError, match="has found damage"):
            pod.run(image, IDLE)
        lazy.await_collection(image)
        assert pod.run(image, IDLE).exec("cat", "/data").stdout == data
    assert downloaded[-2:] == [1, 2]
    lazy.await_publishing()
    lazy.forget(image)
    with images.downloads(image) as downloaded, lazy.pod() as pod:
        assert pod.run(image, IDLE).exec("cat", "/data").stdout == data
    assert downloaded == []


def test_a_node_gets_over_a_lost_state_folder(images, lazy):
    image = images.push(unique())
    make_lazy(lazy, image)
    old = lazy.pod()
    old.run(image, IDLE)
    lazy.reboot()
    lazy.node.run("rm", "-r", f"{STATE}/node")
    lazy.start()
    lazy.service.wait_for(
        lambda: (
            "containerd's records match" in lazy.service.log().rpartition("mounted the images")[2]
        )
    )
    with lazy.pod() as pod:
        with pytest.raises(CriError, match=r"content digest .* not found"):
            pod.run(image, IDLE)
        until(lambda: not lazy.cri.image(image), "the removal of the image")
        container = pod.run(image, IDLE)
        assert os.path.dirname(lazy.lower_folders(container)[0]) == MOUNT
    old.remove()


def test_the_mount_leaves_the_pod_from_another_mount_namespace_too(lazy):
    """The service is in containerd's, which systemd's MountFlags separates from process 1's."""
    root = (
        "/sys/fs/cgroup/pids"
        if lazy.node.path("/sys/fs/cgroup/pids").exists()
        else "/sys/fs/cgroup"
    )
    join = f'mkdir {root}/daemonset && echo 0 >{root}/daemonset/cgroup.procs && exec "$@"'
    lazy.service.stop()
    before = set(lazy.mount_processes())
    lazy.start("sh", "-c", join, "sh", "unshare", "--mount", AWS_UNUSED="1")
    started = set(lazy.mount_processes()) - before
    assert started and lazy.node.path(f"{root}/daemonset/cgroup.procs").read_text()
    for pid in started:
        assert "daemonset" not in lazy.node.path(f"/proc/{pid}/cgroup").read_text()
