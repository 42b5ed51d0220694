"""Starting and ending a mount, from the caller's side."""

import errno
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import BinaryIO

from snapfs import launcher
from snapfs.crypto.secrets import obtain_key
from snapfs.errors import NotFoundError, SnapfsError, UsageError
from snapfs.mount import connection, keeper, mountinfo
from snapfs.mount.plan import MountPlan
from snapfs.mount.status import KEEPER, Facts, Status, location
from snapfs.restore.errors import RestoreError, StalledError
from snapfs.restore.linux import deadlines
from snapfs.restore.linux.mounttable import mounts

log = logging.getLogger(__name__)

# A wait for a file lock can't have a timeout, so the lock is polled at this interval in seconds.
LOCK_INTERVAL = 0.005


@contextmanager
def start(plan: MountPlan) -> Iterator[Status]:
    """Start a mount and yield once it answers. Unless it is detached, it ends with the block."""
    with _explained(), ExitStack() as stack:
        # This validates the stall timeout early, while there is nothing to clean up.
        deadlines.stall_seconds()
        _check_mountpoint(plan)
        obtain_key(plan.settings)
        path = location(plan.settings.state, plan.path)
        try:
            status = stack.enter_context(closing(Status.create(path)))
            # A first write reveals a full disk now, while the caller can still report it.
            status.note(Facts())
            file = stack.enter_context(open(f"{path}.log", "wb")) if plan.detach else None
        except OSError as error:
            raise SnapfsError(
                f"can't write {error.filename or path}: {error.strerror}. "
                "Set SNAPFS_STATE to a folder that you can write."
            ) from error
        stays = False
        try:
            with _keeper(plan, status, file.fileno() if file else 2) as tell:
                if not status.outcome().ready:
                    where = f" Its log is {path}.log." if file else ""
                    _await_end(status)
                    raise SnapfsError(f"the mount's server ended while starting.{where}")
                yield status
                if plan.detach:
                    stays = bool(tell.write(b"\n"))
        finally:
            if not stays:
                status.stop()
                _await_end(status)
                _outcome(status)


def unmount(state: str, path: str, *, lazy: bool) -> Facts:
    """Unmount, wait for the mount's processes to finish, and return their final status."""
    if (mounted := mountinfo.at(path)) is None or mounted.type != mountinfo.TYPE:
        ours = [found.path for found in mounts() if found.type == mountinfo.TYPE]
        others = f"These are: {', '.join(ours[:5])}." if ours else "There is none on this machine."
        raise NotFoundError(f"{path} is not a snapfs mount. {others}")
    with _explained(), ExitStack() as stack:
        if status := Status.find(location(state, path)):
            stack.callback(status.close)
        connection.unmount(path, lazy=lazy)
        if status is None or lazy:
            return Facts()
        # The processes are stopped explicitly, because a copy of the mount in another mount
        # namespace would otherwise keep the server running for ever.
        status.stop()
        _await_end(status)
        status.remove()
        return _outcome(status)


def running(state: str, path: str) -> Facts | None:
    """Return the status of the mount at `path`, if a keeper holds one there."""
    if not mountinfo.at(path) or not (status := Status.find(location(state, path))):
        return None
    with closing(status):
        return status.facts() if status.holder(KEEPER) else None


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RestoreError as error:
        raise SnapfsError(str(error)) from error


def _await_end(status: Status) -> None:
    """Wait for the processes of a mount that is ending. If they stall, kill them."""
    watchdog, killed = _watchdog(status), set[int]()
    while not status.has_ended():
        time.sleep(LOCK_INTERVAL)
        try:
            watchdog.check()
        except StalledError:
            # The server is killed before the keeper, so that the keeper can still unmount.
            if not (left := status.holders()) or left[-1] in killed:
                raise
            log.warning("process %d of the mount made no progress, and was killed.", left[-1])
            killed.add(left[-1])
            with suppress(ProcessLookupError):
                os.kill(left[-1], signal.SIGKILL)
            watchdog = _watchdog(status)


def _watchdog(status: Status) -> deadlines.Watchdog:
    # The keeper is idle while its server lives, so only the server's progress is watched. Once the
    # server has ended, the keeper's is.
    return deadlines.Watchdog("the mount", lambda: status.holders()[-1:])


@contextmanager
def _keeper(plan: MountPlan, status: Status, stderr: int) -> Iterator[BinaryIO]:
    """Start the keeper, wait until the mount has started or failed, and yield its stdin."""
    (stdin, telling), (hearing, stdout) = os.pipe(), os.pipe()
    with open(telling, "wb", 0) as tell, open(hearing, "rb", 0) as hear:
        with open(stdin, "rb", 0), open(stdout, "wb", 0):
            fds = stdin, stdout, stderr, status.fd
            launcher.launch(keeper.keep, plan, fds, "the mount's keeper")
        watchdog = _watchdog(status)
        while watchdog.readable(hear.fileno()) and hear.read(4096):
            pass
        yield tell


def _outcome(status: Status) -> Facts:
    facts = status.outcome()
    if facts.recording and not facts.recorded:
        raise SnapfsError(
            "the mount is gone, but its server died while recording, so no working set was "
            "stored. Record again."
        )
    return facts


def _check_mountpoint(plan: MountPlan) -> None:
    path, settings = plan.path, plan.settings
    if (mounted := mountinfo.at(path)) and mounted.type == mountinfo.TYPE:
        if _has_server(path):
            raise SnapfsError(f"{mounted.source} is mounted at {path} already. Unmount it first.")
        unmount(settings.state, path, lazy=True)
    if not os.path.isdir(path):
        problem = "is not a directory" if os.path.lexists(path) else "does not exist"
        raise NotFoundError(f"the mountpoint {path} {problem}. Make an empty directory for it.")
    needed = {
        "the store": settings.store,
        "the cache": settings.cache,
        "the state folder": settings.state,
        "the trace": plan.trace,
        "the metrics folder": settings.metrics,
        "Python": sys.prefix,
        "Python's library": os.__file__,
        "snapfs": __file__,
    }
    for what, other in needed.items():
        # Only a path that goes through the mountpoint or ends up below it can be hidden by it.
        spellings = (other, os.path.realpath(other)) if other and os.path.isabs(other) else ()
        if any(os.path.commonpath((path, spelling)) == path for spelling in spellings):
            raise UsageError(
                f"a mount at {path} would hide {what} from its own server. Mount somewhere else."
            )


def _has_server(path: str) -> bool:
    """Return whether the mount at `path` still has a server.

    A request to a dead mount fails at once. If the server is only stopped, the request never
    returns, so it is made on a thread.
    """
    failures = []

    def ask() -> None:
        try:
            os.statvfs(path)  # Unlike `stat`, this is never answered from the kernel's cache.
        except OSError as error:
            failures.append(error.errno)

    thread = threading.Thread(target=ask, name="statvfs", daemon=True)
    thread.start()
    thread.join(deadlines.stall_seconds())
    return not {errno.ENOTCONN, errno.ECONNABORTED}.intersection(failures)
