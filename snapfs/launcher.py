"""Starting a process that can outlive its caller: a replica's supervisor, or a mount's keeper.

The new process is nobody's child, has a session of its own, and holds none of the caller's
descriptors except those that it is given. It is a fork of the caller where that is safe and cheap,
because a fork saves starting Python and importing everything again.
"""

import fcntl
import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn, TypeVar

import msgspec

from snapfs import protocol
from snapfs.errors import UsageError
from snapfs.restore.linux import deadlines, syscalls
from snapfs.telemetry import trace

# A fork keeps the caller's memory for as long as it runs. The command line takes half of this.
MAX_FORKED_KIB = 40 << 10

_BOOTSTRAP = (
    "import json, sys; call = json.load(open(int(sys.argv[1]))); sys.path[:] = call['path'];"
    "from snapfs.launcher import run_spawned; run_spawned(call)"
)

Request = TypeVar("Request", bound=msgspec.Struct)


def launch(
    main: Callable[[Request, list[int]], None], request: Request, fds: Sequence[int], name: str
) -> None:
    """Call `main(request, copies of fds)` in a new process, which errors call `name`.

    `main` and the class of `request` must be defined at the top level of their modules.
    """
    try:
        # A fork gets the same plain values as a new interpreter, and a bad one is refused here.
        request = protocol.decode(protocol.encode(request), type(request))
    except (TypeError, ValueError) as error:
        raise UsageError(f"an argument has the wrong type: {error}.") from None
    copies = [_above_standard_streams(fd) for fd in fds]
    try:
        if not _may_fork():
            _spawn(main, request, copies, name)
        elif child := os.fork():
            deadlines.reap(child, name)
        else:
            _run(main, request, copies)
    finally:
        for fd in copies:
            os.close(fd)


def run_spawned(call: dict[str, Any]) -> NoReturn:
    """Carry on in the new interpreter that `_spawn` has started."""
    main, shape = (getattr(import_module(module), name) for module, name in call["names"])
    _run(main, protocol.decode(call["request"].encode(), shape), call["fds"])


def _may_fork() -> bool:
    with open("/proc/self/status", "rb") as file:
        fields = dict(line.split(b":", 1) for line in file)
    return int(fields[b"Threads"]) == 1 and int(fields[b"VmRSS"].split()[0]) <= MAX_FORKED_KIB


def _above_standard_streams(fd: int) -> int:
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    except OSError:  # It is a standard stream that the caller has closed.
        with open(os.devnull, "r+b") as null:
            return fcntl.fcntl(null, fcntl.F_DUPFD_CLOEXEC, 3)


def _spawn(main: Callable[..., None], request: msgspec.Struct, fds: list[int], name: str) -> None:
    import subprocess  # It is slow to load, and a fork doesn't need it.

    call = {
        "path": _search_path(),
        "names": [(item.__module__, item.__name__) for item in (main, type(request))],
        "request": protocol.encode(request).decode(),
        "fds": fds,
    }
    # The request may hold secrets, so it must not be on the command line.
    with open(syscalls.memfd_create("request"), "w+") as file:
        json.dump(call, file)
        file.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, str(file.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[file.fileno(), *fds],
        )
        deadlines.wait(child, name)


def _search_path() -> list[str]:
    """Return `sys.path` for a process that changes its working directory.

    The entry for the working directory is left out, so that no file there can replace a module.
    """
    own = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [*(os.path.abspath(path) for path in sys.path if path), own]


def _run(main: Callable[[Request, list[int]], None], request: Request, fds: list[int]) -> NoReturn:
    try:
        os.setsid()
        # The caller reaps the first child now, so that it never has to reap the second.
        if os.fork() == 0:
            _leave_caller(fds)
            main(request, fds)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _leave_caller(kept: list[int]) -> None:
    """Drop what was inherited. Whoever reads the caller's output waits until every copy closes."""
    gc.freeze()  # Collecting the caller's garbage would close descriptors that are ours by now.
    sys.path[:] = _search_path()
    null = os.open(os.devnull, os.O_RDWR)
    # They are replaced rather than closed, since the caller's objects still know these numbers.
    for fd in {0, 1, 2, *map(int, os.listdir("/proc/self/fd"))} - {null, *kept}:
        os.dup2(null, fd, inheritable=fd < 3)
    for fd in kept:
        os.set_inheritable(fd, False)
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    trace.listeners.clear()
