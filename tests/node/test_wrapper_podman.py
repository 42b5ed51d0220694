"""The wrapper under podman, which can also create a container without starting it."""

import json
import sys
import time
from pathlib import Path

from tests.node.wrapped import COMMAND, FILES
from tools.nodes import images
from tools.nodes.node import Node, until

ASK = (
    "import sys, urllib.request as u; print(u.urlopen('http://localhost:8000', %r).read().decode())"
)
TICKS = """
import threading, time
def tick():
    while not time.sleep(0.05):
        print("tick", flush=True)
threading.Thread(target=tick, daemon=True).start()
"""


def test_a_restored_container_waits_for_its_start(tmp_path):
    with Node(tmp_path / "disk") as node:
        # podman passes no variables on to its runtime.
        settings = (
            f'store = "{tmp_path}/store"\nstate = "/var/lib/snapfs"\ncache = "/var/cache/c"\n'
        )
        node.write("/etc/snapfs/config.toml", settings)
        wrapper = Path(sys.executable).with_name("snapfs-runc")

        def podman(*arguments):
            general = "--cgroup-manager=cgroupfs", "--events-backend=none", f"--runtime={wrapper}"
            done = node.run("podman", *general, "--storage-driver=overlay", *arguments)
            return (done.stdout + done.stderr * (arguments[0] == "logs")).strip()

        def create(host):
            flags = "--network=none", f"--hostname={host}", "--annotation=snapfs.io/ready=tcp:8000"
            limits = "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"
            return podman("create", *flags, *limits, image, *COMMAND, TICKS)

        def ask(container, expression):
            return json.loads(podman("exec", container, "python3", "-c", ASK % expression.encode()))

        node.path("/run/image").symlink_to(images.python(tmp_path / "image", FILES))
        image = podman("pull", "-q", "oci:/run/image")
        podman("start", first := create("one"))
        log = until(lambda: "stored" in (text := podman("logs", first)) and text)
        assert "snapfs: stored snapshot containers:" in log

        podman("init", second := create("two"))
        time.sleep(0.5)
        assert podman("inspect", "--format={{.State.Status}}", second) in ("initialized", "created")
        assert "tick" not in podman("logs", second)
        podman("start", second)
        assert ask(second, "[BORN, socket.gethostname()]") == [ask(first, "BORN"), "two"]
        log = until(lambda: "tick" in (text := podman("logs", second)) and text)
        assert "snapfs: restored containers:" in log and "setting up" not in log

        podman("init", never_started := create("three"))
        podman("stop", second)
        assert podman("wait", second) == "42"
        podman("rm", "--force", "--time=0", first, second, never_started)
        until(lambda: not any("snapfs" in text for text in node.processes().values()))
