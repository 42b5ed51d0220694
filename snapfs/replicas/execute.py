"""`snapfs exec`: running a command in a replica, and seeing it through to its end.

The command is in the replica's PID namespace, so the kernel ends it with the replica. That
namespace can't go away before the command has been reaped. Its parent, nsenter, therefore has a
session of its own, and reaps it even while this process is suspended or after it was killed.
"""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from snapfs.errors import SnapfsError, UnsupportedError
from snapfs.replicas import entering, terminal
from snapfs.replicas.entering import Execution
from snapfs.replicas.launch import PASSED_SIGNALS
from snapfs.restore.linux import deadlines, processes, syscalls
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.runtimes.container import oci
from snapfs.restore.runtimes.container.bundle import Bundle
from snapfs.settings import Settings

# The exit statuses are those of a shell and of Docker.
CANNOT_RUN, NOT_FOUND, KILLED = 126, 127, 128 + signal.SIGKILL
# A runtime may report its lost container this many seconds before that has quite ended.
END_TIMEOUT = 1.0

# What a runtime's error says if the command is to blame. The first pattern that matches counts.
_STATUSES = {
    r"permission denied|is a directory|exec format error": CANNOT_RUN,
    r"executable file not found|no such file|error finding executable": NOT_FOUND,
}
_BAD_FOLDER = r"chdir|working directory"


def execute(settings: Settings, entry: RegistryEntry, wanted: Execution, interactive: bool) -> int:
    """Run a command on this process's streams, and return its status as a shell gives it."""
    if entry.runtime not in ("criu", "runc", "runsc"):
        raise UnsupportedError(
            f"replica {entry.replica} belongs to a container engine. Use `kubectl exec`, or that "
            "engine's own command."
        )
    with ExitStack() as stack:
        try:
            stack.callback(os.close, ended := syscalls.pidfd_open(entry.pid))
            if not (entry.guard and entry.is_alive(entry.guard)):
                raise ProcessLookupError
            if entry.runtime == "criu":
                entrance = entering.to_process(entry, wanted)
            else:
                entrance = entering.to_container(entry, wanted, _runtime(settings, entry), stack)
        except (ProcessLookupError, FileNotFoundError):
            raise SnapfsError(
                f"replica {entry.replica} has just ended. `snapfs ps` shows its state."
            ) from None
        status = _run(entrance, entry.runtime, wanted.has_terminal, interactive)
        if not (status and entrance.log and (error := oci.logged_error(entrance.log))):
            return status
        if re.search(_BAD_FOLDER, error):
            raise SnapfsError("the command can't enter its folder. Give another with --workdir.")
        for pattern, status in _STATUSES.items():
            if re.search(pattern, error):
                return status  # The runtime has printed the cause.
        if syscalls.readable([ended], END_TIMEOUT):
            return KILLED
        raise SnapfsError(
            f"{entry.runtime} can't run the command: {error}. "
            "If the replica is being checkpointed, try again afterwards."
        )


def _runtime(settings: Settings, entry: RegistryEntry) -> list[str]:
    from snapfs.replicas import components  # It is slow to load, and a process doesn't need it.

    runtime = components.runtime(settings, entry.runtime)
    assert isinstance(runtime, oci.OciRuntime)
    return runtime.command(Bundle(entry.folder).state)


def _run(entrance: entering.Entrance, runtime: str, has_terminal: bool, interactive: bool) -> int:
    with ExitStack() as stack:
        pty = None
        # A runtime reads ahead, and would take the keys that are meant for a pager or a shell.
        streams = [0 if interactive or not os.isatty(0) else subprocess.DEVNULL, 1, 2]
        if has_terminal:
            # runc makes another terminal in the container, and only that one may interpret input.
            pty = stack.enter_context(terminal.opened(is_raw=runtime == "runc"))
            streams = [pty.slave] * 3
            if entrance.uid is not None:
                os.fchown(pty.slave, entrance.uid, -1)
        elif runtime == "runsc":
            streams = stack.enter_context(_piped(streams[0]))
        nsenter = subprocess.Popen(
            entrance.command,
            env=entrance.env,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            pass_fds=entrance.fds,
            cwd="/",
            start_new_session=True,
        )
        stack.callback(nsenter.wait)
        send = partial(_signal, entrance, nsenter)
        stack.callback(send, signal.SIGKILL)  # It still runs only after an error here.
        stack.callback(os.close, exited := syscalls.pidfd_open(nsenter.pid))
        for number in PASSED_SIGNALS:
            stack.enter_context(_handling(number, send))
        if pty:
            stack.enter_context(_handling(signal.SIGWINCH, lambda _: pty.copy_size()))
            pty.copy_size()
        wait = pty.relay if pty else syscalls.readable
        while not wait([exited], deadlines.INTERVAL):
            _wake(nsenter)
        if pty:
            pty.drain()
        code = nsenter.wait()
    return code if code >= 0 else 128 - code


@contextmanager
def _piped(stdin: int) -> Iterator[list[int]]:
    """Yield pipes that lead to this process's streams.

    gVisor ignores the offset of a file that it is given, and makes other streams non-blocking.
    """
    cat = partial(subprocess.Popen, ["cat"], env={"PATH": os.defpath}, start_new_session=True)
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    with (
        cat(stdin=pipe, stdout=1, stderr=quiet) as output,
        cat(stdin=pipe, stdout=2, stderr=quiet) as errors,
        cat(stdin=stdin, stdout=pipe, stderr=quiet) as source,
    ):
        try:
            yield [end.fileno() for end in (source.stdout, output.stdin, errors.stdin) if end]
            for copier in (output, errors):
                copier.communicate()
        finally:
            for copier in (source, output, errors):
                copier.kill()


def _signal(entrance: entering.Entrance, nsenter: "subprocess.Popen[bytes]", number: int) -> None:
    """Send a signal to the command. A process's whole group gets it, as from a terminal."""
    if nsenter.poll() is not None:
        return
    if command := entrance.kill(number):
        deadlines.run(command, env=entrance.env, stdin=subprocess.DEVNULL, start_new_session=True)
        return
    for pid in processes.children(nsenter.pid) or [nsenter.pid]:
        if entrance.log and not processes.children(pid):
            # runc outlives the command, and ignores signals, while a background job has its output.
            number = signal.SIGKILL
        with suppress(ProcessLookupError):
            os.kill(-pid if os.getpgid(pid) == pid else pid, number)
    if number == signal.SIGKILL:
        nsenter.send_signal(signal.SIGCONT)


def _wake(nsenter: "subprocess.Popen[bytes]") -> None:
    """nsenter stops itself when its child stops. Let it go on once the child has, or has died."""
    its, *children = map(processes.job, (nsenter.pid, *processes.children(nsenter.pid)))
    if its and its.stopped and not any(child and child.stopped for child in children):
        nsenter.send_signal(signal.SIGCONT)


@contextmanager
def _handling(number: int, handler: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(ValueError):  # Only the main thread can set handlers.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under nohup.
                previous = signal.signal(number, lambda *_: handler(number))
                stack.callback(signal.signal, number, previous)
        yield
