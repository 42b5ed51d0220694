"""Dumping and restoring through runc, whether snapfs or a container engine wrote the bundle.

runc has flags for only a few of CRIU's options. It looks for CRIU on its PATH, so snapfs puts a
short wrapper script there that adds the other options.
"""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from snapfs.restore.criu import images, lsm, streams
from snapfs.restore.criu import program as criu
from snapfs.restore.description import Json, ProcessDump
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.replica import Replica
from snapfs.restore.runtimes import locks, sockets, strays
from snapfs.restore.runtimes.container import cgroupview, spec

_CRIU_FLAGS = (
    *criu.COMMON_FLAGS,
    "--tcp-close",  # A TCP connection can't be shared among replicas, so each is closed.
    "--network-lock=skip",  # No connection is ever restored, so none needs a firewall rule.
)
_CRIU_DUMP_FLAGS = ("--skip-in-flight", "--link-remap", "--ghost-limit=4095M")
_RUNC_FLAGS = ("--file-locks", "--ext-unix-sk")


def configure(config: Json, folder: str, *options: str) -> None:
    """Write CRIU's configuration file to `folder`, and name it in a container's `config`.

    The options that runc sends to CRIU override CRIU's command line. Only such a file overrides
    runc's options in turn.
    """
    text = "".join(f"{option}\n" for option in ("manage-cgroups=ignore", *options))
    path = _write(folder, "criu.conf", text)
    config["annotations"] = {**(config.get("annotations") or {}), "org.criu.config": path}


def adapt_images(replica: Replica) -> list[images.OpenFile]:
    """Edit the staged images for this replica, and return the files that the dump has open."""
    files = images.files(replica.images)
    streams.redirect(replica.images, files, replica.description)
    lsm.adapt(replica.images)
    _write(replica.images, "descriptors.json", json.dumps(streams.NAMES))
    return files


@contextmanager
def restoring(
    replica: Replica,
    config: Json,
    bundle: str,
    files: list[images.OpenFile],
    limits: str | None = None,
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Yield the arguments and the environment with which the block must run `runc restore`.

    If the block raises `RestoreError`, the cause from CRIU's log takes its place. The container
    gets the cgroup mounts and the cgroup namespace that `config` asks for. `limits` is as in
    `cgroupview.adapt`.
    """
    inherited = [f"--inherit-fd=fd[{fd}]:{name}" for fd, name in enumerate(streams.NAMES)]
    arguments = [
        *("restore", *_RUNC_FLAGS, "--image-path", replica.images, "--work-path", replica.work),
        *(["--lazy-pages"] if replica.pager else []),
    ]
    log, locate = os.path.join(replica.work, "restore.log"), partial(_in_volume, config)
    with (
        replica.phase("criu"),
        sockets.adapted(replica, files, locate),
        locks.watched(replica, files, locate),
    ):
        launcher = cgroupview.adapt(replica, config, files, limits)
        try:
            yield arguments, os.environ | {"PATH": _with_criu(bundle, inherited, launcher)}
        except RestoreError:
            if os.path.exists(log):  # runc's own message doesn't give the cause.
                raise criu.failure("restore the container", log, replica.logs) from None
            criu.check_version()
            raise


@contextmanager
def dumped(
    dump: Dump, runc: Sequence[str], name: str, outside: Sequence[str] = ()
) -> Iterator[None]:
    """Dump the container `name`, and hold it still while the block runs.

    `runc` is the program with its global flags, and `outside` are CRIU's --external flags.
    """
    from snapfs.restore.criu import realids  # A restore needs none of these.
    from snapfs.restore.runtimes import obstacles, watches

    dump.description.process = ProcessDump(criu=criu.check_version())
    strays.check_container(dump, frozen=False)
    ids = realids.needed_for(dump.pid)
    flags = [*_CRIU_DUMP_FLAGS, *outside, "--action-script", criu.hold_script(dump.folder, ids)]
    command = [
        *(*runc, "checkpoint", *_RUNC_FLAGS),
        *("--image-path", dump.images, "--work-path", dump.folder),
        *(["--leave-running"] if dump.leave_running else []),
        *("--", name),
    ]
    errors, log = (os.path.join(dump.folder, file) for file in ("runc.log", "dump.log"))
    for _ in range(criu.TRIES):
        watches.write_paths(dump)
        path = _with_criu(dump.folder, [*flags, *sockets.dump_flags(dump)])
        enter = "env", "-C", dump.folder, f"PATH={path}"
        with criu.holding(dump.inside, [*enter, *command], errors, "runc", (), False, ids) as held:
            if held:
                sockets.detach(dump)
                strays.check_container(dump, frozen=True)
                yield
                return
        if not criu.may_pass_next_time(log):
            break
        criu.empty(dump.images)
    raise obstacles.failure(dump, f"container {name}", log if os.path.exists(log) else errors)


def _in_volume(config: Json, path: bytes) -> bytes | None:
    """Return where a path of the container is on the worker, if that is in a volume."""
    for mount in reversed(config["mounts"]):  # A later mount covers earlier ones.
        target = os.fsencode(mount["destination"]).rstrip(b"/")
        if (path + b"/").startswith(target + b"/"):
            is_volume = spec.is_bind(mount)
            return os.fsencode(mount["source"]) + path[len(target) :] if is_volume else None
    return None


def _with_criu(folder: str, flags: Sequence[str], launcher: Sequence[str] = ()) -> str:
    """Write a `criu` wrapper that adds `flags`, and return a PATH that finds it.

    `launcher` is a command through which CRIU is started. The PATH works only for a process whose
    working directory is `folder`.
    """
    os.makedirs(programs := os.path.join(folder, "bin"), exist_ok=True)
    command = shlex.join([criu.find(), *_CRIU_FLAGS, *flags])
    script = f'exec {command} "$@"\n'
    if launcher:
        # runc first asks for CRIU's version, which needs no launcher. The real call is `swrk 3`.
        script = f'[ "$2" = 3 ] && exec {shlex.join(launcher)} {command} "$@"\n{script}'
    os.chmod(_write(programs, "criu", f"#!/bin/sh\n{script}"), 0o700)
    # The path goes through /proc because `folder` may contain a colon, which PATH can't hold.
    return f"/proc/self/cwd/bin:{os.environ.get('PATH', os.defpath)}"


def _write(folder: str, name: str, text: str) -> str:
    with open(path := os.path.join(folder, name), "wb") as file:
        file.write(os.fsencode(text))
    return path
