"""GPUs in containers: from a CDI specification, from the driver's files, and on a real card."""

import json
import os
import re
import socket
import stat
import sys
import urllib.request

import pytest

from snapfs.gpu.errors import GpuError
from snapfs.restore import gpuchoice
from snapfs.restore.errors import RestoreError
from snapfs.restore.runtimes.container import gpus
from tests.ports import free_port
from tests.restore.runtimes.conftest import redis
from tests.waiting import until

CDI = """\ufeffkind: nvidia.com/gpu
devices:
  - name: "0"
    containerEdits:
      deviceNodes: [{{path: /dev/nvidia0, hostPath: {device}}}]
containerEdits:
  env: [DRIVER=yes]
  mounts: [{{hostPath: {library}, containerPath: /lib/{library.name}, options: [ro]}}]
"""
SERVER = """
import hashlib, http.server, json, sys, torch
device = sys.argv[2]
state = torch.randn(2048, 2048, device=device)  # Unseeded: no cold start can make it again.

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        digest = hashlib.sha256((state @ state).cpu().numpy().tobytes()).hexdigest()
        driver = {line.split()[-1] for line in open("/proc/self/maps") if "/libcuda.so" in line}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([digest, state.device.type, sorted(driver)]).encode())

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def inventory():
    cards = [{"index": 0, "minor": 5, "uuid": "GPU-a1"}, {"index": 1, "minor": 3, "uuid": "GPU-a2"}]
    return {"driver": "580.1", "devices": cards}


def test_a_name_is_an_index_or_a_uuid_or_else_a_cdi_name(tmp_path, monkeypatch):
    def edits(*nodes):
        return {"deviceNodes": [{"path": f"/dev/{node}"} for node in nodes]}

    def unloaded():
        raise GpuError("this worker has no NVIDIA driver.")

    monkeypatch.setenv("SNAPFS_CDI_PATH", str(tmp_path))
    with pytest.raises(RestoreError, match="needs a GPU, and this worker has no NVIDIA driver"):
        gpuchoice.choose("0", unloaded)
    # The specification is out of date: its "0" is now GPU 1.
    known = {"0:0": edits("nvidia3", "nvidia-caps/nvidia-cap12"), "0": edits("nvidia3")}
    entries = [{"name": name, "containerEdits": item} for name, item in known.items()]
    (tmp_path / "a.json").write_text(json.dumps({"kind": "nvidia.com/gpu", "devices": entries}))
    for name, entry in [("1", "0"), ("GPU-a2", "0"), ("nvidia.com/gpu=1", "0"), ("0:0", "0:0")]:
        choice = gpuchoice.choose(name, inventory)
        assert (choice.minors, choice.edits) == ({3}, [known[entry]])
    assert gpuchoice.choose("0", unloaded).edits == [known["0"]]
    for name, message in [("0", "GPU 0 is /dev/nvidia5, which"), ("GPU-a", "of several GPUs")]:
        with pytest.raises(RestoreError, match=message):
            gpuchoice.choose(name, inventory)


def test_devices_and_libraries_come_from_each_workers_specification(cli, rootfs, tmp_path):
    def worker(name, device, library="libcuda.so.1"):
        (folder := tmp_path / name).mkdir()
        (folder / library).write_text(f"of {name}")
        text = CDI.format(device=device, library=folder / library)
        (folder / "nvidia.yaml").write_text(text, newline="\r\n")
        return {"SNAPFS_CDI_PATH": str(folder)}

    def seen(started):
        root = f"/proc/{started['pid']}/root"
        with open(f"{root}/lib/libcuda.so.1") as library:
            return os.stat(f"{root}/dev/nvidia0").st_rdev, library.read()

    port, flags = free_port(), ("--rootfs", rootfs, "--gpus=all", "--detach")
    script = f'[ "$DRIVER" ] && exec redis-server --port {port}'
    command = "--ready", f"tcp:{port}", "--", "sh", "-c", script
    started = cli.json("run", "db", *flags, *command, env=worker("one", "/dev/zero"))
    assert seen(started) == (os.stat("/dev/zero").st_rdev, "of one")
    cli("stop", started["replica"], "--grace=0")

    other = worker("other", "/dev/zero", "libcuda.so.2")
    assert "/lib/libcuda.so.1" in cli.fails("restore", "db", "--detach", env=other)
    started = cli.json("restore", "db", "--detach", env=worker("two", "/dev/full"))
    assert seen(started) == (os.stat("/dev/full").st_rdev, "of two")
    assert redis(port, "ping") == "PONG"


def test_without_a_specification_they_come_from_the_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("SNAPFS_CDI_PATH", str(tmp_path / "none"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "DEVICE_FOLDER", str(tmp_path))

    def add(wanted):
        config = {"process": {"env": []}, "mounts": [], "linux": {"resources": {"devices": []}}}
        gpus.add(config, gpuchoice.choose(wanted, inventory))
        return config

    with pytest.raises(RestoreError, match="no NVIDIA driver"):
        add("all")
    for name in ("nvidiactl", "nvidia3", "nvidia5"):
        os.mknod(tmp_path / name, stat.S_IFCHR, os.stat("/dev/null").st_rdev)
    for name in ("libcuda.so.580.1", "libGLX_nvidia.so.0"):
        (tmp_path / name).touch()
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.580.1")

    config = add("0")
    assert [item["path"] for item in config["linux"]["devices"]] == [
        "/dev/nvidiactl",
        "/dev/nvidia5",
    ]
    libraries = {
        m["destination"]: m["source"] for m in config["mounts"] if "lib64" in m["destination"]
    }
    names = (f"/usr/local/nvidia/lib64/libcuda.so.{version}" for version in ("1", "580.1"))
    assert libraries == dict.fromkeys(names, str(tmp_path / "libcuda.so.580.1"))
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in config["process"]["env"]
    with pytest.raises(RestoreError, match=re.escape("no GPU '2'. Give --gpus one of: 0, 1, all")):
        add("2")


@pytest.mark.gpu
def test_a_cuda_server_is_restored_under_runc(cli, home, tmp_path):
    """The worker's own Python and torch come in as volumes, so this needs no network."""
    root = tmp_path / "root"
    for name in ("tmp", "etc"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "server.py").write_text(SERVER)
    folders = {"/usr/bin", "/usr/lib", "/usr/lib64", sys.prefix, sys.base_prefix} - {"/usr"}
    # A Python from snapfs's offline bundle imports torch from another environment, which must be
    # mounted too.
    folders |= {p for p in sys.path if p.endswith("-packages") and not p.startswith((*folders,))}
    volumes = [f"--volume={path}:{path}:ro" for path in sorted(folders) if os.path.isdir(path)]
    url = f"http://127.0.0.1:{(port := free_port())}/"

    def start(*arguments):
        done = cli("--json", *arguments, status=None)
        print(arguments[0], done.returncode, done.stdout, done.stderr)
        for log in home.glob("state/logs/criu-*"):
            lines = log.read_text(errors="replace").splitlines()
            print(*[line for line in lines if "Error" in line][:20], *lines[-20:], sep="\n")
        assert done.returncode == 0
        return json.loads(done.stdout)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def answer():
        with urllib.request.urlopen(url, timeout=60) as reply:
            return json.load(reply)

    flags = "--rootfs", root, *volumes, "--gpus=all", "--detach"
    command = sys.executable, "/server.py", port, "cuda"
    cold = start("run", "model", *flags, "--", *command)["replica"]
    try:
        until(listens, 90)
    finally:
        print(cli("logs", cold).stdout)
    print(first := answer())
    assert first[1] == "cuda" and first[2]
    start("checkpoint", "model", "--container", cold)

    replica = start("restore", "model", "--detach")["replica"]
    assert answer() == first
    start("checkpoint", "again", "--container", replica)
    start("restore", "again", "--detach")
    assert answer() == first
