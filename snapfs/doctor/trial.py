"""Checks that run real snapfs commands against a temporary store.

Each command is a new process of this Python, so a Python build that lacks a feature fails just as
it would for the user. No command gets the user's store, credentials or hooks.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress

from snapfs.doctor.finding import Finding, finding

# A command takes about a second on an idle machine.
TIMEOUT = 60

_CONTENT = b"snapfs doctor\n"
_KEPT = ("SNAPFS_CRIU",)
# The workload prints three values: one chosen before the snapshot, which shows that it was
# restored, one that shows that its hook ran, and a random number that differs only if it was
# reseeded.
_WORKLOAD = """
import os, random
from snapfs import app
os.chdir("/")
born, hooks = os.urandom(8).hex(), []
app.after_restore(lambda: hooks.append(app.replica_id()))
app.ready()
print(born, any(hooks), random.random())
"""


class _TrialError(Exception):
    """A trial has failed. The message says at which step, and how."""


def mount() -> Finding:
    return _attempt("mount", _mount, None, "a file was published, mounted and read back")


def replica(parent: str) -> Finding:
    """Try a checkpoint and a restore in a temporary folder below `parent`.

    `parent` should be on the same filesystem as the state folder.
    """
    detail = "a process was snapshotted and restored, with its hooks and a new seed"
    return _attempt("replica", _replica, parent, detail)


def _attempt(check: str, trial: Callable[[str], None], parent: str | None, detail: str) -> Finding:
    try:
        with tempfile.TemporaryDirectory(prefix="snapfs-doctor-", dir=parent) as folder:
            trial(os.path.realpath(folder))
    except (_TrialError, OSError, ValueError) as error:
        fix = f"Fix that cause. If it lies in {sys.executable}, install snapfs in another Python."
        return finding(check, "problem", str(error), fix)
    return finding(check, "ok", detail)


def _mount(folder: str) -> None:
    with open(f"{folder}/file", "wb") as file:
        file.write(_CONTENT)
    os.mkdir(point := f"{folder}/mount")
    _snapfs(folder, "publish", "trial", f"{folder}/file")
    try:
        _snapfs(folder, "mount", "trial", point, "--detach")
        # A child process reads the file, because a read from a hung mount can't time out.
        if _run(folder, "a read from the mount", "cat", f"{point}/file").stdout != _CONTENT:
            raise _TrialError("the mount gave other bytes than were published")
    except BaseException:
        with suppress(_TrialError):
            _snapfs(folder, "unmount", point, "--lazy")
        raise
    _snapfs(folder, "unmount", point)


def _replica(folder: str) -> None:
    flags = "--ready=app", f"--ready-timeout={TIMEOUT // 2}s"
    command = "run", "trial", *flags, "--", sys.executable, "-P", "-c", _WORKLOAD
    runs = _snapfs(folder, *command), _snapfs(folder, *command)
    born, hooked, drawn = zip(*(run.stdout.split()[-3:] for run in runs), strict=True)
    if born[0] != born[1]:
        # `run` starts cold when a checkpoint or a restore fails, and says why.
        said = os.fsdecode(runs[0].stderr + runs[1].stderr).splitlines()
        raise _TrialError(f"`snapfs run` didn't restore. It said: {' '.join(said)}")
    if hooked != (b"True", b"True") or drawn[0] == drawn[1]:
        raise _TrialError("a replica's hooks didn't run, or it wasn't reseeded")


def _snapfs(folder: str, *words: str) -> "subprocess.CompletedProcess[bytes]":
    return _run(folder, f"`snapfs {words[0]}`", sys.executable, "-P", "-m", "snapfs", *words)


def _run(folder: str, step: str, *command: str) -> "subprocess.CompletedProcess[bytes]":
    env = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not name.startswith(("SNAPFS_", "AWS_"))
    }
    env |= {f"SNAPFS_{name.upper()}": f"{folder}/{name}" for name in ("store", "cache", "state")}
    env["SNAPFS_CONFIG"] = os.devnull
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise _TrialError(f"{step} didn't finish in {TIMEOUT} s") from None
    if done.returncode:
        last = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
        raise _TrialError(f"{step} failed: {last or f'exit status {done.returncode}'}")
    return done
