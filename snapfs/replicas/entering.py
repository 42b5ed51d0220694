"""The command line that starts a program inside a running replica.

    nsenter ... setpriv ... env ... setsid PROGRAM      for a process
    nsenter ... setsid runc exec ...                    for a container, and alike for gVisor

nsenter forks to enter the PID namespace, and each later program replaces the one before it. So
nsenter's one child leads a session, and is the program itself or the runtime that waits for it.
"""

import ctypes
import json
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from snapfs.errors import SnapfsError
from snapfs.restore.description import Json
from snapfs.restore.linux import cgroups, processes, syscalls, users
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.runtimes.container import spec
from snapfs.restore.runtimes.container.bundle import Bundle

# The limit for /etc/passwd and /etc/group, which has room for a hundred thousand accounts.
MAX_TABLE_BYTES = 16 << 20

# This joins the cgroups before `--`, and runs what comes after.
_JOIN = (
    'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs" || exit 125; shift; done; shift; exec "$@"'
)
_ENV_START = 47  # Its index in /proc/PID/stat, counted from the state. The end comes next.


class Execution(NamedTuple):
    """What to run. What is left out is as for the workload."""

    command: list[str]
    env: dict[str, str]
    user: str | None
    workdir: str | None
    has_terminal: bool


class Entrance(NamedTuple):
    command: list[str]
    env: dict[str, str]
    uid: int | None = None  # Who must own the terminal, unless a runtime sees to that.
    fds: tuple[int, ...] = ()  # What the command must inherit.
    log: str | None = None  # Where a runtime logs why it failed.
    # It returns the command that passes a signal on, if nsenter's child doesn't do that itself.
    kill: Callable[[int], list[str] | None] = lambda _: None


def to_process(entry: RegistryEntry, wanted: Execution) -> Entrance:
    pid = entry.pid
    status = _status(pid)
    account = users.on_worker(wanted.user) if wanted.user else _account(status)
    variables = {"PATH": spec.DEFAULT_PATH} | _environment(pid, account.uid)
    if wanted.user:
        variables |= account.variables()
    setpriv, *identity = account.launcher()
    # The programs that still run as root must not see the workload's LD_PRELOAD, and `ps` must not
    # show its secrets. So each variable travels as the value of another, which `env` unpacks.
    packed = {f"V{n}": "=".join(pair) for n, pair in enumerate((variables | wanted.env).items())}
    ours = cgroups.of_process("self")
    command = [
        *("/bin/sh", "-c", _JOIN, "snapfs"),
        *(folder for folder in cgroups.of_process(pid) if folder not in ours),
        *("--", *_nsenter(entry), f"--ipc=/proc/{pid}/ns/ipc", f"--wd=/proc/{pid}/cwd"),
        *(_program(setpriv), *(["--no-new-privs"] if status["NoNewPrivs"] == ["1"] else [])),
        *(*identity, _program("env"), "--ignore-environment"),
        *([f"--chdir={wanted.workdir}"] if wanted.workdir else []),
        "--split-string=-- " + " ".join(f"${{{name}}}" for name in packed),
        *(*_setsid(wanted), *wanted.command),
    ]
    return Entrance(command, packed, account.uid)


def to_container(
    entry: RegistryEntry, wanted: Execution, runtime: list[str], stack: ExitStack
) -> Entrance:
    """`runtime` is the runtime's program with its flags. The result is valid within `stack`."""
    # These files are in memory, so that variables never reach a disk and nothing is left behind.
    fds = tuple(syscalls.memfd_create(name) for name in ("process", "log", "pid"))
    for fd in fds:
        stack.callback(os.close, fd)
    process, log, pid_file = (f"/proc/self/fd/{fd}" for fd in fds)
    syscalls.pwrite_all(fds[0], json.dumps(_oci_process(entry, wanted)).encode(), 0)
    command = [
        *(*_nsenter(entry), *_setsid(wanted), *runtime, "--log", log, "--log-format=json"),
        *("exec", "--process", process),
        *(["--internal-pid-file", pid_file] if entry.runtime == "runsc" else []),
        entry.replica,
    ]

    def kill(number: int) -> list[str] | None:
        if not (pid := os.pread(fds[2], 32, 0).decode()):
            return None
        return [*_nsenter(entry), *runtime, "kill", "--pid", pid, entry.replica, str(number)]

    return Entrance(command, {"PATH": spec.DEFAULT_PATH}, fds=fds, log=log, kill=kill)


def _oci_process(entry: RegistryEntry, wanted: Execution) -> Json:
    assert entry.guard
    bundle, inside = Bundle(entry.folder), f"/proc/{entry.guard[0]}/root"
    with open(f"{inside}{bundle.path}/config.json", "rb") as file:
        process: Json = json.load(file)["process"]
    given = wanted.env
    if wanted.user:
        try:
            account = users.in_image(wanted.user, partial(_read, inside + bundle.root))
        except users.UnknownNameError as error:
            raise error.of_option("the container") from None
        given = account.variables() | given
        process["user"] = {"uid": account.uid, "gid": account.gid, "additionalGids": account.groups}
        bounding = process.get("capabilities", {}).get("bounding", [])
        granted = [] if account.uid else bounding
        process["capabilities"] = {"bounding": bounding, "effective": granted, "permitted": granted}
    variables = spec.variables(process["env"])
    if entry.runtime == "runc":  # Only its memory has what a snapshot's cold start was given.
        variables |= _environment(entry.pid, process.get("user", {}).get("uid", 0))
    return process | {
        "args": wanted.command,
        "env": spec.with_variables([], variables | given),
        "cwd": os.path.join(process["cwd"], wanted.workdir or ""),
        "terminal": wanted.has_terminal,
    }


def _nsenter(entry: RegistryEntry) -> list[str]:
    # These are the guard's namespaces. In a mount namespace that the workload has made for itself,
    # it could replace the programs that run as root.
    assert entry.guard
    target = f"--target={entry.guard[0]}"
    return [_program("nsenter"), target, "--mount", "--pid", "--net", "--uts", "--root"]


def _setsid(wanted: Execution) -> list[str]:
    return [_program("setsid"), *(["--ctty"] if wanted.has_terminal else []), "--"]


def _program(name: str) -> str:
    if path := shutil.which(name, path=f"{spec.DEFAULT_PATH}:{os.environ.get('PATH', '')}"):
        return os.path.abspath(path)
    raise SnapfsError(f"`exec` needs the program {name}. Install util-linux and coreutils.")


def _status(pid: int) -> dict[str, list[str]]:
    with open(f"/proc/{pid}/status", errors="replace") as file:
        return {name: rest.split() for name, _, rest in (line.partition(":") for line in file)}


def _account(status: dict[str, list[str]]) -> users.Account:
    """Return a process's effective ids, or its real ones where a setuid program gives it root's."""
    uid, gid = (int(status[name][1]) or int(status[name][0]) for name in ("Uid", "Gid"))
    return users.Account(uid, gid, list(map(int, status["Groups"])), "", "")


def _environment(pid: int, uid: int) -> dict[str, str]:
    """Return the variables with which a process started, for a command that runs as `uid`.

    The process can overwrite them, and PATH or LD_PRELOAD would then run its code as that user. So
    only root's variables go to another user.

    /proc/PID/environ would end at the first page that the pager has not filled yet, while
    `process_vm_readv` waits for that page.
    """
    if _account(_status(pid)).uid not in (0, uid):
        return {}
    fields = processes.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    start, end = map(int, fields[_ENV_START : _ENV_START + 2] or (0, 0))
    buffer = ctypes.create_string_buffer(max(end - start, 0))
    here, there = (
        (ctypes.c_size_t * 2)(at, len(buffer)) for at in (ctypes.addressof(buffer), start)
    )
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    syscalls.libc.process_vm_readv(pid, here, one, there, one, no_flags)
    return spec.variables([pair for pair in os.fsdecode(buffer.raw).split("\0") if "=" in pair])


def _read(root: str, path: str) -> bytes:
    """Return a container's file in /etc, or nothing. A link could lead to a file of the worker."""
    with suppress(OSError):
        if not os.path.islink(f"{root}/etc") and stat.S_ISREG(os.lstat(root + path).st_mode):
            with open(os.open(root + path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                return file.read(MAX_TABLE_BYTES) or b""
    return b""
