"""gVisor as a runtime. It has its own kernel and its own checkpoints, so CRIU plays no part.

gVisor reads its checkpoint images through the mount. snapfs prefetches them from the start, so that
bandwidth limits the restore and not the latency of one request after another.
"""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from snapfs.restore.criu import program as criu
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, sockets, syscalls
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.runtimes.container import relay
from snapfs.restore.runtimes.container.bundle import Bundle, add_rootfs
from snapfs.restore.runtimes.container.oci import OciRuntime, output_of

_FLAGS = (
    "--platform=systrap",
    "--ignore-cgroups",
    "--network=none",
    "--overlay2=none",  # Writes go to our overlay, where a checkpoint finds them.
    "--host-uds=open",  # The relay's agent connects to a Unix socket on the host.
)
_PAUSE_SOCKET = "pause"
# This script keeps the sandbox paused after the dump, by running the same hold script that CRIU
# runs. If snapfs is killed meanwhile, the shell survives and resumes the sandbox.
_DUMP = """
id=$1 images=$2 hold=$3 end=$4; shift 4
"$@" pause "$id" || exit
"$@" checkpoint --leave-running --compression=none --image-path "$images" "$id" &&
    CRTOOLS_SCRIPT_ACTION=post-dump "$hold" && [ -n "$end" ] && kill -KILL "$end" && exit
exec "$@" resume "$id"
"""


class RunscRuntime(OciRuntime):
    name = "runsc"
    how_to_install = "Run tools/setup in snapfs's source to install gVisor"
    uses_criu = False

    _bundle: Bundle
    _relay: relay.Relay

    def command(self, state: str) -> list[str]:
        return [*super().command(state), *_FLAGS]

    def start(self, replica: Replica) -> int:
        self._configure(replica)
        self._mount(replica)
        return self._run(replica, ["run"])

    @contextmanager
    def preparing_restore(self, replica: Replica) -> Iterator[None]:
        self._configure(replica)
        # gVisor reads its own state first, and then the pages.
        for name in sorted(replica.source.names(b"memory"), key=lambda name: name == b"pages.img"):
            file = replica.source.open(b"memory/" + name)
            file.prefetch(0, file.size, "hot")
        yield

    def restore(self, replica: Replica) -> int:
        with ThreadPoolExecutor(1, "help") as pool:
            manual = pool.submit(output_of, replica.inside, [self.program(), "help", "restore"])
            self._mount(replica)
        arguments = ["restore", "--image-path", f"{self._bundle.snapshot}/memory"]
        if "-background" in manual.result() and not replica.plan.eager:
            arguments.append("--background")
        try:
            return self._run(replica, arguments)
        except RestoreError:
            made_by, version = replica.description.runsc, self._version(replica.inside)
            if made_by == version:
                raise
            raise RestoreError(
                f"the snapshot is from gVisor {made_by}, which alone can restore it, and "
                f"this worker has {version}. Install that one, or take the snapshot again."
            ) from None

    def admit(self, replica: Replica) -> None:
        with replica.phase("relay"):
            self._relay.start(replica.entry.pid)
        relay.accept_at(replica.folder, _PAUSE_SOCKET, partial(_pause, replica, self._relay))

    @contextmanager
    def dump(self, dump: Dump) -> Iterator[None]:
        entry = dump.entry
        assert entry is not None
        dump.description.runsc = self._version(dump.inside)
        log = os.path.join(dump.folder, "dump.log")
        end = "" if dump.leave_running else str(dump.inside.inner_pid(dump.pid))
        command = [
            *("sh", "-c", _DUMP, "sh", entry.replica, dump.images),
            *(criu.hold_script(dump.folder), end),
            *self.command(Bundle(entry.folder).state),
        ]
        with (
            _relay_stopped(entry),
            criu.holding(dump.inside, command, log, self.name, workers=[dump.pid]) as held,
        ):
            if held:
                add_rootfs(dump, self.rootfs)
                yield
                return
        with open(log, encoding="utf-8", errors="replace") as file:
            cause = file.readline().strip() or "it ended without a message"
        if deleted := re.search(r'dentry\("(.*)"\).*deleted', cause):
            cause = f"it holds the deleted file /{deleted[1]} open. Close it, or use /dev/shm."
        raise RestoreError(f"gVisor can't checkpoint the container: {cause}")

    def find(self, container: str) -> int:
        raise RestoreError(
            f"there is no replica {container}. Under gVisor, snapfs checkpoints only what it "
            "started: use `snapfs run --runtime runsc`."
        )

    def probe(self, replica: Replica, command: Sequence[str]) -> Sequence[str]:
        flags = []
        if replica.plan.user:  # Unlike runc, runsc would run the check as root.
            user = self._bundle.config["process"]["user"]
            flags.append(f"--user={user['uid']}:{user['gid']}")
            flags += [f"--additional-gids={gid}" for gid in user.get("additionalGids", ())]
        return [*self.command(self._bundle.state), "exec", *flags, replica.id, *command]

    def signal(self, replica: Replica, number: int) -> None:
        if number == signal.SIGKILL:
            super().signal(replica, number)
        else:
            command = [*self.command(Bundle(replica.folder).state), "kill", replica.id, str(number)]
            replica.inside.spawn(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def _version(self, inside: Namespaces) -> str:
        printed = output_of(inside, [self.program(), "--version"])
        return printed.partition("\n")[0].removeprefix("runsc version ")

    def _configure(self, replica: Replica) -> None:
        self.program()  # If runsc is missing, the start fails before anything is mounted.
        if replica.plan.gpus:
            raise RestoreError("snapfs gives GPUs only to runc's containers. Use --runtime runc.")
        self._bundle = Bundle(replica.folder)
        self._bundle.configure(replica, self.rootfs)

    def _mount(self, replica: Replica) -> None:
        bundle = self._bundle
        with replica.phase("rootfs"):
            bundle.mount(replica, self.rootfs)
            self._relay = relay.Relay(replica, f"{bundle.path}/relay", self.command(bundle.state))
        bundle.config["mounts"].append(self._relay.mount)

    def _run(self, replica: Replica, arguments: list[str]) -> int:
        with replica.phase("runsc"):
            # The sandbox and its file server stay in the cgroups in which runsc starts.
            join = replica.limits.join if replica.limits else None
            return self.launch(replica, self._bundle, arguments, preexec_fn=join)


def _pause(replica: Replica, ports: relay.Relay, checkpoint: socket.socket) -> None:
    """Keep the relay stopped until the checkpointing process closes its connection or dies."""
    with checkpoint:
        try:
            ports.stop()
            checkpoint.sendall(b".")
            checkpoint.recv(1)
        finally:
            try:
                ports.start(replica.entry.pid)
            except RestoreError as error:
                # Without the relay no client can reach the replica, so it is ended.
                replica.fail(str(error))


@contextmanager
def _relay_stopped(entry: RegistryEntry) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.setblocking(False)
        with sockets.address(entry.folder, _PAUSE_SOCKET) as path:
            supervisor.connect(path)
        watchdog, deadline = entry.watchdog(), time.monotonic() + relay.AGENT_SECONDS
        while not (replied := syscalls.readable([supervisor.fileno()], deadlines.INTERVAL)):
            watchdog.check()
            if time.monotonic() > deadline:
                break
        if not (replied and supervisor.recv(1)):
            raise RestoreError(
                "the replica's network relay didn't stop. Check that its sandbox, process "
                f"{entry.pid}, is not stopped or frozen, and try again."
            )
        yield
