"""The operator's hooks: commands from the worker's own settings, never from a snapshot.

Each is an argument list that runs without a shell, and gets the replica's state as JSON on stdin.
"""

import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from snapfs.restore.linux import deadlines, processes, syscalls
from snapfs.restore.steps.hooks import HookError

OCI_VERSION = "1.0.2"
# The state that the OCI runtime specification gives a container at the matching moment.
STATUS = {
    "pre-checkpoint": "running",
    "post-checkpoint": "running",
    "pre-restore": "creating",
    "post-restore": "created",
    "post-stop": "stopped",
}
SHOWN_OUTPUT = 4096  # An error shows this much of the end of a hook's output: a whole traceback.
# A killed hook holds its locks and ports until it has exited, and the next hook may need them. The
# wait for that exit has a limit, because a process that is stuck in the kernel outlasts SIGKILL.
KILL_SECONDS = 5.0


class HostHooks(NamedTuple):
    commands: Mapping[str, Sequence[Sequence[str]]]
    deadline: float

    def run(self, event: str, state: Mapping[str, object]) -> None:
        """Run an event's commands in turn, and stop at the first that fails."""
        for command in self.commands.get(event, ()):
            whole = {"ociVersion": OCI_VERSION, "hook": event, "status": STATUS[event], **state}
            _run(f"the {event} hook {command[0]}", command, json.dumps(whole), self.deadline)


def _run(name: str, command: Sequence[str], state: str, deadline: float) -> None:
    # Pipes could block here, because a hook may leave its input unread, or may start a daemon that
    # keeps its output open. So both are files in memory.
    with (
        open(syscalls.memfd_create("state"), "w+") as stdin,
        open(syscalls.memfd_create("output"), "rb") as output,
    ):
        stdin.write(state + "\n")
        stdin.seek(0)
        try:
            process = subprocess.Popen(
                command, stdin=stdin, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise HookError(
                f"can't start {name}: {error.strerror}. Check [hooks] in the settings."
            ) from error
        status = _wait(process, deadline)
        if status == 0:
            return
        output.seek(max(0, output.seek(0, os.SEEK_END) - SHOWN_OUTPUT))
        text = output.read(SHOWN_OUTPUT).decode(errors="replace").rstrip()
    if status is None:
        what = f"didn't finish in {deadline:g} s (the setting hook_deadline)"
    else:
        what = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    raise HookError(f"{name} {what}" + (f":\n{text}" if text else "."))


def _wait(process: "subprocess.Popen[bytes]", deadline: float) -> int | None:
    """Return the exit status, or None after ending an overdue hook and all that it started."""
    pidfd = syscalls.pidfd_open(process.pid)
    finished = False
    try:
        poller = select.poll()
        poller.register(pidfd, select.POLLIN)
        finished = bool(poller.poll(min(deadline * 1000, 2**31 - 1)))
    finally:
        os.close(pidfd)
        if not finished:
            _kill_group(process.pid)
            deadlines.abandon(process)
    return process.wait() if finished else None


def _kill_group(leader: int) -> None:
    """Kill a process group, and wait for its members to exit."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    deadline = time.monotonic() + KILL_SECONDS
    while processes.group(leader) and time.monotonic() < deadline:
        time.sleep(0.01)
