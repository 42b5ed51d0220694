"""runc as a runtime: CRIU restores the container, and our pager gives it its memory."""

import os
import re
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from snapfs.restore.criu import images
from snapfs.restore.criu import program as criu
from snapfs.restore.dump import Dump
from snapfs.restore.linux import cgroups
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.runtimes.container import foreign, placement, runccriu
from snapfs.restore.runtimes.container.bundle import Bundle, add_rootfs
from snapfs.restore.runtimes.container.oci import OciRuntime

_FATAL_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class RuncRuntime(OciRuntime):
    name = "runc"
    how_to_install = "Install it (`apt install runc`)"

    _bundle: Bundle
    _files: list[images.OpenFile]  # The files that the dumped container had open.
    _limits: str | None  # The cgroup that the container is shown in place of its own.

    def start(self, replica: Replica) -> int:
        bundle = self._configure(replica)
        with replica.phase("rootfs"):
            bundle.mount(replica, self.rootfs)
        with replica.phase("runc"):
            return self.launch(replica, bundle, ["run"])

    @contextmanager
    def preparing_restore(self, replica: Replica) -> Iterator[None]:
        bundle = self._configure(replica)
        criu.find()  # If CRIU is missing, the start fails before anything is downloaded.
        # The root filesystem is mounted while the images are staged. Loading FUSE uses the CPU and
        # staging waits for the store, so neither slows the other.
        with ThreadPoolExecutor(1, "rootfs") as pool:
            mounting = pool.submit(bundle.mount, replica, self.rootfs)
            yield
            with replica.phase("images"):
                self._files = runccriu.adapt_images(replica)
            with replica.phase("rootfs"):
                mounting.result()

    def restore(self, replica: Replica) -> int:
        bundle = self._bundle
        restoring = runccriu.restoring(
            replica, bundle.config, bundle.path, self._files, self._limits
        )
        with restoring as call:
            pid = self.launch(replica, bundle, call[0], env=call[1])
        # The pipes must belong to the container's user, so that it can open /dev/stdout. runc
        # changes their owner only at a cold start.
        for fd in (replica.output.stdin, replica.output.stdout, replica.output.stderr):
            os.fchown(fd, bundle.config["process"].get("user", {}).get("uid", 0), -1)
        if bundle.config["linux"].get("devices"):
            from snapfs.restore.runtimes.container import gpus

            gpus.renew_devices(bundle.config, pid)
        return pid

    @contextmanager
    def dump(self, dump: Dump) -> Iterator[None]:
        if dump.entry:
            state, name, outside = Bundle(dump.entry.folder).state, dump.entry.replica, []
        else:
            assert dump.container
            state, name = foreign.state_folder(), dump.container
            container = foreign.inspect(self.command(state), name)
            outside = container.outside()
        with runccriu.dumped(dump, self.command(state), name, outside):
            if dump.entry:
                add_rootfs(dump, self.rootfs)
            else:
                container.add_rootfs(dump, self.rootfs)
            yield

    def find(self, container: str) -> int:
        return foreign.inspect(self.command(foreign.state_folder()), container).pid

    def signal(self, replica: Replica, number: int) -> None:
        # The kernel drops a signal that the init of a PID namespace has no handler for. SIGKILL is
        # sent in its place, so that Ctrl-C and `stop` end the program as they would outside a
        # container.
        if number in _FATAL_SIGNALS and _has_default_action(replica.entry.pid, number):
            replica.killed_for, number = number, signal.SIGKILL
        super().signal(replica, number)

    def clean(self, entry: RegistryEntry) -> None:
        cgroups.remove(entry.notes.cgroups)

    def _configure(self, replica: Replica) -> Bundle:
        self.program()  # If runc is missing, the start fails before anything is mounted.
        self._bundle = bundle = Bundle(replica.folder)
        settings = bundle.configure(replica, self.rootfs)
        config = bundle.config
        runccriu.configure(config, bundle.path)
        if settings.own_network:
            # The dump expects a network namespace to be passed in, so it gets the replica's.
            config["linux"]["namespaces"].append({"type": "network", "path": "/proc/self/ns/net"})
        self._limits = placement.place(replica, config, bundle.path)
        return bundle


def _has_default_action(pid: int, number: int) -> bool:
    def read(name: str) -> bytes:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()

    try:
        # An init such as tini blocks its signals and takes them with sigtimedwait. During that call
        # /proc shows them as unblocked, so `wchan` is checked as well.
        before, status, after = read("wchan"), read("status"), read("wchan")
    except FileNotFoundError:
        return False
    masks = re.findall(rb"^Sig(?:Blk|Ign|Cgt):\s*(\w+)", status, re.MULTILINE)
    handled = any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return not handled and b"sigtimedwait" not in before + after
