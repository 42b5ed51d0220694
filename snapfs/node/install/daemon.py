"""The containerd that runs on this node: its process, and the configuration that it would load."""

import glob
import os
import socket
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

from snapfs.errors import NotFoundError, SnapfsError
from snapfs.node.install import handler

DEFAULT_CONFIG = "/etc/containerd/config.toml"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
DUMP_SECONDS = 30


class RunningContainerd(NamedTuple):
    pid: int
    program: str
    config: Path
    environ: dict[str, str]

    def dump(self) -> handler.Table:
        """Return the configuration as a restart would load it, with its imports and defaults."""
        # containerd runs without a file, but containerd 1.7 dumps nothing then.
        verb = "dump" if self.config.exists() else "default"
        try:
            done = subprocess.run(
                # k3s is many programs in one file, and chooses by the first word.
                ["containerd", "--config", self.config, "config", verb],
                executable=self.program,
                env={"PATH": self.path},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=DUMP_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SnapfsError(f"can't run {self.program}: {error}.") from None
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise SnapfsError(f"containerd can't load {self.config}: {cause}.")
        return handler.parse(done.stdout)

    def changed_file(self, address: str, dump: handler.Table) -> str | None:
        """Return its file, or one that it imports, if that has changed since it started."""
        started = os.stat(address).st_mtime_ns  # Each start makes a new socket.
        patterns = [str(self.config.parent / pattern) for pattern in dump.get("imports", [])]
        patterns.append(glob.escape(str(self.config)))
        names = (name for pattern in patterns for name in glob.glob(pattern))
        return next((name for name in names if os.stat(name).st_mtime_ns > started), None)

    @property
    def path(self) -> str:
        return self.environ.get("PATH", DEFAULT_PATH)


def listener(address: str) -> int:
    """Return the process that listens on a Unix socket, or 0 if it is in another PID namespace."""
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(5)
        peer.connect(address)
        credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("3i", credentials)[0])


def find(address: str) -> RunningContainerd:
    try:
        pid = listener(address)
        if not pid:
            raise NotFoundError(f"containerd at {address} is outside this PID namespace.")
        words, variables = (
            os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")
            for name in ("cmdline", "environ")
        )
        # After an upgrade of containerd's package, a restart runs the new file.
        program = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
        config = Path(os.readlink(f"/proc/{pid}/cwd"), _config_flag(words))
    except OSError as error:
        raise NotFoundError(
            f"can't reach containerd at {address}: {error.strerror or error}."
        ) from None
    environ = dict(item.split("=", 1) for item in variables if "=" in item)
    return RunningContainerd(pid, program, config, environ)


def _config_flag(words: list[str]) -> str:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if flag in ("-c", "--c", "-config", "--config"):
            return value if equals else following
    return DEFAULT_CONFIG
