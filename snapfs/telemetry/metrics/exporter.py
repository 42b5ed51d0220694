"""The counters and spans of `trace` as metrics, over HTTP or in a file for node_exporter."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from prometheus_client import CollectorRegistry, Histogram, start_http_server, write_to_textfile
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from snapfs.errors import SnapfsError
from snapfs.telemetry import trace

log = logging.getLogger(__name__)

# The buckets range from a cache hit to beyond the retry deadline, two for each factor of ten.
BUCKETS = (1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
# The file is rewritten more often than the usual scrape interval of 15 s.
WRITE_INTERVAL = 5.0
# Each span name is a time series. Once a category has this many, further names count as "other".
MAX_NAMES = 50
# These counters are exported as 0 from the start, because `rate()` misses the first increase of a
# counter that appears only when it increases.
COUNTERS = (
    "cache_hits",
    "cache_misses",
    "fetched_bytes",
    "mount_errors",
    "requests",
    "retries",
    "worker_jobs",
)


class TraceCollector(Collector):
    def __init__(self, kind: str, name: str) -> None:
        self.file = f"snapfs-{kind}-{name}.prom"
        self._labels = {kind: name}
        self._histograms: dict[str, tuple[Histogram, set[str]]] = {}
        self._lock = threading.Lock()

    def observe(self, span: trace.Span) -> None:
        with self._lock:
            if span.category not in self._histograms:
                histogram = Histogram(
                    f"{_metric_name(span.category)}_seconds",
                    f"How long each {span.category} took.",
                    [*self._labels, "name"],
                    buckets=BUCKETS,
                    registry=None,
                )
                self._histograms[span.category] = histogram, set()
            histogram, names = self._histograms[span.category]
            if len(names) < MAX_NAMES:
                names.add(span.name)
        name = span.name if span.name in names else "other"
        histogram.labels(*self._labels.values(), name).observe(span.end - span.start)

    def collect(self) -> Iterator[Metric]:
        for name, value in sorted({**dict.fromkeys(COUNTERS, 0), **trace.counters()}.items()):
            about = f"{name.replace('_', ' ').capitalize()} so far."
            counter = CounterMetricFamily(_metric_name(name), about, labels=list(self._labels))
            counter.add_metric(list(self._labels.values()), value)
            yield counter
        for histogram, _ in tuple(self._histograms.values()):
            for metric in histogram.collect():
                metric.samples = [s for s in metric.samples if not s.name.endswith("_created")]
                yield metric


@contextmanager
def export(
    target: str, collector: TraceCollector, early: list[trace.Span] | None = None
) -> Iterator[None]:
    """Export metrics to `target`, a folder or an address, while the block runs.

    `early` is a list whose `append` has been listening for spans so far. The collector takes over
    its spans, and replaces it as a listener.
    """
    registry = CollectorRegistry()
    registry.register(collector)
    if early is None:
        trace.listeners.append(collector.observe)
    else:
        trace.listeners[trace.listeners.index(early.append)] = collector.observe
        while early:
            collector.observe(early.pop())
    try:
        with outlet(target, collector.file, registry):
            yield
    finally:
        trace.listeners.remove(collector.observe)


def outlet(target: str, file: str, registry: CollectorRegistry) -> AbstractContextManager[None]:
    """Serve `registry` at the address `target`, or keep `file` current in the folder `target`."""
    if os.path.isabs(target):
        return _written(os.path.join(target, file), registry)
    return _served(target, registry)


@contextmanager
def _served(address: str, registry: CollectorRegistry) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except OSError as error:
        raise SnapfsError(
            f"can't serve metrics on {address}: {error.strerror}. Each mount and replica needs "
            "its own port; or set `metrics` to a folder, which they can share."
        ) from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def _written(path: str, registry: CollectorRegistry) -> Iterator[None]:
    try:
        write_to_textfile(path, registry)
    except OSError as error:
        raise SnapfsError(
            f"can't write metrics to {os.path.dirname(path)}: {error.strerror}. "
            "Set `metrics` to a folder that exists and that you can write."
        ) from error
    done = threading.Event()

    def refresh() -> None:
        while not done.wait(WRITE_INTERVAL):
            try:
                write_to_textfile(path, registry)
            except OSError as error:
                log.warning("can't write metrics to %s: %s", path, error.strerror)

    thread = threading.Thread(target=refresh, name="metrics", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):  # A leftover file would be scraped as if it were current.
            os.unlink(path)


def _metric_name(name: str) -> str:
    return "snapfs_" + re.sub(r"[^a-zA-Z0-9_]", "_", name)
