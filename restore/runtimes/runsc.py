"""gVisor as a runtime. It has its own kernel and its own checkpoints, so CRIU plays no part.

It reads its images through the mount. They are prefetched from the start, so it reads them at the
link's speed and not at one request a time.
"""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from snapfs.restore import control
from snapfs.restore.criu import program as criu
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, syscalls
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.records import Record
from snapfs.restore.replica import Replica
from snapfs.restore.runtimes.container import relay
from snapfs.restore.runtimes.container.bundle import Bundle, add_rootfs
from snapfs.restore.runtimes.container.oci import OciRuntime, output_of

_FLAGS = (
    "--platform=systrap",
    "--ignore-cgroups",
    "--network=none",
    "--overlay2=none",  # Writes go to our overlay, where a checkpoint finds them.
    "--host-uds=open",  # For the relay.
)
_PAUSE_SOCKET = "pause"
# Holds a dump open with CRIU's hold script. It outlives a killed snapfs, and then resumes.
_DUMP = """
id=$1 images=$2 hold=$3 end=$4; shift 4
"$@" pause "$id" || exit
"$@" checkpoint --leave-running --compression=none --image-path "$images" "$id" &&
    CRTOOLS_SCRIPT_ACTION=post-dump "$hold" && [ -n "$end" ] && kill -KILL "$end" && exit
exec "$@" resume "$id"
"""


class Runsc(OciRuntime):
    name = "runsc"
    how_to_install = "Run tools/setup in snapfs's source to install gVisor"

    def command(self, state: str) -> list[str]:
        return [*super().command(state), *_FLAGS]

    def start(self, replica: Replica) -> int:
        bundle = self._bundle(replica)
        return self._run(replica, bundle, self._mount(replica, bundle), ["run"])

    def restore(self, replica: Replica) -> int:
        bundle = self._bundle(replica)
        # In the order in which gVisor reads them: its own state, then the pages.
        for name in sorted(replica.source.names(b"memory"), key=lambda name: name == b"pages.img"):
            file = replica.source.open(b"memory/" + name)
            file.prefetch(0, file.size, "hot")
        with ThreadPoolExecutor(1, "manual") as pool:
            asking = pool.submit(output_of, replica.inside, [self.program(), "help", "restore"])
            ports = self._mount(replica, bundle)
        arguments = ["restore", "--image-path", f"{bundle.snapshot}/memory"]
        if "-background" in asking.result() and not replica.plan.eager:
            arguments.append("--background")
        try:
            return self._run(replica, bundle, ports, arguments)
        except RestoreError:
            made_by, version = replica.description["runsc"], self._version(replica.inside)
            if made_by == version:
                raise
            raise RestoreError(
                f"the snapshot is from gVisor {made_by}, which alone can restore it, and "
                f"this worker has {version}. Install that one, or take the snapshot again."
            ) from None

    @contextmanager
    def dump(self, dump: Dump) -> Iterator[None]:
        record = dump.record
        assert record is not None
        dump.description["runsc"] = self._version(dump.inside)
        log = os.path.join(dump.folder, "dump.log")
        end = "" if dump.leave_running else str(dump.inside.inner_pid(dump.pid))
        command = [
            *("sh", "-c", _DUMP, "sh", record["replica"], dump.images),
            *(criu.hold_script(dump.folder), end),
            *self.command(Bundle(record["folder"]).state),
        ]
        with (
            _relay_stopped(record),
            criu.holding(dump.inside, command, log, self.name, workers=[dump.pid]) as held,
        ):
            if held:
                add_rootfs(dump, self.rootfs)
                yield
                return
        with open(log, encoding="utf-8", errors="replace") as file:
            cause = file.readline().strip() or "it ended without a word"
        if deleted := re.search(r'dentry\("(.*)"\).*deleted', cause):
            cause = f"it holds the deleted file /{deleted[1]} open. Close it, or use /dev/shm."
        raise RestoreError(f"gVisor can't checkpoint the container: {cause}")

    def find(self, container: str) -> int:
        raise RestoreError(
            f"there is no replica {container}. Under gVisor, snapfs checkpoints only what it "
            "started: use `snapfs run --runtime runsc`."
        )

    def signal(self, replica: Replica, number: int) -> None:
        if number == signal.SIGKILL:
            super().signal(replica, number)
        else:
            command = [*self.command(Bundle(replica.folder).state), "kill", replica.id, str(number)]
            replica.inside.spawn(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def _version(self, inside: Namespaces) -> str:
        printed = output_of(inside, [self.program(), "--version"])
        return printed.partition("\n")[0].removeprefix("runsc version ")

    def _bundle(self, replica: Replica) -> Bundle:
        self.program()
        if replica.plan.options.get("container", {}).get("gpus"):
            raise RestoreError("snapfs gives GPUs only to runc's containers. Use --runtime runc.")
        bundle = Bundle(replica.folder)
        bundle.configure(replica, self.rootfs)
        return bundle

    def _mount(self, replica: Replica, bundle: Bundle) -> relay.Relay:
        with replica.phase("rootfs"):
            bundle.mount(replica, self.rootfs)
            ports = relay.Relay(replica, f"{bundle.path}/relay", self.command(bundle.state))
        bundle.config["mounts"].append(ports.mount)
        return ports

    def _run(
        self, replica: Replica, bundle: Bundle, ports: relay.Relay, arguments: list[str]
    ) -> int:
        with replica.phase("runsc"):
            pid = self.launch(replica, bundle, arguments)

        def let_in() -> None:
            with replica.phase("relay"):
                ports.start(pid)

        if replica.restoring:
            replica.on_admitted.append(let_in)
        else:
            let_in()
        relay.accept_at(replica.folder, _PAUSE_SOCKET, partial(_pause, replica, ports, pid))
        return pid


def _pause(replica: Replica, ports: relay.Relay, pid: int, checkpoint: socket.socket) -> None:
    """Keep the relay stopped until the checkpoint hangs up, however that ends."""
    with checkpoint:
        try:
            ports.stop()
            checkpoint.sendall(b".")
            checkpoint.recv(1)
        finally:
            try:
                ports.start(pid)
            except RestoreError as error:  # Nobody could reach it any more.
                replica.fail(str(error))


@contextmanager
def _relay_stopped(record: Record) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.setblocking(False)
        with relay.short_path(record["folder"]) as path:
            supervisor.connect(f"{path}/{_PAUSE_SOCKET}")
        watchdog, deadline = control.watchdog(record), time.monotonic() + relay.AGENT_SECONDS
        while not (replied := syscalls.readable([supervisor.fileno()], deadlines.INTERVAL)):
            watchdog.check()
            if time.monotonic() > deadline:
                break
        if not (replied and supervisor.recv(1)):
            raise RestoreError(
                "the replica's network relay didn't stop. Check that its sandbox, process "
                f"{record['pid']}, is not stopped or frozen, and try again."
            )
        yield
