"""The keeper: the process that keeps a mount alive when its server dies.

It mounts, holds the FUSE connection open, and does nothing else that could fail. While the
connection is open, the death of a server only makes requests wait until the next one has started.
The keeper has no threads, so it can safely fork those servers.

`control` launches it with a pipe as stdin, and writes one byte there if the mount is to outlive the
caller. If that pipe closes without a byte, the caller is gone, and the keeper unmounts. Its stdout
is another pipe, which it closes once the status file says whether the mount has started.
"""

import logging
import os
import select
import signal
import time
from contextlib import closing
from typing import NoReturn

from snapfs.errors import SnapfsError
from snapfs.mount import host
from snapfs.mount.connection import Connection
from snapfs.mount.journal import Journal
from snapfs.mount.plan import MountPlan
from snapfs.mount.status import KEEPER, SERVER, Status, location
from snapfs.restore.errors import StalledError
from snapfs.restore.linux import deadlines, syscalls
from snapfs.telemetry import logs

log = logging.getLogger(__name__)

# The keeper gives up after this many servers in a row have died quickly. Without a limit, a request
# that crashes every server would block the process that made it for ever.
MAX_QUICK_DEATHS = 10
QUICK_SECONDS = 5.0

_CALLER = 0
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


class Keeper:
    def __init__(self, plan: MountPlan, status: Status) -> None:
        self._plan = plan
        self._status = status
        self._journal = syscalls.memfd_create("journal")
        self._stopping = False
        self._signalled, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watched = [self._signalled, _CALLER]
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in _STOP_SIGNALS:
            signal.signal(number, self._stop)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        plan = self._plan
        source = plan.ref or "snapfs"
        with closing(Connection(plan.path, source, allow_other=plan.allow_other)) as connection:
            quick_deaths = 0
            while True:
                started = time.monotonic()
                code = self._wait(self._fork(connection))
                if code == 0 or self._stopping or not connection.alive:
                    return
                how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                quick_deaths = quick_deaths + 1 if time.monotonic() - started < QUICK_SECONDS else 0
                if not self._status.facts().ready:
                    raise SnapfsError(f"the mount's server {how} while starting. Try again.")
                if not connection.can_resend or quick_deaths > MAX_QUICK_DEATHS:
                    why = "it keeps dying" if connection.can_resend else "Linux 6.9 is needed"
                    raise SnapfsError(
                        f"the server of {plan.path} {how}, and no other can take over: {why}. "
                        "It is unmounted; mount it again."
                    )
                log.warning("the server of %s %s; another takes over", plan.path, how)
                connection.resend()

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _wait(self, pid: int) -> int:
        watchdog = None
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if self._stopping and not watchdog:
                os.kill(pid, signal.SIGTERM)
                watchdog = deadlines.Watchdog("the mount's server", lambda: [pid])
            try:
                if watchdog:
                    watchdog.check()
            except StalledError:
                log.warning("the server of %s made no progress, and was killed.", self._plan.path)
                os.kill(pid, signal.SIGKILL)
                return -signal.SIGKILL
            timeout = deadlines.INTERVAL if watchdog else None
            readable, _, _ = select.select(self._watched, [], [], timeout)
            if self._signalled in readable:
                os.read(self._signalled, 4096)
            if _CALLER in readable:
                self._watched.remove(_CALLER)
                self._stopping |= not os.read(_CALLER, 1)
        return os.waitstatus_to_exitcode(ended[1])

    def _fork(self, connection: Connection) -> int:
        # A signal must not reach the child while it still has this process's handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        if (pid := os.fork()) == 0:
            self._be_server(connection)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        _close_stdout()
        return pid

    def _be_server(self, connection: Connection) -> NoReturn:
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            for number in (*_STOP_SIGNALS, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
            self._status.hold(SERVER)
            # Waiting for the store can last until the retry deadline, and must not count as a
            # stall.
            deadlines.start_heartbeat()
            from snapfs.mount.server import serve

            serve(self._plan, connection, self._status, Journal(self._journal), _close_stdout)
            code = 0
        except SnapfsError as error:
            facts = self._status.facts()
            if not facts.ready or facts.ended:
                # A new server would fail in the same way, so exit status 0 tells the keeper not to
                # start one.
                _fail(self._plan, self._status, error)
                code = 0
            else:
                log.error("%s", error)
        except BaseException:
            log.exception("the mount's server failed")
        finally:
            os._exit(code)


def _fail(plan: MountPlan, status: Status, error: SnapfsError) -> None:
    status.note(status.facts().failed(error))
    if plan.detach and status.facts().ready:
        # The caller of a detached mount may be gone by now, so the error is logged as well.
        log.error("%s", error)


def _close_stdout() -> None:
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)


def keep(plan: MountPlan, fds: list[int]) -> None:
    """Run the keeper's process. `fds` are its three standard streams and the status file."""
    *streams, status_fd = fds
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    status = Status(status_fd, location(plan.settings.state, plan.path))
    status.hold(KEEPER)
    logs.configure(plan.settings, timestamps=plan.detach)
    os.chdir("/")
    try:
        if plan.node:
            host.join()
        Keeper(plan, status).run()
    except SnapfsError as error:
        _fail(plan, status, error)
    finally:
        status.remove()
