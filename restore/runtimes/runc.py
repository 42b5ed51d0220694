"""runc as a runtime: CRIU restores the container, and our pager gives it its memory.

runc has flags for only a few of CRIU's options. It looks for CRIU on its PATH, so snapfs puts a
two-line wrapper script there that adds the other options. This also works for a container whose
bundle snapfs didn't write.
"""

import json
import os
import re
import shlex
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from snapfs.restore.criu import images, lsm, streams
from snapfs.restore.criu import program as criu
from snapfs.restore.description import ProcessDump
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import cgroups, memory
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.runtimes import locks, sockets, strays
from snapfs.restore.runtimes.container import foreign, spec
from snapfs.restore.runtimes.container.bundle import Bundle, add_rootfs
from snapfs.restore.runtimes.container.oci import OciRuntime

_CRIU_FLAGS = (
    *criu.COMMON_FLAGS,
    "--tcp-close",  # A TCP connection can't be shared among replicas, so each is closed.
    "--network-lock=skip",  # No connection is ever restored, so none needs a firewall rule.
)
_CRIU_DUMP_FLAGS = ("--skip-in-flight", "--link-remap", "--ghost-limit=4095M")
_RUNC_FLAGS = ("--file-locks", "--ext-unix-sk")
# The options that runc sends to CRIU override CRIU's command line. Only a configuration file
# overrides runc's options in turn.
_CRIU_CONFIG = "manage-cgroups=ignore\n"
_FATAL_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class RuncRuntime(OciRuntime):
    name = "runc"
    how_to_install = "Install it (`apt install runc`)"

    _bundle: Bundle
    _files: list[images.OpenFile]  # The files that the dumped container had open.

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
                self._files = images.files(replica.images)
                streams.redirect(replica.images, self._files, replica.description)
                lsm.adapt(replica.images)
                _write(replica.images, "descriptors.json", json.dumps(streams.NAMES))
            with replica.phase("rootfs"):
                mounting.result()

    def restore(self, replica: Replica) -> int:
        bundle = self._bundle
        inherited = [f"--inherit-fd=fd[{fd}]:{name}" for fd, name in enumerate(streams.NAMES)]
        environment = os.environ | {"PATH": _with_criu(bundle.path, inherited)}
        arguments = [
            *("restore", *_RUNC_FLAGS, "--image-path", replica.images, "--work-path", replica.work),
            *(["--lazy-pages"] if replica.pager else []),
        ]
        log = os.path.join(replica.work, "restore.log")
        with (
            replica.phase("criu"),
            sockets.adapted(replica, self._files, self._in_volume),
            locks.watched(replica, self._files, self._in_volume),
        ):
            try:
                pid = self.launch(replica, bundle, arguments, env=environment)
            except RestoreError:
                if os.path.exists(log):  # runc's own message doesn't give the cause.
                    raise criu.failure("restore the container", log, replica.logs) from None
                criu.check_version()
                raise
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
        from snapfs.restore.runtimes import obstacles, watches  # A restore doesn't need them.

        dump.description.process = ProcessDump(criu=criu.check_version())
        if dump.entry:
            state, name, outside = Bundle(dump.entry.folder).state, dump.entry.replica, []
        else:
            assert dump.container
            state, name = foreign.state_folder(), dump.container
            container = foreign.inspect(self.command(state), name)
            outside = container.outside()
        strays.check_container(dump, frozen=False)
        flags = [*_CRIU_DUMP_FLAGS, *outside, "--action-script", criu.hold_script(dump.folder)]
        command = [
            *(*self.command(state), "checkpoint", *_RUNC_FLAGS),
            *("--image-path", dump.images, "--work-path", dump.folder),
            *(["--leave-running"] if dump.leave_running else []),
            *("--", name),
        ]
        errors, log = (os.path.join(dump.folder, file) for file in ("runc.log", "dump.log"))
        for _ in range(criu.TRIES):
            watches.write_paths(dump)
            path = _with_criu(dump.folder, [*flags, *sockets.dump_flags(dump)])
            enter = "env", "-C", dump.folder, f"PATH={path}"
            with criu.holding(dump.inside, [*enter, *command], errors, self.name) as held:
                if held:
                    sockets.detach(dump)
                    strays.check_container(dump, frozen=True)
                    if dump.entry:
                        add_rootfs(dump, self.rootfs)
                    else:
                        container.add_rootfs(dump, self.rootfs)
                    yield
                    return
            if not criu.may_pass_next_time(log):
                break
            criu.empty(dump.images)
        raise obstacles.failure(dump, f"container {name}", log if os.path.exists(log) else errors)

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

    def _in_volume(self, path: bytes) -> bytes | None:
        """Return where a path of the container is on the worker, if that is in a volume."""
        for mount in reversed(self._bundle.config["mounts"]):  # A later mount covers earlier ones.
            target = os.fsencode(mount["destination"]).rstrip(b"/")
            if (path + b"/").startswith(target + b"/"):
                is_volume = spec.is_bind(mount)
                return os.fsencode(mount["source"]) + path[len(target) :] if is_volume else None
        return None

    def _configure(self, replica: Replica) -> Bundle:
        self.program()  # If runc is missing, the start fails before anything is mounted.
        self._bundle = bundle = Bundle(replica.folder)
        settings = bundle.configure(replica, self.rootfs)
        config, name = bundle.config, f"snapfs-{replica.id}"
        config["annotations"] = {"org.criu.config": _write(bundle.path, "criu.conf", _CRIU_CONFIG)}
        config["linux"]["cgroupsPath"] = name
        if settings.own_network:
            # The dump expects a network namespace to be passed in, so it gets the replica's.
            config["linux"]["namespaces"].append({"type": "network", "path": "/proc/self/ns/net"})
        replica.entry.notes.cgroups = cgroups.candidates(name)
        # runc puts the container's cgroup below or beside ours.
        replica.oom.cgroups = [os.path.join(at, name) for at in memory.own_cgroup().folders[:2]]
        replica.save()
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


def _with_criu(folder: str, flags: Sequence[str]) -> str:
    """Write a `criu` wrapper that adds `flags`, and return a PATH that finds it.

    The PATH works only for a process whose working directory is `folder`.
    """
    os.makedirs(programs := os.path.join(folder, "bin"), exist_ok=True)
    command = shlex.join([criu.find(), *_CRIU_FLAGS, *flags])
    os.chmod(_write(programs, "criu", f'#!/bin/sh\nexec {command} "$@"\n'), 0o700)
    # The path goes through /proc because `folder` may contain a colon, which PATH can't hold.
    return f"/proc/self/cwd/bin:{os.environ.get('PATH', os.defpath)}"


def _write(folder: str, name: str, text: str) -> str:
    with open(path := os.path.join(folder, name), "wb") as file:
        file.write(os.fsencode(text))
    return path
