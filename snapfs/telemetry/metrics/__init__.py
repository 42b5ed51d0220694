"""Prometheus metrics for a long-lived process. The library is loaded only if they are asked for."""

import logging
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from snapfs.errors import SnapfsError
from snapfs.settings import Settings
from snapfs.telemetry import trace

log = logging.getLogger(__name__)

# Loading the library takes as long as a fast restore, so a replica leaves it until after its start.
REPLICA_DELAY = 2.0


def exported(settings: Settings, kind: str, name: str) -> AbstractContextManager[None]:
    """Export this process's counters and spans while the block runs, if `settings.metrics` says so.

    `kind` is "mount" or "replica". With `name`, it tells this process from the worker's others.
    A mount fails if its metrics can't go out. A replica, which is running by then, only warns.
    """
    if not settings.metrics:
        return nullcontext()
    if kind == "replica":
        return _later(settings.metrics, kind, name)
    from snapfs.telemetry.metrics.exporter import Traced, export

    return export(settings.metrics, Traced(kind, name))


@contextmanager
def _later(target: str, kind: str, name: str) -> Iterator[None]:
    early: list[trace.Span] = []
    done = threading.Event()

    def run() -> None:
        if done.wait(REPLICA_DELAY):
            trace.listeners.remove(early.append)
            return
        from snapfs.telemetry.metrics.exporter import Traced, export

        try:
            with export(target, Traced(kind, name), early):
                done.wait()
        except SnapfsError as error:
            log.warning("%s", error)

    trace.listeners.append(early.append)
    thread = threading.Thread(target=run, name="metrics", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
