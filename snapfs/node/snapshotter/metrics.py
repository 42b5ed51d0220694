"""The snapshotter's metrics, and those that it passes on from the mount's server."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, get_args

from prometheus_client import Gauge
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from snapfs.telemetry import trace

Outcome = Literal[
    "lazy", "missing", "failed", "lost", "repulled", "copied", "published", "publish_failed"
]


class Metrics(Collector):
    def __init__(self, mount_folder: str) -> None:
        self._mount_folder = mount_folder
        self.unpublished = Gauge(
            "snapfs_node_unpublished_layers", "Layers that wait to be published.", registry=None
        )

    def count(self, outcome: Outcome) -> None:
        trace.count(f"layers_{outcome}")

    def collect(self) -> Iterator[Metric]:
        about = "Layers that were looked up in the store or published, by outcome."
        layers = CounterMetricFamily("snapfs_node_layers", about, labels=["outcome"])
        counts = trace.counters()
        for outcome in get_args(Outcome):
            layers.add_metric([outcome], counts[f"layers_{outcome}"])
        yield layers
        yield from self.unpublished.collect()
        for path in glob.glob(f"{glob.escape(self._mount_folder)}/*.prom"):
            with suppress(OSError), open(path, encoding="utf-8") as file:
                yield from text_string_to_metric_families(file.read())
