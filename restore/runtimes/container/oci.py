"""What runc and gVisor share: each takes a bundle, starts a detached container and exits."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from snapfs.restore.criu import program as criu
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, seccomp
from snapfs.restore.linux.namespaces import Namespaces
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.runtimes.container.bundle import Bundle, Rootfs


def find(name: str) -> str | None:
    """Return the path of a runtime's program, if it is installed."""
    variable = f"SNAPFS_{name.upper()}"
    folders = os.path.dirname(criu.INSTALLED), os.environ.get("PATH", ""), "/usr/sbin"
    if not (named := os.environ.get(variable)):
        path = shutil.which(name, path=":".join(filter(None, folders)))
    elif not (path := shutil.which(named)):
        raise RestoreError(f"{variable} names {named}, which is not a program. Correct it.")
    return path and os.path.abspath(path)


class OciRuntime(Runtime):
    how_to_install: str

    def __init__(self, rootfs: Rootfs) -> None:
        self.rootfs = rootfs

    def program(self) -> str:
        if path := find(self.name):
            return path
        raise RestoreError(
            f"{self.name} is not installed. {self.how_to_install}, "
            f"or point SNAPFS_{self.name.upper()} at one."
        )

    def command(self, state: str) -> list[str]:
        """Return the program and global flags for commands on the containers in `state`."""
        return [self.program(), "--root", state]

    def probe(self, replica: Replica, command: Sequence[str]) -> Sequence[str]:
        return [*self.command(Bundle(replica.folder).state), "exec", replica.id, *command]

    def launch(
        self, replica: Replica, bundle: Bundle, arguments: Sequence[str], **options: object
    ) -> int:
        """Have the runtime start a detached container, and return its pid on the host."""
        log, pidfile = (os.path.join(bundle.path, name) for name in ("runtime.log", "pid"))
        bundle.write()
        output = replica.output
        command = [
            *(*self.command(bundle.state), "--log", log, "--log-format=json", *arguments),
            *("--detach", "--bundle", bundle.path, "--pid-file", pidfile, replica.id),
        ]
        streams = {"stdin": output.stdin, "stdout": output.stdout, "stderr": output.stderr}
        if replica.plan.is_filtered:
            # The container inherits the filter from the runtime. So it adds to a profile without
            # any merging of rules, and doesn't apply to what `exec` starts later.
            options["preexec_fn"] = seccomp.installer()
        if replica.wait(replica.inside.spawn(command, **streams, **options), self.name):
            raise RestoreError(self._explain(replica, last_error(log)))
        with open(pidfile, "rb") as file:
            return replica.inside.host_pid(int(file.read()))

    def _explain(self, replica: Replica, error: str) -> str:
        if replica.plan.is_served and "executable file not found" in error:
            return (
                "the image has no python3 or python on its PATH. Install Python 3.10 or later in "
                "it, or name the folder that has one with --setup-env PATH=FOLDER."
            )
        message = f"{self.name} can't start the container: {error}"
        if replica.plan.seccomp:
            message += f"\nIf the seccomp profile is the cause, allow what {self.name} needs in it."
        return message


def output_of(inside: Namespaces, command: Sequence[str]) -> str:
    done = deadlines.run(command, spawn=inside.spawn)
    return done.stdout + done.stderr


def last_error(log: str) -> str:
    return logged_error(log) or "it ended without a message"


def logged_error(log: str) -> str:
    """Return the last error in a runtime's JSON log, or an empty string."""
    message = ""
    with suppress(OSError), open(log, "rb") as file:
        for line in file:
            with suppress(ValueError, LookupError, TypeError):
                if (entry := json.loads(line))["level"] in ("error", "fatal"):
                    message = entry["msg"]
    return message.strip().removeprefix("runc run failed: ")
