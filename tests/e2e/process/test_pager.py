"""The pager under a real process: right bytes, few bytes, and never zeros in place of data."""

import itertools
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import snapfs
from snapfs.format.ref import Ref
from snapfs.replicas import control
from snapfs.restore import registry
from snapfs.restore.criu import images, pagemaps
from snapfs.restore.criu.fields import PE_PRESENT, PagemapEntry
from snapfs.restore.criu.protobuf import encode
from snapfs.restore.linux import processes
from tests import snapshots
from tests.e2e.process.workloads import HEAP, SHUFFLER, filled, gone, restore_unfilled, until

# This workload has one thread and no timer, so it touches no memory while it waits. An idle server
# sometimes does touch memory, and a store outage would then correctly end it.
SLEEPER = """
import os, signal, sys
heap = os.urandom(8 << 20)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
signal.sigwait([signal.SIGUSR1])
zeros = heap.count(0)
print(zeros, file=open(sys.argv[1], "w"))
"""


def waits_for_a_signal(pid):
    return "sigtimedwait" in Path(f"/proc/{pid}/wchan").read_text()


def userfaultfds(pid):
    links = processes.descriptors(pid).values()
    assert links, "the supervisor has ended"
    return [link for link in links if "userfaultfd" in link]


def test_memory_is_right_under_every_change_before_and_during_the_fill(client, serve, link):
    server = serve(SHUFFLER)
    client.checkpoint("shuffler", pid=server.pid)
    link.shape(delay=0.002, total_rate=30e6)
    started, entry = restore_unfilled("shuffler")
    server.get("/shuffle/unfilled")
    assert not filled(client)
    with ThreadPoolExecutor() as pool:
        filling = pool.submit(control.ask, entry, "fill")
        for seed in itertools.count():
            server.get(f"/shuffle/{seed}")
            if filling.done():
                break
        filling.result()
    server.get("/check")
    until(lambda: not userfaultfds(started["supervisor_pid"]))


@pytest.mark.timeout(600)
def test_a_large_heap_answers_with_little_fetched_and_then_fills(serve, link, home):
    client = snapfs.Client(cache_size=0)
    server = serve(HEAP, 1024)
    answer = server.get("/answer")
    size = client.checkpoint("heap", pid=server.pid)["bytes"]
    link.shape(delay=0.03)
    client.restore("heap", ready=server.url("/answer"), record=True)
    client.stop("heap")
    assert client.restore("heap", ready=server.url("/answer"))["fetched_bytes"] < 0.15 * size
    assert server.get("/answer") == answer
    control.ask(*registry.every(str(home / "state")), "fill")
    assert server.get("/check")


def test_a_working_set_saves_requests_and_may_go_stale(client, serve, link, home):
    server = serve(HEAP, 32)
    whole = server.get("/check")
    client.checkpoint("heap", pid=server.pid)

    def requests(**options):
        """Count the requests to the store that a restore needs until its first answer."""
        shutil.rmtree(home / "cache")
        trace = home / "trace.json"
        client.restore("heap", ready=server.url("/answer"), trace=trace, **options)
        return trace.read_text().count('"name": "GET')

    link.reset()
    recording = requests(record=True)
    hot = [path for method, path, *_ in link.requests() if method == "PUT" and "/packs/" in path]
    client.stop("heap")
    assert 0 < requests() < recording / 2
    client.stop("heap")

    assert hot
    for path in hot:
        link.inject("deny", None, path=path)
    requests()
    assert server.get("/check") == whole


def test_a_restore_with_a_check_records_a_missing_working_set(client, cli, serve, home):
    server = serve(HEAP, 8)
    client.checkpoint("heap", pid=server.pid)

    def working_sets(*flags):
        cli("restore", "heap", "--detach", *flags)
        client.stop("heap")
        return [path.read_bytes() for path in home.glob("store/worksets/*")]

    check = "--ready", server.url("/answer")
    assert not working_sets()
    assert not working_sets("--ready", f"tcp:{server.port}")
    assert not working_sets(*check, "--no-record")
    assert not working_sets(*check, "--eager")
    (recorded,) = working_sets(*check)
    assert working_sets("--ready", server.url("/check")) == [recorded]
    assert working_sets("--ready", server.url("/check"), "--record") != [recorded]


def test_a_worker_that_may_not_write_stops_recording_and_fills(client, serve, link, home, tmp_path):
    server = serve(HEAP, 8)
    client.checkpoint("heap", pid=server.pid)
    link.inject("deny", None, method="PUT")
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(
            client.restore, "heap", ready=f"exec:test -e {tmp_path}/go", ready_timeout=60
        )
        # The check hasn't passed, so a recording would still keep the pages from being placed.
        until(lambda: server.get("/ping") == "", OSError)
        (entry,) = registry.every(str(home / "state"))
        until(lambda: not userfaultfds(entry.supervisor[0]))
        (tmp_path / "go").touch()
        starting.result()
    assert b"warning" not in b"".join(client.logs("heap"))


def test_a_recording_fetches_ahead_but_notes_only_what_is_touched(client, serve, link):
    server = serve(HEAP, 128)
    size = client.checkpoint("heap", pid=server.pid)["bytes"]
    link.reset()
    _, entry = restore_unfilled("heap", cache_size="1G")
    until(lambda: link.counters().fetched_bytes > 128 << 20)
    server.get("/answer")
    control.ask(entry, "record")
    with snapshots.reader() as reader:
        assert 0 < sum(n for _, _, n in reader.open(Ref("heap")).hot_ranges()) < size * 0.75


@pytest.mark.parametrize("victims", [["supervisor"], ["guard"], ["guard", "supervisor"]], ids=str)
def test_a_killed_pager_ends_the_workload_before_it_sees_zeros(client, serve, link, victims):
    server = serve(HEAP, 16)
    client.checkpoint("heap", pid=server.pid)
    started, entry = restore_unfilled("heap")
    server.get("/ping")
    link.inject("stall", None, path="/packs/")
    assert not filled(client)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /check HTTP/1.0\r\n\r\n")
        until(lambda: link.counters().faults)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for victim in victims:
                os.kill(getattr(entry, victim)[0], number)
        with suppress(ConnectionResetError):
            # An answer could only have been computed from pages that wrongly read as zeros.
            assert connection.recv(100) == b""
    until(lambda: gone(started["pid"]) and client.ps()[0]["state"] == "failed")
    assert "was killed" in client.ps()[0]["reason"]
    if len(victims) == 1:
        until(lambda: f"its {victims[0]} was killed".encode() in b"".join(client.logs("heap")))
    client.stop("heap")
    assert client.ps() == []


def test_an_outage_ends_a_replica_only_once_it_needs_a_page(
    client, spawn, link, monkeypatch, tmp_path
):
    sleeper = spawn(sys.executable, "-Sc", SLEEPER, tmp_path / "answer")
    until(lambda: waits_for_a_signal(sleeper.pid))
    client.checkpoint("heap", pid=sleeper.pid)
    monkeypatch.setenv("SNAPFS_RETRY_DEADLINE", "3s")
    started, entry = restore_unfilled("heap")
    until(lambda: waits_for_a_signal(started["pid"]))
    link.inject("reset", None, method="GET", path="/packs/")
    control.ask(entry, "record")
    until(lambda: b"the fill will try again" in b"".join(client.logs("heap")))
    assert not filled(client)
    os.kill(started["pid"], signal.SIGUSR1)
    until(lambda: client.ps()[0]["state"] == "failed")
    assert "its memory can't be restored: the store" in client.ps()[0]["reason"]
    # An answer could only have been computed from pages that wrongly read as zeros.
    assert not (tmp_path / "answer").exists()


def test_a_short_outage_only_delays(client, serve, link):
    server = serve(HEAP, 16)
    whole = server.get("/check")
    client.checkpoint("heap", pid=server.pid)
    restore_unfilled("heap")
    for fault in ("reset", "throttle", "cut", "flip"):
        link.inject(fault, 2, path="/packs/")
    assert server.get("/check") == whole
    assert link.counters().faults


def test_a_snapshot_larger_than_the_cache_restores(client, serve):
    server = serve(HEAP, 32)
    whole = server.get("/check")
    client.checkpoint("heap", pid=server.pid)
    snapfs.Client(cache_size="3M").restore("heap")
    assert server.get("/check") == whole


def test_a_prefetched_snapshot_starts_by_id_with_the_store_down(client, serve, link):
    server = serve(HEAP, 8)
    whole = server.get("/check")
    stored = client.checkpoint("heap", pid=server.pid)
    client.prefetch("heap")
    link.inject("reset", None)
    client.restore(f"heap@{stored['id']}")
    assert server.get("/check") == whole
    until(lambda: filled(client))


def test_a_dump_in_which_criu_marked_nothing_lazy_is_lazy_all_the_same(client, serve, tmp_path):
    """CRIU writes such a dump when a stack pointer falls on a page boundary."""
    server = serve(HEAP, 16)
    answer = server.get("/check")
    client.checkpoint("heap", pid=server.pid)
    server.child.wait()
    client.extract("heap", tmp_path / "out")
    folder, name = tmp_path / "out/memory", f"pagemap-{server.pid}.img"
    (marked,) = pagemaps.memories(folder).values()
    head, *runs = images.entries("pagemap", (folder / name).read_bytes())
    unmarked = (encode(run.fields | {PagemapEntry.FLAGS: PE_PRESENT}) for run in runs)
    images.write(folder, name, "pagemap", [head.raw, *unmarked])
    client.publish("heap", memory=folder)
    restore_unfilled("heap")
    (row,) = client.ps()
    assert row["filled_bytes"] < 16 << 20 < row["lazy_bytes"] == sum(r.size for r in marked.lazy)
    assert server.get("/check") == answer
