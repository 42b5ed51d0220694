"""A pod's GPU state under the runc wrapper, with the devices that a device plugin would give."""

from pathlib import Path

from tests.node.wrapped import READY, Pods, ask, environment, load_image
from tools.nodes.containerd import Containerd
from tools.nodes.node import Node

SETUP = """
sys.path.append("/app")
from context import Context
context = Context(Path("/app/weights").read_bytes(), set())
"""


def test_a_restored_pod_computes_on_the_gpu_that_it_was_given(
    worker, fake_driver, tmp_path_factory
):
    folder, weights = tmp_path_factory.mktemp("pods"), worker.weights()
    worker.install({}, {}, {})
    driver = {"FAKE_GPU": str(worker.folder), "LD_LIBRARY_PATH": str(fake_driver)}
    files = {"app/context.py": Path(__file__).parent / "fake/context.py", "app/weights": weights}
    with (
        Node(folder / "disk") as node,
        Containerd(node, env=environment(folder / "store") | driver) as containerd,
        Pods(containerd, load_image(containerd, folder / "image", **files)) as pods,
    ):

        def options(minor):
            device = {"container_path": f"/dev/nvidia{minor}", "host_path": "/dev/zero"}
            return {
                "pod": pods.pod(READY | {"snapfs.io/ignore": str(worker.folder)}),
                "env": driver | {"FAKE_GPU_CONTAINER": "1", "NVIDIA_VISIBLE_DEVICES": str(minor)},
                "mounts": {str(path): str(path) for path in (worker.folder, fake_driver)},
                "devices": [device | {"permissions": "rw"}],
            }

        def check(container, minor, gpu):
            assert [ask(container, "context.compute()")] == worker.expected(weights, gpu=gpu)
            assert ask(container, "[*map(str, Path('/dev').glob('nv*'))]") == [
                f"/dev/nvidia{minor}"
            ]

        check(pods.first(SETUP, **options(7)), 7, 1)
        check(pods.restored(SETUP, **options(5)), 5, 3)

        worker.inject("restore", "999")
        assert "CUDA_ERROR_UNKNOWN" in pods.cold(SETUP, **options(6))
