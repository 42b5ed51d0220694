"""Real nodes with containerd, and a registry for them. tools/nodes has the details."""

from contextlib import ExitStack

import pytest

from tools import registry as registries
from tools.nodes.containerd import Containerd
from tools.nodes.node import Node


def _nodes(tmp_path_factory):
    with ExitStack() as stack:

        def start(**options):
            node = stack.enter_context(Node(tmp_path_factory.mktemp("node") / "disk"))
            return stack.enter_context(Containerd(node, **options))

        yield start


@pytest.fixture
def new_containerd(tmp_path_factory):
    """A function that starts containerd on a new node, with the options of `Containerd`."""
    yield from _nodes(tmp_path_factory)


@pytest.fixture(scope="module")
def module_containerd(tmp_path_factory):
    """The same function, for nodes that all tests of a module share."""
    yield from _nodes(tmp_path_factory)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """A registry on 127.0.0.1. A node reaches it after `containerd.registry(registry.port)`."""
    with registries.running(tmp_path_factory.mktemp("registry")) as server:
        yield server
