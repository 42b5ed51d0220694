"""A worker with fake GPUs, which look real to the CUDA bindings and therefore to snapfs."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from snapfs.restore.linux import processes
from tests.waiting import until

HERE = Path(__file__).parent


class Worker:
    wait_for = staticmethod(until)

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        for name in ("dev", "video", "faults", "answers"):
            (folder / name).mkdir()
        # These stand for device nodes, so a cold start must not find them changed.
        for name in ("ctl", "-uvm", *range(8)):
            (folder / f"dev/nvidia{name}").touch()
        self.install({})

    def install(self, *gpus, driver="580.95.05"):
        """Replace the GPUs. Each is a dict of the properties that differ from the defaults."""
        lines = [driver]
        for index, gpu in enumerate(gpus):
            gpu = {"id": index + 1, "free": 80 << 30, "mig": 0, "mps": 0, "model": "H100"} | gpu
            gpu.setdefault("minor", 7 - index)  # On real workers too, it is not the index.
            line = "GPU-00000000-0000-0000-0000-{id:012x} {free} {mig} {mps} {minor} NVIDIA {model}"
            lines.append(line.format(**gpu))
        (self.folder / "gpus").write_text("\n".join(lines))

    def inject(self, verb, *faults):
        """Make the next calls fail: with a code, "fatal CODE", "hang", "late", "busy" or ""."""
        (self.folder / "faults" / verb).write_text(",".join(faults))

    def weights(self, seed=0, size=8 << 20):
        """Return a file of bf16 numbers, with zeros at its start as in a real context."""
        path = self.folder / f"weights-{seed}"
        numbers = np.random.default_rng(seed).standard_normal(size // 2, np.float32) * 0.02
        path.write_bytes(bytes(size // 8) + (numbers.view("<u4") >> 16).astype("<u2").tobytes())
        return path

    def expected(self, *weights, gpu=1):
        return [f"{gpu:032x} {hashlib.sha256(path.read_bytes()).hexdigest()}" for path in weights]

    def start(self, *weights, flaws=()):
        """Start a workload with one CUDA process for each file, and return the first one's pid."""
        command = [sys.executable, HERE / "workload.py", self.folder / "answers", *weights]
        return self.launch([*command, *(f"--flaw={flaw}" for flaw in flaws)], len(weights))

    def launch(self, command, count=1):
        with open(self.folder / "log", "ab") as log:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self.started.append(child)
        until(lambda: sum(self._answer(p).exists() for p in self.tree(child.pid)) == count)
        return child.pid

    def tree(self, pid):
        return [process.host for process in processes.tree(pid)]

    def ended(self, *pids):
        return until(lambda: not any(processes.started(pid) for pid in pids))

    def ask(self, pid):
        """Make each CUDA process of a workload compute an answer. A locked process gives none."""
        answers = []
        for process in self.tree(pid):
            if Path(f"/proc/{process}/comm").read_text() == "computes\n":
                path = self._answer(process)
                path.unlink(missing_ok=True)
                os.kill(process, signal.SIGUSR1)
                until(path.exists)
                answers.append(path.read_text())
        return answers

    def close(self):
        for child in self.started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()

    def _answer(self, pid):
        name = f"{processes.namespace(pid, 'pid')}.{processes.pids(pid)[-1]}"
        return self.folder / "answers" / name


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{name}"]
        subprocess.run(["gcc", *flags, "-o", folder / name, HERE / "fake/driver.c"], check=True)
    return folder


@pytest.fixture
def worker(request, tmp_path, monkeypatch):
    """With the parameter "real", the driver is the machine's own, and no fault can be injected."""
    if getattr(request, "param", "fake") == "fake":
        folder = request.getfixturevalue("fake_driver")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
        monkeypatch.setenv("FAKE_GPU", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with contextlib.closing(Worker(tmp_path)) as worker:
        yield worker
    with contextlib.suppress(FileNotFoundError):
        print((tmp_path / "log").read_text())


@pytest.fixture
def container(worker, tmp_path_factory, fake_driver):
    """The arguments of `run` that start Python in a container with GPU 0, and its variables."""
    root, cdi = tmp_path_factory.mktemp("root"), tmp_path_factory.mktemp("cdi")
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    entries = [
        {
            "name": f"card{minor}",
            "containerEdits": {
                "deviceNodes": [{"path": f"/dev/nvidia{minor}", "hostPath": "/dev/zero"}]
            },
        }
        for minor in (5, 6, 7)
    ]
    (cdi / "nvidia.json").write_text(json.dumps({"kind": "nvidia.com/gpu", "devices": entries}))
    project = HERE.parent.parent
    folders = sorted({"/usr", sys.base_prefix, str(project), str(fake_driver)})
    volumes = [f"--volume={path}:{path}:ro" for path in folders]
    volumes.append(f"--volume={worker.folder}:{worker.folder}")
    variables = f"FAKE_GPU={worker.folder}", "FAKE_GPU_CONTAINER=1"
    paths = f"PYTHONPATH={project}", f"LD_LIBRARY_PATH={fake_driver}"
    python = "env", *variables, *paths, os.path.realpath(sys.executable)
    flags = "--rootfs", root, *volumes, "--gpus=0", "--detach", "--", *python
    return flags, {"SNAPFS_CDI_PATH": str(cdi)}
