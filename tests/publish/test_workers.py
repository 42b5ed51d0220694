"""A publish on worker processes gives exactly what a publish on threads gives."""

import os
import random
import signal
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from blake3 import blake3
from hypothesis import example, given
from hypothesis import strategies as st

import snapfs
from snapfs import settings
from snapfs.chunker.boundaries import MAX_CHUNK, MIN_HOLE, cut
from snapfs.chunker.ids import chunk_id
from snapfs.errors import SnapfsError
from snapfs.publish import offload, packer, sections
from snapfs.publish.files import DiskFile
from snapfs.repository import Repository
from snapfs.telemetry import trace
from tests.workers.counts import worker_jobs

MIB = 1 << 20
NOISE = blake3(b"workers").digest(24 * MIB)


@pytest.fixture
def small_jobs(monkeypatch):
    """Two workers, with jobs so small that a few MiB make many of them."""
    monkeypatch.setenv("SNAPFS_WORKERS", "2")
    monkeypatch.setattr(offload, "WORTH_WORKERS", MIB)
    monkeypatch.setattr(sections, "SECTION", 2 * MIB)
    monkeypatch.setattr(packer, "PACK_BYTES", MIB)


def write(path, runs):
    """Write bytes as they are, and leave a hole in the filesystem for each integer."""
    with open(path, "wb") as file:
        for run in runs:
            file.seek(run, os.SEEK_CUR) if isinstance(run, int) else file.write(run)
        file.truncate()
    return DiskFile.of(os.fsencode(path), os.stat(path))


def stitched(file):
    with closing(offload.Offload(Repository.open(settings.load(workers=0)), ())) as here:
        stitcher = sections.Stitcher(file, here, lambda _: None)
        planned = list(stitcher.sections())
        sections.cut_sections(here, planned)
        for section in planned:
            section.stitch()
    assert stitcher.content.is_complete
    return [p if isinstance(p, int) else (p.size, p.id) for p in stitcher.content.pieces]


zeros = st.sampled_from([1, 4096, MIN_HOLE - 1, MIN_HOLE, MIN_HOLE + 1, 300_000, 3 * MIB])
runs = st.one_of(
    st.builds(lambda at, size: NOISE[at : at + size], st.integers(0, MIB), st.integers(1, 3 * MIB)),
    st.builds(lambda size: b"u" * size, st.integers(1, 3 * MAX_CHUNK)),
    st.builds(bytes, zeros),
    zeros,
)


@given(
    st.lists(runs, max_size=8),
    st.integers(200_000, 3 * MIB),
    st.sampled_from([MIN_HOLE, 300_000, sections.LEAD_IN]),
    st.integers(1, MIB),
)
# A section ends in the last bytes of a hole, in its first bytes, and before a few final zeros.
@example([NOISE[: MIB - MIN_HOLE], bytes(MIN_HOLE + 9), NOISE[:MIB]], MIB, MIN_HOLE, MIB)
@example([NOISE[: MIB - 9], bytes(MIN_HOLE), NOISE[:MIB]], MIB, MIN_HOLE, MIB)
@example([b"u" * MIB, bytes(9)], MIB, MIN_HOLE, MIB)
# A gap that is cut again ends in the last bytes of a hole.
@example([b"u" * (MIB + 99), bytes(MIN_HOLE), NOISE[:MIB]], MIB - 1, MIN_HOLE, MIN_HOLE)
def test_sections_give_the_pieces_of_one_pass(runs, section, lead_in, first_repair):
    sizes = {"SECTION": section, "LEAD_IN": lead_in, "FIRST_REPAIR": first_repair}
    with tempfile.TemporaryDirectory() as folder, patch.multiple(sections, **sizes):
        found = stitched(write(Path(folder, "file"), runs))
    assert found == [p if isinstance(p, int) else (len(p), chunk_id(p)) for p in cut(runs)]


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    write(folder / "large", [NOISE[: 9 * MIB], 5 * MIB, b"u" * 5 * MIB, bytes(MIB), NOISE[MIB:]])
    # Its start makes the predicted sizes far too low, so a pack overruns and is split.
    write(folder / "a misleading one", [b"u" * MAX_CHUNK, NOISE[::-1][: 4 * MIB]])
    write(folder / "empty inside", [40 * MIB])
    os.link(folder / "large", folder / "link")
    for number in range(20):
        (folder / f"file {number}").write_bytes(random.Random(number).randbytes(number * 30_000))
    return folder


def assert_holds(client, source, tmp_path):
    assert client.verify()["problems"] == []
    client.extract("tree", tmp_path / "out")
    for path in source.iterdir():
        assert chunk_id((tmp_path / "out" / path.name).read_bytes()) == chunk_id(path.read_bytes())


def worker_pids():
    servers = [p for p in psutil.Process().children() if "snapfs.workers.process" in p.cmdline()]
    return [worker.pid for server in servers for worker in server.children()]


@pytest.mark.parametrize("store", ["directory", "bucket"])
def test_workers_publish_the_same_snapshot(small_jobs, source, tmp_path, request, store):
    if store == "bucket":
        request.getfixturevalue("bucket")
    before = worker_jobs()
    serial = snapfs.Client(store=tmp_path / "serial", workers=0).publish("tree", source)
    assert worker_jobs() == before
    client = snapfs.Client()
    parallel = client.publish("tree", source)
    assert worker_jobs() > before + 30
    assert (parallel["id"], parallel["new_bytes"]) == (serial["id"], serial["new_bytes"])
    assert worker_pids() == []
    assert client.publish("again", source)["new_bytes"] == 0
    assert_holds(client, source, tmp_path)


def test_a_small_publish_starts_no_workers(source, monkeypatch):
    monkeypatch.setenv("SNAPFS_WORKERS", "2")
    seen = []
    snapfs.Client().publish("one", source / "large", progress=lambda *_: seen.append(worker_pids()))
    assert seen
    assert not any(seen)


def test_a_killed_worker_costs_a_retry(small_jobs, source, tmp_path):
    killed, jobs, retries = [], worker_jobs(), trace.counters()["retries"]

    def kill_once(*_):
        if not killed and worker_jobs() > jobs + 10:
            killed.extend(worker_pids())
            for pid in killed:
                os.kill(pid, signal.SIGKILL)

    client = snapfs.Client()
    client.publish("tree", source, progress=kill_once)
    assert len(killed) == 2
    assert trace.counters()["retries"] > retries
    assert_holds(client, source, tmp_path)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(NOISE[::-1])


def replace_with_fifo(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize("when", ["while it is cut", "after it is cut"])
@pytest.mark.parametrize(
    "change", [overwrite, lambda path: os.truncate(path, MIB), os.unlink, replace_with_fifo]
)
def test_a_file_that_changes_is_named_and_nothing_is_published(small_jobs, tmp_path, change, when):
    path, changed = tmp_path / "weights", []
    path.write_bytes(NOISE)

    def change_once(done, total):
        if not changed and (when == "while it is cut" or done == total):
            changed.append(change(path))

    client = snapfs.Client()
    with pytest.raises(SnapfsError, match="weights changed while it was being read"):
        client.publish("tree", path, progress=change_once)
    assert client.ls() == []
    assert worker_pids() == []
