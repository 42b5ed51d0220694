"""Whole commands on MinIO, through a link that breaks their requests."""

import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapfs import Client, StoreError, UnavailableError
from snapfs.format.ref import Ref
from snapfs.store import retry
from tests.snapshots import MIB, noise, read, reader, write
from tests.stores.kinds import encrypted_only, on_both_kinds

encrypted = on_both_kinds()

DATA = noise(MIB)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        *((fault, {}) for fault in ("throttle", "error", "reset", "cut", "lose_reply", "expired")),
        *((fault, {"path": "/packs/"}) for fault in ("flip", "ignore_range")),
        pytest.param("flip_upload", {"path": "/packs/"}, marks=pytest.mark.minio),
        ("flip", {"path": "/refs/"}),
        ("flip", {"path": "/snapshots/"}),
        *((fault, {"path": "/packs/", "method": "GET"}) for fault in ("stall", "stall_body")),
    ],
)
def test_every_verb_gets_past(fault, where, link, bucket, tmp_path, monkeypatch):
    if "stall" in fault:
        monkeypatch.setattr(retry, "FIRST_TIMEOUT", 0.2)
        monkeypatch.setattr(retry, "MIN_TIMEOUT", 0.2)
    (tmp_path / "data").write_bytes(DATA)
    client, mirror = Client(), Client(f"{bucket}-mirror")
    mirror.init()
    hits = 0
    for verb in (
        lambda: client.publish("a", tmp_path / "data"),
        lambda: client.tag("a", "b"),
        lambda: client.copy("b", f"{bucket}-mirror"),
        lambda: client.rm("a"),
        lambda: client.gc(grace=0),
        lambda: mirror.extract("b", tmp_path / "out"),
        lambda: client.verify("b"),
    ):
        link.heal()
        link.reset()
        # snapfs treats credentials that have never worked as wrong rather than expired. So this
        # fault must spare the first request.
        if fault == "expired":
            link.inject(fault, 1, method="GET", path="/packs/")
        else:
            link.inject(fault, 1 if "stall" in fault else 2, **where)
        done = verb()
        hits += link.counters().faults
    assert hits >= 2
    assert (done["ok"], done["problems"]) == (True, [])
    assert (tmp_path / "out" / "data").read_bytes() == DATA


@encrypted_only
def test_a_key_slot_that_was_damaged_in_transit_is_fetched_again(link):
    write("a", {"f": DATA})
    link.reset()
    link.inject("flip", 2, path="/keys/")
    assert read("a", "f", cache_size=0) == DATA
    assert link.counters().faults == 2


def test_a_short_outage_only_delays_a_reader(link):
    write("a", {"f": DATA})
    with reader() as opened, ThreadPoolExecutor(1) as pool:
        file = opened.open(Ref("a")).open(b"f")
        link.inject("reset", None)
        waiting = pool.submit(file.read, 0, MIB)
        while link.counters().faults < 5:
            time.sleep(0.01)
        link.heal()
        assert waiting.result() == DATA


def test_a_long_outage_moves_no_name_and_deletes_nothing(link, home, monkeypatch):
    write("a", {"f": DATA})
    monkeypatch.setenv("SNAPFS_RETRY_DEADLINE", "100ms")
    link.inject("error", None, method="PUT", path="/packs/")
    with pytest.raises(UnavailableError):
        write("a", {"f": b"other"})
    link.inject("error", None, path="/snapshots/")
    link.reset()
    with pytest.raises(UnavailableError):
        Client().gc(grace=0)
    assert all("/doomed/" in each.path for each in link.requests() if each.method == "DELETE")
    link.heal()
    monkeypatch.delenv("SNAPFS_RETRY_DEADLINE")
    shutil.rmtree(home / "cache")
    assert read("a", "f") == DATA


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_copy_whose_source_stalls(number, link, cli, tmp_path, monkeypatch):
    write("a", {"f": DATA})
    Client(tmp_path).init()
    monkeypatch.setenv("SNAPFS_RETRY_DEADLINE", "1h")
    link.inject("stall", None, method="GET", path="/packs/")
    copying = subprocess.Popen(
        [*cli.command, "copy", "a", tmp_path],
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # A shell's background job ignores SIGINT.
    )
    try:
        while link.counters().faults < 2 and copying.poll() is None:
            time.sleep(0.01)
        copying.send_signal(number)
        assert copying.wait(60) == 128 + number
    finally:
        copying.kill()
        copying.wait()


def test_the_deadline_comes_from_the_settings(link, cli, tmp_path):
    (config := tmp_path / "config.toml").write_text('retry_deadline = "100ms"')
    link.inject("throttle", None)
    for words in ("ls", "inspect a", "tag a b", "rm a", "gc", "verify", f"publish a {config}"):
        assert "SlowDown" in cli.fails(*words.split(), "--config", config, timeout=30)
    message = cli.fails("ls", env={"SNAPFS_RETRY_DEADLINE": "soon"}, status=2)
    assert "SNAPFS_RETRY_DEADLINE" in message


def test_a_refusal_ends_a_command_at_once(link):
    write("a", {"f": DATA})
    link.inject("deny", None)
    link.reset()
    with pytest.raises(StoreError, match="AccessDenied"):
        Client().gc()
    # The marker is asked for too, and no request is repeated.
    asked = [request.path for request in link.requests()]
    assert len(asked) == len(set(asked)) <= 2


def test_the_commands_from_a_shell(cli, home, tmp_path):
    id = write("a", {"f": DATA})["id"]
    assert cli("tag", "a", "b:1").stdout == f"b:1 {id}\n"
    cli("init", "--store", tmp_path)
    assert cli.json("copy", "b:1", tmp_path)["id"] == id
    assert cli("rm", "b:1", "--store", tmp_path).stdout == "removed b:1\n"
    done = cli("gc", "--store", tmp_path, "--grace", "0s", "--dry-run")
    assert f"would remove snapshot {id}" in done.stdout
    assert "not safe" in done.stderr
    (pack,) = (home / "store" / "packs").iterdir()
    pack.unlink()
    done = cli("verify", "--quick", status=1)
    assert f"damaged: a:latest, b:1 {id}\n  f\n" in done.stdout
    assert "publish the same data again" in done.stderr
