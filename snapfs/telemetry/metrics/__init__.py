"""Prometheus metrics for a long-lived process. The library is loaded only if they are asked for."""

import logging
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from snapfs.errors import SnapfsError
from snapfs.settings import Settings
from snapfs.telemetry import trace

log = logging.getLogger(__name__)

# Importing prometheus_client takes as long as a fast restore, so a replica waits this many seconds
# before it does so.
REPLICA_DELAY = 2.0


def exported(settings: Settings, kind: str, name: str) -> AbstractContextManager[None]:
    """Export this process's counters and spans while the block runs, if `settings.metrics` says so.

    `kind` is "mount" or "replica". Together with `name`, it distinguishes this process from the
    others on the worker. A mount fails if its metrics can't be exported. A replica is already
    running by then, so it only logs a warning.
    """
    if not settings.metrics:
        return nullcontext()
    if kind == "replica":
        return _export_later(settings.metrics, kind, name)
    from snapfs.telemetry.metrics.exporter import TraceCollector, export

    return export(settings.metrics, TraceCollector(kind, name))


@contextmanager
def _export_later(target: str, kind: str, name: str) -> Iterator[None]:
    early: list[trace.Span] = []
    done = threading.Event()

    def run() -> None:
        if done.wait(REPLICA_DELAY):
            trace.listeners.remove(early.append)
            return
        from snapfs.telemetry.metrics.exporter import TraceCollector, export

        try:
            with export(target, TraceCollector(kind, name), early):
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
