"""Running CRIU: finding it, holding a dump until it is stored, and explaining its failures."""

import logging
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from snapfs.restore.criu import causes
from snapfs.restore.errors import RestoreError, StalledError
from snapfs.restore.linux import deadlines, processes, syscalls
from snapfs.restore.linux.namespaces import Namespaces

logger = logging.getLogger(__name__)

INSTALLED = "/usr/local/lib/snapfs/bin/criu"
OLDEST = (4, 2)
# The number of failure logs to keep, so that a restore that fails in a loop can't fill the disk.
KEPT_LOGS = 50
# How often a dump is tried if it `may_pass_next_time`. Each try freezes the workload again.
TRIES = 5

COMMON_FLAGS = (
    "--no-default-config",
    # Name a folder with no plugins, because CRIU's CUDA plugin would conflict with the GPU step.
    "--libdir=/proc/sys",
    "--manage-cgroups=ignore",  # A replica stays in the cgroups in which CRIU is started.
    "--shell-job",
    "--file-locks",
    "--ext-unix-sk",
)

_GET_CRIU = "Run tools/setup in snapfs's source to install CRIU 4.2, or point SNAPFS_CRIU at one."

# CRIU runs this action script at each stage. After the dump, with the workload still frozen, it
# writes to the FIFO `dumped` and waits for a line on the FIFO `verdict`. The only writer of that is
# the process that stores the snapshot. If that process dies, `read` fails, and CRIU lets the
# workload run on. Each FIFO is first opened for both reading and writing, which never blocks.
_HOLD_SCRIPT = """#!{shell}
case $CRTOOLS_SCRIPT_ACTION in {stages}) ;; *) exit 0 ;; esac
exec 3<>"$0.verdict" <"$0.verdict" 3>&-
echo 1<>"$0.dumped" && read -r verdict && [ "$verdict" = stored ]
"""

# The cause of a failure is an error line, with one exception. If CRIU can't stop a process, it logs
# only a warning, and the error that follows is misleading.
_CAUSE = r"(?:Error \(\S+\): |Warn .*: (?=Unable to interrupt))(.*)"
_HARMLESS = r"RLIMIT_NOFILE|criu/kerndat\.c|(Dumping|Restoring) FAILED"


class CriuError(RestoreError):
    def __init__(self, message: str, line: str) -> None:
        super().__init__(message)
        self.line = line  # The first error in CRIU's log.


def find() -> str:
    if named := os.environ.get("SNAPFS_CRIU"):
        if path := _program(named):
            return os.path.abspath(path)
        raise RestoreError(f"SNAPFS_CRIU names {named}, which is not a program. {_GET_CRIU}")
    if path := _program(INSTALLED) or _program("criu"):
        return os.path.abspath(path)
    raise RestoreError(f"CRIU is not installed. {_GET_CRIU}")


def check_version() -> str:
    """Return CRIU's version, or refuse one that is too old. This runs it, so it takes a moment."""
    path = find()
    try:
        text = deadlines.run([path, "--version"]).stdout
    except OSError as error:
        raise RestoreError(f"can't run {path}: {error}. {_GET_CRIU}") from error
    if not (found := re.search(r"Version: ((\d+)\.(\d+)[\d.]*)", text)):
        raise RestoreError(f"{path} doesn't print a version as CRIU does. {_GET_CRIU}")
    if (int(found[2]), int(found[3])) < OLDEST:
        raise RestoreError(f"{path} is CRIU {found[1]}, which is too old. {_GET_CRIU}")
    return found[1]


def hold_script(folder: str, ids: tuple[int, int] | None = None) -> str:
    """Write the action script that makes CRIU wait after a dump, and return its path.

    With `ids`, as for `holding`, it waits before the dump too.
    """
    path = os.path.join(folder, "hold")
    with open(path, "w", encoding="ascii") as file:
        # A shell gives up an effective user that is not its real one, unless it gets -p.
        shell, stages = ("/bin/sh -p", "pre-dump|post-dump") if ids else ("/bin/sh", "post-dump")
        file.write(_HOLD_SCRIPT.format(shell=shell, stages=stages))
    os.chmod(path, 0o700)
    for fifo in ("dumped", "verdict"):
        with suppress(FileExistsError):  # The dump is being tried again.
            os.mkfifo(f"{path}.{fifo}", 0o600)
    return path


@contextmanager
def holding(
    inside: Namespaces,
    command: Sequence[str],
    log: str,
    name: str,
    workers: Sequence[int] = (),
    own_ipc: bool = False,
    ids: tuple[int, int] | None = None,
) -> Iterator[bool]:
    """Run a dump, and yield True once it waits in its hold script, or False if it ended first.

    The dump succeeds only if the block exits without an exception. The command's output goes to
    `log`, and the hold script must be in the same folder. `name` is what messages call the command.
    `workers` are processes outside its tree whose activity also counts as its progress. With
    `own_ipc`, the command runs in a new IPC namespace. `ids` are from `realids.needed_for`.
    """
    script = os.path.join(os.path.dirname(log), "hold")
    # `fifos` closes first, which ends the hold script. `waiting` then waits for the dump to exit,
    # so the workload has been released by the time the caller goes on.
    with ExitStack() as waiting, ExitStack() as fifos:
        dumped, verdict = (
            fifos.enter_context(open(f"{script}.{fifo}", "r+b", buffering=0))
            for fifo in ("dumped", "verdict")
        )
        with open(log, "wb") as errors:
            # A program that CRIU starts may give up root, and that user could read its variables.
            env = {"PATH": os.environ.get("PATH", os.defpath)} if ids else None
            child = inside.spawn(command, own_ipc=own_ipc, env=env, stdout=errors, stderr=errors)
        waiting.callback(_await_release, child, name)
        waiting.callback(os.close, ended := syscalls.pidfd_open(child.pid))
        watchdog = deadlines.Watchdog(name, deadlines.trees(child.pid, *workers))
        try:
            held = dumped.fileno() in watchdog.readable(dumped.fileno(), ended)
            if held and ids:
                from snapfs.restore.criu import realids  # A restore doesn't need it.

                realids.give(processes.tree(child.pid)[-2].host, ids)  # The last is its script.
                dumped.read(1)
                verdict.write(b"stored\n")
                held = dumped.fileno() in watchdog.readable(dumped.fileno(), ended)
        except StalledError as error:
            raise RestoreError(f"the dump was given up: {error}") from None
        yield held
        if held:
            verdict.write(b"stored\n")


def _await_release(child: "subprocess.Popen[bytes]", name: str) -> None:
    """Wait for a dump to exit, which releases the workload.

    The dump is never killed. The workload may be running code that CRIU has injected into it, and
    only CRIU can remove that code.
    """
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGCONT)
    try:
        deadlines.Watchdog(name, deadlines.trees(child.pid)).await_exit(child.pid)
    except StalledError as error:
        logger.warning("the workload stays frozen until %s has ended: %s", name, error)
        deadlines.abandon(child)
    else:
        child.wait()


def explanation(log: str) -> str:
    """Return the first real error in CRIU's log. The later ones are only its consequences."""
    try:
        with open(log, encoding="utf-8", errors="replace") as file:
            lines = [line.strip() for line in file if line.strip()]
    except OSError:
        lines = []
    for line in lines:
        if (found := re.search(_CAUSE, line)) and not re.search(_HARMLESS, line):
            return found[1]
    with suppress(OSError):
        if not lines and not os.statvfs(log).f_bavail:
            return "No space left on the disk, even for its log"
    return lines[-1] if lines else "it exited with no error message"


def failure(
    what: str,
    log: str,
    keep_in: str,
    known: tuple[str, str] | None = None,
    *,
    is_dump: bool = False,
) -> RestoreError:
    """Return the error for "CRIU can't `what`", and move the log to the folder `keep_in`.

    `known` is the cause and its fix, if the caller knows them better than the log does.
    """
    try:
        check_version()
    except RestoreError as error:
        return error
    line = explanation(log)
    cause, fix = known or (line, causes.fix_for(line, is_dump=is_dump))
    return CriuError(f"CRIU can't {what}: {cause}\n{fix}{_keep(log, keep_in)}", line)


def may_pass_next_time(log: str) -> bool:
    """Tell whether a dump failed on a socket or a watch that was made just before the freeze.

    An older watch without a path doesn't get this far, since `watches.write_paths` refuses it.
    """
    line = explanation(log)
    return any(causes.matches(cause, line) for cause in (causes.BUSY, causes.NEW_WATCH))


def empty(folder: str) -> None:
    """Remove the images of a dump that failed."""
    for name in os.listdir(folder):
        os.unlink(os.path.join(folder, name))


def _program(name: str) -> str | None:
    """Find a program like `shutil.which`. Importing shutil takes longer than starting CRIU."""
    paths = [name] if "/" in name else [os.path.join(at, name) for at in os.get_exec_path()]
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _keep(log: str, folder: str) -> str:
    path = os.path.join(folder, f"criu-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log")
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        for old in sorted(n for n in os.listdir(folder) if n.startswith("criu-"))[:-KEPT_LOGS]:
            os.unlink(os.path.join(folder, old))
        os.replace(log, path)  # Move it, because the disk may be too full for a copy.
    except OSError:
        return ""
    return f"\nIts log is {path}"
