"""The side of `create`: launching a supervisor, and having runc create a container cold."""

import copy
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import BinaryIO, NoReturn

from snapfs import launcher, protocol
from snapfs.errors import SnapfsError
from snapfs.node.wrapper import folders, log, supervisor
from snapfs.node.wrapper.annotations import PREFIX
from snapfs.node.wrapper.container import ColdStartError, Container
from snapfs.node.wrapper.messages import GIVE_UP, Assignment, Verdict
from snapfs.replicas.messages import Hello
from snapfs.restore.linux import deadlines, processes, seccomp, syscalls

# How long a restore that is given up gets to end its processes.
END_SECONDS = 10.0

_NAME = "the container's supervisor"


def restore(job: Assignment) -> None:
    """Return once the container is restored, and waits for `start`. A failure leaves no trace."""
    ours, its = socket.socketpair()
    group = None
    with (
        ours,
        ours.makefile("rb") as lines,
        open(syscalls.memfd_create("volumes"), "rb") as journal,
    ):
        try:
            with its:
                fds = [its.fileno(), journal.fileno(), 0, 1, 2]
                launcher.launch(supervisor.restore, job, fds, _NAME)
            verdict = Verdict("snapfs", f"{_NAME} was killed.")
            for line in lines:
                if isinstance(message := protocol.decode(line, Hello | Verdict), Verdict):
                    verdict = message
                    break
                with suppress(ProcessLookupError):
                    group = os.getpgid(message.pid)
            if verdict.reason:
                raise ColdStartError(verdict.reason, verdict.text)
        except Exception:
            signal.alarm(0)
            _undo(job, group, journal)
            raise


def create_cold(command: list[str], job: Assignment) -> None:
    """Create the container and exit, leaving a supervisor that takes its snapshot.

    This returns only if nothing has been done, so that plain runc can take over.
    """
    from snapfs.restore.runtimes.container import runccriu
    from snapfs.warm.start import AWAITS_READY

    asked = job.container
    config = copy.deepcopy(asked.config)
    config["process"]["env"] = [*(config["process"].get("env") or ()), f"{AWAITS_READY}=1"]
    try:
        runccriu.configure(config, asked.bundle)
        asked.write(config)
    except OSError as error:
        _forgo_snapshot(job, error)
        return
    if check := job.options.ready:
        log.events.info("a snapshot is taken once %s passes, from inside the pod.", check)
    else:
        way_out = f"If it never does, set the annotation {PREFIX}ready."
        log.events.info("a snapshot is taken once the program calls app.ready(). %s", way_out)
    # The container inherits the filter from runc, so it adds to the container's own profile.
    status = _create(command, seccomp.installer() if job.is_filtered else None)
    try:
        asked.write(asked.config)
        if status == 0:
            job.pid = _pid(asked)
            launcher.launch(supervisor.cold, job, [syscalls.pidfd_open(job.pid), 0, 1, 2], _NAME)
    except Exception as error:  # The container exists by now, and must run whatever has failed.
        _forgo_snapshot(job, error)
    os._exit(status)


def create_with_terminal(command: list[str], asked: Container, message: str) -> NoReturn:
    """Create the container, and write a message to its terminal, which is its log."""
    if (status := _create(command)) == 0:
        with suppress(OSError, ValueError, SnapfsError):
            flags = os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK
            os.write(os.open(f"/proc/{_pid(asked)}/fd/1", flags), f"{message}\n".encode())
    os._exit(status)


def _forgo_snapshot(job: Assignment, error: Exception) -> None:
    log.not_stored(job.settings, f"no snapshot will be taken: {error}.")


def _create(command: list[str], prepare: Callable[[], None] | None = None) -> int:
    # The engine may pass further descriptors, which are for the container.
    status = subprocess.call(command, close_fds=False, preexec_fn=prepare)
    return status if status >= 0 else 128 - status


def _pid(asked: Container) -> int:
    if path := asked.flags.get("pid-file"):
        with open(path, "rb") as file:
            return int(file.read())
    return int(json.loads(deadlines.run([*asked.runc, "state", asked.id]).stdout)["pid"])


def _undo(job: Assignment, group: int | None, journal: BinaryIO) -> None:
    """Remove what a restore has done, whether its supervisor has failed, stalled or died."""
    asked = job.container
    with ExitStack() as afterwards:
        afterwards.callback(folders.undo, journal)
        afterwards.callback(job.fit.overlay.revert)
        afterwards.callback(asked.write, asked.config)
        if group is not None:
            _end_group(group)
        if os.path.exists(asked.state):
            syscalls.libc.umount2(os.fsencode(f"{asked.state}/criu-root"), syscalls.MNT_DETACH)
            deadlines.run([*asked.runc, "delete", "--force", asked.id])


def _end_group(group: int) -> None:
    """End the supervisor's process group, which has runc and CRIU too, and what they restore."""
    with suppress(ProcessLookupError):
        os.killpg(group, GIVE_UP)
    deadline = time.monotonic() + END_SECONDS
    while (members := processes.group(group)) and time.monotonic() < deadline:
        # Once the restored processes are dead, runc and CRIU clean up and exit by themselves.
        for process in (process for member in members for process in processes.tree(member)):
            if processes.pids(process.host)[1:]:
                with suppress(ProcessLookupError):
                    os.kill(process.host, signal.SIGKILL)
        time.sleep(0.005)
    if members:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
