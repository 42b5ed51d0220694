import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

import snapfs
from snapfs import settings
from snapfs.telemetry import metrics, trace
from tests.ports import free_port
from tests.waiting import until


def samples(text):
    families = text_string_to_metric_families(text)
    return {
        (sample.name, sample.labels.get("name")): sample
        for family in families
        for sample in family.samples
    }


def test_a_mount_serves_its_figures(cli, tmp_path):
    (source := tmp_path / "file").write_bytes(b"data")
    (point := tmp_path / "point").mkdir()
    snapfs.Client().publish("tree", source)
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        assert "its own port" in cli.fails("mount", "tree", point, "--detach", "--metrics", port)
    cli("mount", "tree", point, "--detach", "--metrics", port)
    try:
        assert (point / "file").read_bytes() == b"data"
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            found = samples(reply.read().decode())
    finally:
        cli("unmount", point)
    assert found["snapfs_retries_total", None].value == 0
    for counter in ("cache_hits", "cache_misses", "fetched_bytes", "requests"):
        assert found[f"snapfs_{counter}_total", None].value > 0
    assert found["snapfs_read_seconds_count", "mount"].value == 1
    assert found["snapfs_request_seconds_count", "GET"].value > 0


def test_a_replica_reports_what_it_did_before_the_library_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "REPLICA_DELAY", 0.2)
    path, name = tmp_path / "snapfs-replica-r1.prom", 'a "name"\nwith{anything}'
    with metrics.exported(settings.load(metrics=tmp_path), "replica", "r1"):
        with trace.span("phase", name):
            pass
        until(path.exists)
        phase = samples(path.read_text())["snapfs_phase_seconds_count", name]
    assert (phase.value, phase.labels["replica"]) == (1, "r1")
    assert not path.exists() and not trace.listeners
