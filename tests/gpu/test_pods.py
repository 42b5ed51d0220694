"""A pod's GPU state under the runc wrapper, with the devices that a device plugin would give."""

import json
import shutil
from pathlib import Path

import pytest

from snapfs.restore.runtimes.container import gpus
from tests.node.wrapped import READY, Pods, ask, environment, load_image
from tools.nodes import images
from tools.nodes.containerd import Containerd
from tools.nodes.node import Node, until

SETUP = """
sys.path.append("/app")
from context import Context
context = Context(Path("/app/weights").read_bytes(), set())
"""
REAL_SETUP = """
import ctypes, hashlib
SIZE, driver = 256 << 20, ctypes.CDLL("libcuda.so.1")
def call(name, *arguments):
    assert (code := driver[name](*arguments)) == 0, (name, code)
context, memory, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(SIZE)
call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", ctypes.byref(memory), size)
call("cuMemcpyHtoD_v2", memory, os.urandom(SIZE), size)
def compute(number):
    call("cuMemsetD32_v2", memory, number, ctypes.c_size_t(1024))
    call("cuMemcpyDtoH_v2", content := ctypes.create_string_buffer(SIZE), memory, size)
    return hashlib.sha256(content).hexdigest()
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


@pytest.mark.gpu
def test_a_pod_gets_its_video_memory_back_on_a_real_gpu(tmp_path):
    device = {"name": "all", "containerEdits": gpus._from_driver(None, ["PATH=/usr/bin:/bin"])}
    # A node doesn't see what is mounted below /usr/local, where many hosts have the driver.
    (driver := tmp_path / "driver").mkdir()
    for mount in device["containerEdits"]["mounts"]:
        copy = driver / Path(mount["containerPath"]).name
        mount["hostPath"] = str(shutil.copy(mount["hostPath"], copy))
        mount["options"] = ["ro", "nosuid", "nodev", "bind"]
    cdi = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device]}
    options = {"CDI_devices": [{"name": "nvidia.com/gpu=all"}]}
    env = environment(tmp_path / "store") | {"LD_LIBRARY_PATH": str(driver)}
    needed = images.libraries(driver / "libcuda.so.1")
    with Node(tmp_path / "disk") as node:
        node.write("/etc/cdi/nvidia.json", json.dumps(cdi))
        with (
            Containerd(node, env=env, runc="1.4") as containerd,
            Pods(containerd, load_image(containerd, tmp_path / "image", **needed)) as pods,
        ):
            first = pods.first(REAL_SETUP, **options)
            restored = [pods.restored(REAL_SETUP, **options) for _ in range(2)]
            for number, container in enumerate(restored):
                assert ask(container, f"compute({number})") == ask(first, f"compute({number})")
            assert [container.stop() for container in (first, *restored)] == [42] * 3
            pods.close()
            until(lambda: not pods.supervisors(), lambda: str(node.processes()))
