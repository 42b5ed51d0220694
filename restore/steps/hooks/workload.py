"""snapfs's end of the hook protocol, which docs/hooks.md specifies.

A process that has hooks holds a memfd named `snapfs-app`, called its notice. The notice gives the
descriptor numbers of two pipes in that process. snapfs opens them through /proc/PID/fd/N, which
works across all namespaces. So the workload needs no socket, mount or environment variable, and it
holds no connection to the outside when it is dumped.

Everything that is read here was written by the workload, so it is treated as untrusted input.
"""

import fcntl
import json
import os
import select
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from snapfs.restore.linux import syscalls
from snapfs.restore.steps.hooks import HookError

VERSIONS = 1, 2  # The second is the first, with `gpu` in the notice.
NOTICE = "/memfd:snapfs-app (deleted)"
MAX_NOTICE_SIZE = 4096
MAX_REPLY_SIZE = 1 << 20  # A traceback is a few KiB.
MAX_DEADLINE = 86_400  # The longest deadline, in seconds, that a workload may request for one hook.
# The workload reports an overdue hook itself, with its stack. This is the time it gets to do so.
GRACE = 5.0
LOCK_INTERVAL = 0.01


class Notice(NamedTuple):
    pid: int  # As the host sees it.
    # The numbers of three descriptors in that process: the notice itself, and the two pipes.
    descriptor: int
    requests: int
    replies: int
    ready: bool  # Whether the process is waiting in `app.ready()`.
    served: bool  # Whether the process has answered a real request.
    # If it has `weights` or `scratch` blocks: the number of the socket through which it lends their
    # memory, how many bytes they take, and how many of those it has mapped from descriptors.
    gpu: int | None
    weights: int
    scratch: int
    imported: int


def find(pids: Iterable[int]) -> list[Notice]:
    """Return a notice for each of these processes that speaks the protocol, in the same order."""
    return [notice for pid in pids if (notice := _notice(pid))]


def gpu_sockets(pids: Iterable[int]) -> dict[int, int]:
    """Return a copy of the socket of each of these processes that has GPU memory to lend."""
    lenders = [(notice.pid, notice.gpu) for notice in find(pids) if notice.gpu is not None]
    return {pid: control for pid, number in lenders if (control := syscalls.copy_fd(pid, number))}


class Hooks:
    """The hooks of a process tree. In `pids`, parents must come before their children.

    While this is open, a paused workload knows that snapfs is alive, and stays paused.
    """

    def __init__(self, pids: Iterable[int], deadline: float) -> None:
        self._deadline = deadline
        self._paused: list[_Peer] = []
        self._held: list[_Peer] = []
        with ExitStack() as stack:
            self._peers = []
            for notice in find(pids):
                try:
                    self._peers.append(stack.enter_context(_connected(notice, deadline)))
                except (FileNotFoundError, ProcessLookupError):
                    continue  # It has exited since.
            self._stack = stack.pop_all()

    def __enter__(self) -> "Hooks":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def __len__(self) -> int:
        return len(self._peers)

    def before_snapshot(self) -> None:
        for peer in self._peers:
            self._paused.append(peer)
            peer.ask("before_snapshot", self._deadline)

    def after_restore(self, replica: str, env: Mapping[str, str], *, hold: bool = False) -> None:
        """Run the `after_restore` hooks of every process.

        Parents go last, because a parent keeps clients out of the listening sockets that it shares
        with its children until its own hooks have run. With `hold`, each process that supports it
        goes on keeping clients out until `admit` is called.
        """
        self._paused.clear()
        for peer in reversed(self._peers):
            fields = {"replica": replica, "env": dict(env), "hold": hold}
            if peer.ask("after_restore", self._deadline, **fields).get("held"):
                self._held.append(peer)

    def admit(self) -> None:
        while self._held:
            self._held.pop(0).ask("admit", self._deadline)

    def resume(self) -> None:
        """Let the original carry on. Every process is told, even if one of them fails."""
        errors = []
        while self._paused:
            try:
                self._paused.pop().ask("resume", self._deadline)
            except HookError as error:
                errors.append(error)
        if errors:
            raise errors[0]


class _Peer:
    def __init__(self, pid: int, pidfd: int, requests: int, replies: int) -> None:
        self._pid, self._pidfd, self._requests, self._replies = pid, pidfd, requests, replies
        self._pending = b""

    def ask(self, event: str, deadline: float, **fields: object) -> dict[str, Any]:
        # An earlier snapfs process may have been killed in the middle of a request. The id keeps a
        # late reply to that request from being taken for ours, and the leading newline ends any
        # line that it left half written.
        key = os.urandom(8).hex()
        request = {"id": key, "event": event, "deadline": deadline, **fields}
        unsent = b"\n" + json.dumps(request).encode() + b"\n"
        hook, due = None, time.monotonic() + deadline + GRACE
        while True:
            poller = select.poll()
            poller.register(self._replies, select.POLLIN)
            poller.register(self._pidfd, select.POLLIN)
            if unsent:
                poller.register(self._requests, select.POLLOUT)
            left = due - time.monotonic()
            events = dict(poller.poll(left * 1000)) if left > 0 else {}
            doing = f"its {event} hook {hook}" if hook else event
            if not events:
                raise HookError(
                    f"process {self._pid} didn't finish {doing} in {deadline:g} s. "
                    "If it needs longer, raise the setting hook_deadline."
                )
            if self._requests in events:
                unsent = unsent[os.write(self._requests, unsent) :]
            if self._replies in events:
                for reply in self._read(key):
                    if "error" in reply:
                        raise HookError(str(reply["error"]))
                    if reply.get("done"):
                        return reply
                    hook, asked = reply.get("hook"), reply.get("deadline")
                    if isinstance(asked, int | float) and 0 < asked <= MAX_DEADLINE:
                        deadline = asked
                    due = time.monotonic() + deadline + GRACE
            elif self._pidfd in events:
                if hook is None:
                    return {}  # It exited outside any hook, as a short-lived child may.
                raise HookError(f"process {self._pid} ended in {doing}. See its output.")

    def _read(self, key: str) -> list[dict[str, Any]]:
        *lines, self._pending = (self._pending + os.read(self._replies, 1 << 16)).split(b"\n")
        if len(self._pending) > MAX_REPLY_SIZE:
            raise HookError(f"process {self._pid} sent a reply of over 1 MiB to a hook request.")
        return [reply for reply in map(_parse, lines) if reply.get("id") == key]


@contextmanager
def _connected(notice: Notice, deadline: float) -> Iterator[_Peer]:
    with ExitStack() as stack:

        def keep(descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        def open_pipe(number: int) -> int:
            path = f"/proc/{notice.pid}/fd/{number}"
            # Check the type through O_PATH first. Otherwise a workload could make snapfs, which
            # runs as root, open a file or a device.
            handle = f"/proc/self/fd/{keep(os.open(path, os.O_PATH))}"
            if not os.readlink(handle).startswith("pipe:"):
                raise HookError(
                    f"process {notice.pid} names descriptor {number}, which is not a pipe."
                )
            return keep(os.open(handle, os.O_RDWR | os.O_NONBLOCK))

        pidfd = keep(syscalls.pidfd_open(notice.pid))
        lock = keep(_open_notice(f"/proc/{notice.pid}/fd/{notice.descriptor}"))
        due = time.monotonic() + deadline
        while not _locked(lock):
            if time.monotonic() > due:
                raise HookError(f"process {notice.pid} is in another checkpoint. Try again later.")
            time.sleep(LOCK_INTERVAL)
        yield _Peer(notice.pid, pidfd, open_pipe(notice.requests), open_pipe(notice.replies))


def _locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _notice(pid: int) -> Notice | None:
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return None
    for name in names:
        try:
            if os.readlink(path := f"/proc/{pid}/fd/{name}") != NOTICE:
                continue
            with open(_open_notice(path), "rb") as file:
                fields = _parse(file.read(MAX_NOTICE_SIZE))
            if fields.get("pid") != _own_pid(pid):
                continue  # Inherited from a parent, or not written yet.
        except OSError:
            continue
        requests, replies = fields.get("requests"), fields.get("replies")
        if (
            fields.get("version") not in VERSIONS
            or type(requests) is not int
            or type(replies) is not int
        ):
            raise HookError(
                f"process {pid} doesn't speak version 1 or 2 of the hook protocol. "
                "Install the same release of snapfs in the workload and on the worker."
            )
        ready, served = bool(fields.get("ready")), bool(fields.get("served"))
        numbers = {key: value for key, value in fields.items() if type(value) is int}
        sizes = (numbers.get(key, 0) for key in ("weights", "scratch", "imported"))
        return Notice(pid, int(name), requests, replies, ready, served, numbers.get("gpu"), *sizes)
    return None


def _open_notice(path: str) -> int:
    handle = os.open(path, os.O_PATH)
    try:
        if os.readlink(f"/proc/self/fd/{handle}") != NOTICE:
            raise FileNotFoundError(path)
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def _own_pid(pid: int) -> int:
    """Return a process's id in its own PID namespace."""
    with open(f"/proc/{pid}/status", "rb") as status:
        return next((int(line.split()[-1]) for line in status if line.startswith(b"NSpid:")), pid)


def _parse(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
