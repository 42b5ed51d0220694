"""Lazy images under real containerd, through its CRI, from a real registry and a real bucket."""

import io
import os
import signal
import stat
import struct
import tarfile
import uuid
from pathlib import Path

import pytest

from snapfs.node.containerd import chain_of
from tests.node.lazy import IDLE, LAYERS, MOUNT, LazyNode, registry_of_images
from tools.link import Link
from tools.nodes.cri import CriError
from tools.nodes.node import until


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    with registry_of_images(tmp_path_factory.mktemp("images")) as found:
        yield found


@pytest.fixture(scope="module")
def store(minio):
    return {"SNAPFS_STORE": minio.bucket()}


@pytest.fixture(scope="module")
def first(module_containerd, images, store, minio):
    """The node that pulls images first. It runs containerd 1.7, and the other node runs 2."""
    env = store | minio.environment()
    return LazyNode(module_containerd, images, env, ports=[minio.port], version="1.7")


@pytest.fixture(scope="module")
def wire(minio):
    with Link(minio.port) as link:
        yield link


@pytest.fixture(scope="module")
def second(module_containerd, images, store, minio, wire):
    env = store | minio.environment(wire.endpoint)
    return LazyNode(module_containerd, images, env, ports=[wire.port])


def unique():
    return {"unique": uuid.uuid4().hex}


def test_the_second_node_downloads_no_layer(images, first, second):
    image = images.push({"greeting": "hello"} | unique(), {"greeting": "hello again"})
    with images.downloads(image) as downloaded:
        first.publish(image)
    assert downloaded[-2:] == [1, 2]
    assert f"published layer {image.chains[-1]}" in first.service.log()

    before = second.counted("lazy")
    with images.downloads(image) as downloaded, second.pod() as pod:
        container = pod.run(image, IDLE, security={"run_as_user": {"value": 1000}})
        assert container.exec("cat", "/greeting").stdout == "hello again"
        (lower,) = second.lower_folders(container)
        assert os.path.dirname(lower) == MOUNT
        assert int(container.exec("ls", "-i", "/greeting").stdout.split()[0]) < 2**31
        socket = str(second.node.path("/run/containerd/containerd.sock"))
        assert chain_of(socket, "k8s.io", container.id) == image.chains[-1]
        written = [path.read_text() for path in second.node.path(LAYERS).glob("*/chain")]
        assert image.chains[-1] in written
    assert downloaded == []
    assert second.counted("lazy") == before + 3
    second.forget(image)
