"""runc as a runtime for the bundle of a container engine, which also owns the container."""

import copy
import os
import re
import signal
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from msgspec import Struct

from snapfs.node.wrapper import key, log
from snapfs.node.wrapper.messages import RUNTIME, Assignment
from snapfs.restore.criu import images
from snapfs.restore.criu import program as criu
from snapfs.restore.criu.fields import UtsnsEntry
from snapfs.restore.description import ImageSettings
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes
from snapfs.restore.linux.namespaces import NetworkOnly, raise_loopback
from snapfs.restore.plan import Plan
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.runtimes.container import oci, runccriu
from snapfs.restore.runtimes.strays import EnteredError
from snapfs.store import retry
from snapfs.telemetry import trace

# How often a dump is tried while kubelet's `exec` probes, or a user's `exec`, get in its way.
DUMP_TRIES = 5


class EngineRuntime(Runtime):
    name = RUNTIME

    _files: list[images.OpenFile]

    def __init__(self, job: Assignment) -> None:
        self._job, self._container = job, job.container

    def start(self, replica: Replica) -> int:
        """Wait until the engine has started the container that runc has created."""
        while os.path.exists(self._container.start_fifo) and processes.started(self._job.pid):
            time.sleep(0.02)
        return self._job.pid

    @contextmanager
    def preparing_restore(self, replica: Replica) -> Iterator[None]:
        criu.find()
        yield
        self._files = runccriu.adapt_images(replica)
        _rename_host(replica.images, self._container.host_name())

    def restore(self, replica: Replica) -> int:
        """Restore the container with every process stopped, and return the pid of its first."""
        asked, output = self._container, replica.output
        config = copy.deepcopy(asked.config)
        runccriu.configure(config, asked.bundle, "leave-stopped")
        errors = os.path.join(replica.work, "runc.log")
        pidfile = asked.flags.get("pid-file") or os.path.join(replica.work, "pid")
        with (
            asked.configured(config),
            runccriu.restoring(replica, config, asked.bundle, self._files) as (arguments, env),
        ):
            command = [
                *(*asked.runc, "--log", errors, "--log-format=json", *arguments, "--detach"),
                *(["--no-pivot"] if "no-pivot" in asked.flags else []),
                *("--bundle", asked.bundle, "--pid-file", pidfile, asked.id),
            ]
            streams = {"stdin": output.stdin, "stdout": output.stdout, "stderr": output.stderr}
            # runc stays in our process group, so that `create` can wait for it if we are killed.
            child = replica.inside.spawn(command, env=env, start_new_session=False, **streams)
            if replica.wait(child, "runc"):
                raise RestoreError(f"runc can't restore the container: {oci.last_error(errors)}")
        with open(pidfile, "rb") as file:
            return int(file.read())

    def adjust(self, replica: Replica) -> None:
        """Do for the restored processes what runc does only for a new container."""
        config, output = self._container.config, replica.output
        process = config["process"]
        for fd in (output.stdin, output.stdout, output.stderr):
            if stat.S_ISFIFO(os.fstat(fd).st_mode):  # Its user must be able to open /dev/stdout.
                os.fchown(fd, process.get("user", {}).get("uid", 0), -1)
        log.release(output.stdin, output.stdout)
        if self._container.joins("network") is None:
            replica.inside = NetworkOnly(f"/proc/{replica.entry.pid}/ns/net")
            replica.inside.call(raise_loopback)
        if (score := process.get("oomScoreAdj")) is not None:
            for one in replica.processes():
                with open(f"/proc/{one.host}/oom_score_adj", "wb", 0) as file:
                    file.write(b"%d" % score)
        devices = config["linux"].get("devices") or ()
        if cards := [{"fileMode": 0o666} | d for d in devices if key.GPU_DEVICE.match(d["path"])]:
            from snapfs.restore.runtimes.container import gpus

            gpus.renew_devices({**config, "linux": {"devices": cards}}, replica.entry.pid)

    def resume(self, replica: Replica) -> None:
        # Children go first, so that no parent finds one stopped.
        for process in reversed(replica.processes()):
            with suppress(ProcessLookupError):
                os.kill(process.host, signal.SIGCONT)

    @contextmanager
    def dump(self, dump: Dump) -> Iterator[None]:
        from snapfs.restore.runtimes.container.foreign import ForeignContainer

        asked = self._container
        outside = ForeignContainer(dump.pid, asked.bundle, asked.root, asked.config).outside()
        outside = [flag for flag in outside if not flag.startswith("--external=net[")]
        with ExitStack() as stack:
            for tries in count(1):
                try:
                    stack.enter_context(runccriu.dumped(dump, asked.runc, asked.id, outside))
                    break
                except EnteredError:
                    if tries == DUMP_TRIES:
                        raise
                    criu.empty(dump.images)
            dump.description.image = ImageSettings(id=self._job.fit.overlay.image)
            yield

    def probe(self, replica: Replica, command: Sequence[str]) -> Sequence[str]:
        # The engine shows the last error in its own log file as the cause of any later failure.
        return [*self._container.runc, "--log", os.devnull, "exec", self._container.id, *command]


class _Streams(Struct):
    stdin: int
    stdout: int
    stderr: int


def replica_of(
    job: Assignment,
    plan: Plan,
    entry: RegistryEntry,
    guard: int,
    streams: Sequence[int],
    fail: Callable[[str], None],
) -> Replica:
    network = f"/proc/{job.pid}/ns/net" if job.pid else job.container.joins("network")
    replica = Replica(
        plan,
        entry,
        NetworkOnly(network),
        guard,
        _Streams(*streams),
        logs=os.path.join(job.settings.state, "logs"),
        retry_deadline=job.settings.retry_deadline or retry.DEADLINE,
        span=trace.span,
        fail=fail,
    )
    replica.oom.close()  # The engine reports these kills.
    devices = (device["path"] for device in job.container.config["linux"].get("devices") or ())
    if cards := [found for path in devices if (found := re.fullmatch(r"/dev/nvidia(\d+)", path))]:
        from snapfs.restore.gpuchoice import GpuChoice

        names, minors = ",".join(card[0] for card in cards), {int(card[1]) for card in cards}
        replica.gpus = GpuChoice(names, False, minors, [])
    return replica


def _rename_host(folder: str, name: str) -> None:
    """Change the host name in the images. CRIU would give the old one to the whole new pod."""
    for image in (image for image in os.listdir(folder) if image.startswith("utsns-")):
        with images.reading(folder, image) as data:
            change = {UtsnsEntry.NODENAME: os.fsencode(name)}
            edited = [entry.edited(change) for entry in images.entries("utsns", data)]
        images.write(folder, image, "utsns", edited)
