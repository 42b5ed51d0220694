"""A runc container that snapfs didn't start: where it is, and what ties it to this worker."""

import json
import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from snapfs.restore.description import ContainerSettings, Json
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, processes
from snapfs.restore.runtimes.container import spec, volumes
from snapfs.restore.runtimes.container.bundle import Rootfs

STATE_VARIABLE = "SNAPFS_RUNC_ROOT"


class ForeignContainer(NamedTuple):
    pid: int
    bundle: str
    root: str
    config: Json

    @property
    def own_network(self) -> bool:
        return processes.namespace(self.pid, "net") != processes.namespace("self", "net")

    def outside(self) -> list[str]:
        """Return CRIU's --external flags for the network namespace and the standard streams."""
        names = set(filter(None, (_outside_stream(self.pid, fd) for fd in range(3))))
        joined = any(item.get("path") for item in self._namespaces("network"))
        # If the container joined an existing namespace, runc passes this key to CRIU itself.
        if self.own_network and not joined:
            names.add(f"net[{processes.namespace(self.pid, 'net')}]:extRootNetNS")
        return [f"--external={name}" for name in sorted(names)]

    def add_rootfs(self, dump: Dump, rootfs: Rootfs) -> None:
        """Add the frozen container's root filesystem and settings to the checkpoint."""
        devices = (device["path"] for device in self.config["linux"].get("devices") or ())
        settings = ContainerSettings(
            spec=spec.portable(self.config),
            volumes=volumes.of_bundle(self.config, self.bundle),
            own_network=self.own_network,
        )
        if "/dev/nvidiactl" in devices:
            settings.gpus, settings.driver_files = "all", []
        dump.description.image, dump.description.container = spec.image_of(self.config), settings
        changing = {name for process in dump.processes() for name in _shared_files(process.host)}
        tree = rootfs.scanned(self.root, changing, lambda: dump.snapshot)
        dump.trees[b"rootfs"] = dump.cleanup.enter_context(tree)
        dump.hold_for_upload = True

    def _namespaces(self, kind: str) -> list[Json]:
        return [item for item in self.config["linux"].get("namespaces", ()) if item["type"] == kind]

    def check(self, name: str) -> None:
        shared = [k for k in ("pid", "mount") if all(n.get("path") for n in self._namespaces(k))]
        why = None
        if shared:
            why = f"has no {shared[0]} namespace of its own. Start it with one"
        elif self._namespaces("user"):
            why = "has a user namespace, which snapfs can't restore. Start it without"
        elif self.config["process"].get("terminal"):
            why = 'has a terminal, which a replica lacks. Start it with "terminal": false'
        if why:
            raise RestoreError(f"container {name} {why}.")


def state_folder() -> str:
    return os.path.abspath(os.environ.get(STATE_VARIABLE) or "/run/runc")


def inspect(runc: Sequence[str], name: str) -> ForeignContainer:
    done = deadlines.run([*runc, "state", "--", name])
    if done.returncode:
        raise RestoreError(
            f"there is no replica {name}, and runc has no such container in {state_folder()}. "
            f"See `snapfs ps` and `runc list`, or set {STATE_VARIABLE} to runc's --root."
        )
    state = json.loads(done.stdout)
    if state["status"] != "running":
        raise RestoreError(f"container {name} is {state['status']}. Only a running one will do.")
    path = os.path.join(state["bundle"], "config.json")
    try:
        with open(path, "rb") as file:
            container = ForeignContainer(
                state["pid"], state["bundle"], state["rootfs"], json.load(file)
            )
    except (OSError, ValueError) as error:
        raise RestoreError(f"can't read the configuration of container {name}: {error}") from error
    container.check(name)
    return container


def _outside_stream(pid: int, fd: int) -> str | None:
    """Return CRIU's name for a standard stream that is a file, terminal or socket of the host's."""
    with suppress(OSError):
        found = os.stat(f"/proc/{pid}/fd/{fd}")
        if stat.S_ISSOCK(found.st_mode):
            return f"unix[{found.st_ino}]"
        with open(f"/proc/{pid}/fdinfo/{fd}", "rb") as file:
            mount = int(re.findall(rb"mnt_id:\s*(\d+)", file.read())[0])
        with open(f"/proc/{pid}/mountinfo", "rb") as file:
            inside = any(int(line.split()[0]) == mount for line in file)
        if inside or os.readlink(f"/proc/{pid}/fd/{fd}").startswith("pipe:"):
            return None
        if stat.S_ISCHR(found.st_mode) and 136 <= os.major(found.st_rdev) <= 143:
            return f"tty[{found.st_rdev:x}:{found.st_dev:x}]"
        return f"file[{mount:x}:{found.st_ino:x}]"
    return None


def _shared_files(pid: int) -> list[int]:
    """Return the inodes that a process maps shared, whose changes `stat` may not show."""
    with open(f"/proc/{pid}/maps", "rb") as file:
        return [int(row[4]) for row in map(bytes.split, file) if row[1].endswith(b"s")]
