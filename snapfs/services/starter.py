"""The process that starts one replica of a service, and is its supervisor's caller until the end.

A start blocks, and may need threads and much memory, so the service's own process can't do it. The
starter sends the service the same events as a supervisor would, and gets only `Stop` from it. If
the service is gone, the replica is stopped too.
"""

import fcntl
import logging
import os
import resource
import signal
import sys
import threading
from contextlib import suppress

from msgspec import Struct

from snapfs import protocol
from snapfs.errors import SnapfsError
from snapfs.replicas.caller import Caller
from snapfs.replicas.cleanup import logging_failure
from snapfs.replicas.failures import explained
from snapfs.replicas.messages import Announcement, Ended, Launch
from snapfs.replicas.stop import stop
from snapfs.restore import registry
from snapfs.restore.defaults import STOP_GRACE
from snapfs.restore.linux import syscalls
from snapfs.restore.registry import RegistryEntry
from snapfs.settings import Settings
from snapfs.warm.recipe import Recipe
from snapfs.warm.start import Known, started


class Start(Launch, kw_only=True):
    recipe: Recipe
    known: Known | None  # What the service's replicas have been restoring so far.
    file_limits: tuple[int, int]  # The limits of open files that the service's caller had.


class Stop(Struct):
    grace: float


def main(request: Start, fds: list[int]) -> None:
    """`fds` are the socket to the service, and any streams that take the workload's output."""
    channel, *streams = fds
    for number, fd in enumerate(streams, 1):
        os.dup2(fd, number)
    # A fork has a placeholder for each of the service's clients, which the limit may not allow.
    channel = os.dup2(channel, 3, inheritable=False) if channel != 3 else channel
    os.closerange(channel + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    resource.setrlimit(resource.RLIMIT_NOFILE, request.file_limits)
    service = Caller(channel)
    logging.basicConfig(handlers=[service], format="%(message)s", force=True)
    logging.getLogger("snapfs").setLevel(request.settings.log_level.upper())
    try:
        with explained():
            ended = Ended(status=_run(request, service, channel))
    except Exception as error:
        ended = Ended.after(error, "the start")
    service.send(ended)


def _run(request: Start, service: Caller, channel: int) -> int | None:
    settings = request.settings
    _exit_once_readable(channel)
    with started(settings, request.recipe, request.plan, request.known) as (running, launched):
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        service.send(Announcement(running, launched.first_snapshot, running["reason"]))
        entry = registry.by_id(settings.state, running["replica"])
        if entry:
            threading.Thread(
                target=_follow_service, args=[settings, entry, channel], daemon=True
            ).start()
        try:
            return launched.wait()
        except SnapfsError:
            if entry:  # A supervisor that was killed has not cleaned up.
                logging_failure(lambda: stop(settings, entry, 0))
            raise


def _exit_once_readable(channel: int) -> None:
    """Let a `Stop` interrupt the start. A thread can't wait for it, since the start must fork."""

    def leave(*_: object) -> None:
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        sys.exit()

    signal.signal(signal.SIGIO, leave)
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETFL, os.O_ASYNC)
    if syscalls.readable([channel], 0):
        leave()


def _follow_service(settings: Settings, entry: RegistryEntry, channel: int) -> None:
    def begin_stop(grace: float) -> None:
        """A later order may shorten the grace, so no stop is waited for here."""
        work = [lambda: stop(settings, entry, grace)]
        threading.Thread(target=logging_failure, args=work, daemon=True).start()

    with suppress(OSError), open(channel, "rb", closefd=False) as lines:
        for line in lines:
            begin_stop(protocol.decode(line, Stop).grace)
    begin_stop(STOP_GRACE)
