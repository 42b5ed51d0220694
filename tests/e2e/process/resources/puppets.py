"""Starting, snapshotting and questioning `puppet.py` in each of the ways that snapfs offers."""

import ast
import os
import shutil
import signal
import textwrap
from pathlib import Path

import pytest

from tests.e2e.process.workloads import until

PYTHON = "/usr/bin/python3"  # A container gets it with the worker's /usr.
EVERY_WAY = pytest.mark.parametrize("way", ["pid", "run", "runc"])


class Puppets:
    def __init__(self, cli, spawn, tmp_path, way):
        self.cli, self.spawn, self.way = cli, spawn, way
        self.folder, self.root = tmp_path / "f", tmp_path / "root"
        for path in (self.folder, self.root / "usr", self.root / "etc"):
            path.mkdir(parents=True)
        for name in ("bin", "lib", "lib64"):
            (self.root / name).symlink_to(f"usr/{name}")
        shutil.copy(Path(__file__).with_name("puppet.py"), self.folder)

    def start(self, setup, *flags, under=()):
        """Start a puppet, and return its pid. All ways but "pid" also take its first snapshot."""
        setup = textwrap.dedent(setup)
        command = PYTHON, "-S", self.folder / "puppet.py", self.folder, setup
        if self.way == "pid":
            pid = self.spawn(*under, *command).pid
            until((self.folder / "ready").exists)
            return pid
        if self.way == "runc":
            volumes = "--volume=/usr:/usr:ro", f"--volume={self.folder}:{self.folder}"
            flags = *flags, "--rootfs", self.root, *volumes
        ready = f"--ready=exec:test -d {self.folder}/ready"
        self.first = self.cli.json("run", "it", "--detach", ready, *flags, "--", *command)
        return self.first["pid"]

    def snapshot(self, pid):
        self.cli("checkpoint", "it", "--pid", pid, "--leave-running")

    def end(self, pid):
        """End a puppet, and wait until it has let go of all that it held."""
        for replica in self.cli.json("ps"):
            if replica["pid"] == pid:
                self.cli("stop", replica["replica"], "--grace=0")
                return
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

    def stored(self, setup, *flags):
        """Leave a snapshot of a puppet, and no puppet."""
        pid = self.start(setup, *flags)
        if self.way == "pid":
            self.snapshot(pid)
        else:
            assert self.first["id"]
        self.end(pid)

    def restore(self, *flags):
        return self.cli.json("restore", "it", "--detach", *flags)["pid"]

    def ask(self, pid, code):
        (answer := self.folder / "answer").unlink(missing_ok=True)
        (self.folder / "question").write_text(code)
        os.kill(pid, signal.SIGUSR1)
        return ast.literal_eval(until(answer.read_text, FileNotFoundError))
