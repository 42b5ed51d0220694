"""How many containers this node has restored or started cold, and why, as a metric.

Each start is a short-lived process of its own, so the counts live in a file that they share.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from snapfs.node import notes
from snapfs.settings import Settings

if TYPE_CHECKING:  # The library is slow to load.
    from prometheus_client.core import Metric

_ABOUT = "Containers that were restored, started cold, snapshotted or ended by snapfs, by reason."


def count(settings: Settings, event: str, reason: str = "") -> None:
    """Add one to a count. A full disk loses the count, but must not fail a container."""
    with suppress(OSError), notes.edited(_path(settings)) as counts:
        key = f"{event} {reason}"
        counts[key] = counts.get(key, 0) + 1
        if os.path.isabs(settings.metrics):
            _write_textfile(os.path.join(settings.metrics, "snapfs-containers.prom"), counts)


class StartsCollector:
    """A Prometheus collector of the counts."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily

        family = CounterMetricFamily("snapfs_containers", _ABOUT, labels=["event", "reason"])
        with suppress(OSError), notes.edited(_path(self._settings)) as counts:
            for key, value in sorted(counts.items()):
                family.add_metric(key.split(" "), value)
        yield family


def _path(settings: Settings) -> str:
    return os.path.join(settings.state, "containers.json")


def _write_textfile(path: str, counts: dict[str, int]) -> None:
    """Write the metric for node_exporter. The labels are snapfs's own words, and need no quoting.

    prometheus_client could write this too, but loading it would slow every start down.
    """
    with open(f"{path}.new", "w", encoding="ascii") as file:
        file.write(f"# HELP snapfs_containers_total {_ABOUT}\n")
        file.write("# TYPE snapfs_containers_total counter\n")
        for key, value in sorted(counts.items()):
            event, reason = key.split(" ")
            file.write(f'snapfs_containers_total{{event="{event}",reason="{reason}"}} {value}\n')
    os.replace(f"{path}.new", path)
