"""How many containers this node has restored or started cold, and why, as a metric.

Each start is a short-lived process of its own, so the counts live in a file that they share.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from snapfs.settings import Settings

if TYPE_CHECKING:  # The library is slow to load.
    from prometheus_client.core import Metric

_ABOUT = "Containers that were restored, started cold, snapshotted or ended by snapfs, by reason."


def count(settings: Settings, event: str, reason: str = "") -> None:
    """Add one to a count. A full disk loses the count, but must not fail a container."""
    with suppress(OSError), _locked(settings) as file:
        counts, key = _read(file), f"{event} {reason}"
        counts[key] = counts.get(key, 0) + 1
        file.seek(0)
        json.dump(counts, file)
        file.truncate()
        if os.path.isabs(settings.metrics):
            _write_textfile(os.path.join(settings.metrics, "snapfs-containers.prom"), counts)


class StartsCollector:
    """A Prometheus collector of the counts."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily

        family = CounterMetricFamily("snapfs_containers", _ABOUT, labels=["event", "reason"])
        with suppress(OSError), _locked(self._settings) as file:
            for key, value in sorted(_read(file).items()):
                family.add_metric(key.split(" "), value)
        yield family


@contextmanager
def _locked(settings: Settings) -> Iterator[TextIO]:
    os.makedirs(settings.state, 0o700, exist_ok=True)
    fd = os.open(os.path.join(settings.state, "containers.json"), os.O_RDWR | os.O_CREAT, 0o600)
    with open(fd, "r+", encoding="ascii") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _read(file: TextIO) -> dict[str, int]:
    with suppress(ValueError):  # The file is new, or a power cut has damaged it.
        return dict(json.load(file))
    return {}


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
