"""`create`, the one command that `snapfs-runc` doesn't pass on to runc.

Whatever goes wrong here, runc still creates the container, and the container's log has the reason.
"""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from snapfs import settings as configuration
from snapfs import tuning
from snapfs.errors import SnapfsError
from snapfs.node import starts
from snapfs.node.wrapper import annotations, container, history, key, launch, log
from snapfs.node.wrapper.container import ColdStartError, Container
from snapfs.node.wrapper.messages import Assignment
from snapfs.replicas.failures import explained
from snapfs.settings import MOVES_NO_REF, Settings

# Reading the volumes may take this many seconds, and a restore that many more. Together they must
# leave time for a cold start within kubelet's two minutes for a request.
KEY_SECONDS, RESTORE_SECONDS = 20, 80
MAX_NAMED = 5


def create(command: list[str]) -> None:
    """Create the container and exit, or return for plain runc to run `command`."""
    tuning.for_any_process()
    log.configure(None, 2)
    settings, asked, job = None, None, None
    try:
        with explained():
            asked = container.parse(command[0], command[1:])
            settings = configuration.load()
            log.configure(settings, 2)
            job, past = _prepare(settings, asked)
            _restore(job, past)
        os._exit(0)
    except Exception as error:
        logging.getLogger(__name__).debug("where it happened:", exc_info=True)
        cause = _as_cause(error)
    if settings:
        starts.count(settings, "cold", cause.reason)
    if asked and "console-socket" in asked.flags:
        launch.create_with_terminal(command, asked, f"snapfs: starting cold: {cause}")
    log.events.info("starting cold: %s", cause)
    if job and not job.settings.may_move_refs:
        log.not_stored(job.settings, f"no snapshot will be taken: {MOVES_NO_REF}", "untrusted")
    elif job and cause.reason not in ("memory-limit", "volume"):
        launch.create_cold(command, job)


def _prepare(settings: Settings, asked: Container) -> tuple[Assignment, history.History]:
    options = annotations.read(asked)
    asked.check()
    late = f"reading its volumes took over {KEY_SECONDS} s. Add the large ones to the annotation"
    with _within(KEY_SECONDS, ColdStartError("volume", f"{late} {annotations.PREFIX}ignore.")):
        fit = key.of(asked, options)
    path = history.path_of(settings, asked, fit)
    with history.edited(path) as past:
        past.add(fit)
    job = Assignment(settings=settings, container=asked, options=options, fit=fit, history=path)
    job.is_filtered = bool(options.ready) and options.seccomp and not past.is_unfiltered
    return job, past


def _restore(job: Assignment, past: history.History) -> None:
    late = ColdStartError("store", f"the restore took over {RESTORE_SECONDS} s.")
    try:
        with _within(RESTORE_SECONDS, late):
            launch.restore(job)
    except ColdStartError as error:
        if error.reason != "no-snapshot" or not past.changes:
            raise
        names = list(past.changes)
        listed = ", ".join(names[:MAX_NAMED]) + (" and more" if names[MAX_NAMED:] else "")
        text = f"{error} It differs from the last one on this node in {listed}."
        raise ColdStartError(error.reason, text) from None


def _as_cause(error: Exception) -> ColdStartError:
    if isinstance(error, ColdStartError):
        return error
    is_expected = isinstance(error, SnapfsError)
    return ColdStartError("snapfs", str(error) if is_expected else f"snapfs failed: {error!r}.")


@contextmanager
def _within(seconds: int, error: Exception) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise error

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
