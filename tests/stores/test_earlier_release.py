"""What a release from before encryption does to an encrypted store. Its real code runs here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from snapfs import Client, CorruptError, NotFoundError, settings
from snapfs.format.ref import Ref
from snapfs.format.slot import MARKER
from snapfs.maintenance.packs import PLAIN
from snapfs.repository import Repository
from tests import keyed
from tests.maintenance import served
from tests.snapshots import noise, read, write

RELEASE = "3f705cb"
REFUSAL = "needs the feature encrypted"
DATA, OTHER = noise(300_000, 1), noise(300_000, 2)

# This release is installed in the same Python, so each run checks where its modules came from.
MAIN = """
import os, sys
from snapfs.cli import main

status = main()
files = [each.__file__ for name, each in sys.modules.items() if name.split(".")[0] == "snapfs"]
assert files and all(file.startswith(os.getcwd() + "/") for file in files), files
sys.exit(status)
"""


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """Return a function that runs a command of the earlier release, and checks its exit status."""
    folder = tmp_path_factory.mktemp("release")
    command = "git", "archive", RELEASE, "snapfs", "chunker", "gpu", "restore"
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    assert archive.returncode == 0, f"run `git fetch --unshallow`: {archive.stderr}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    def run(*arguments, status=0):
        command = sys.executable, "-c", MAIN, *map(str, arguments)
        # Without its bytecode, each run would compile the release again.
        env = os.environ | {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert "Traceback" not in done.stderr and done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def id(home, monkeypatch):
    """Make the store encrypted, and return the id of the snapshot `a` in it."""
    keyed.protect(monkeypatch, home)
    return write("a", {"data": DATA})["id"]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/data").write_bytes(OTHER)
    return tmp_path / "source"


def objects(home):
    files = (path for path in (home / "store").rglob("*") if path.is_file())
    return {str(path.relative_to(home / "store")): path.read_bytes() for path in files}


def test_it_refuses_to_read_by_the_name_of_the_feature(earlier, id, home, tmp_path):
    before = objects(home)
    for command in (("extract", "a", tmp_path / "out"), ("inspect", "a"), ("verify",)):
        assert REFUSAL in earlier(*command, status=1).stderr
    assert REFUSAL in earlier("ls").stderr
    # A read by id skips the ref, and finds no head under that name.
    assert "no snapshot" in earlier("extract", f"a@{id}", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()
    assert objects(home) == before


def test_its_gc_deletes_nothing_even_if_only_the_marker_is_left(earlier, id, home):
    def check_gc():
        before = objects(home)
        assert REFUSAL in earlier("gc", "--grace", "0", status=1).stderr
        assert objects(home) == before

    check_gc()
    Client().rm("a")
    assert [key for key in objects(home) if key.startswith("refs/")] == [MARKER.key]
    check_gc()
    assert read(f"a@{id}", "data", cache_size=0) == DATA

    # Without the marker, it deletes the data before it meets the encrypted index.
    (home / "store" / MARKER.key).unlink()
    earlier("gc", "--grace", "0", status=1)
    assert not any(key.startswith("packs/") for key in objects(home))


def test_it_can_neither_remove_nor_replace_the_marker_or_a_ref(earlier, id, home, source, tmp_path):
    before, elsewhere = objects(home), ("--store", tmp_path / "plain")
    earlier("publish", "plain", source)
    earlier("publish", MARKER, source, *elsewhere)
    for command in [
        ("rm", MARKER),
        ("publish", MARKER, source),
        ("tag", "plain", MARKER),
        ("copy", MARKER, home / "store", *elsewhere),
        ("rm", "a"),
        ("publish", "a", source),
    ]:
        assert REFUSAL in earlier(*command, status=1).stderr
    assert objects(home).items() >= before.items()


@pytest.fixture
def uploaded(earlier, id, home, source):
    """Publish `plain` with the earlier release, and return its id and the objects that it added."""
    before = objects(home)
    done = json.loads(earlier("--json", "publish", "plain", source).stdout)
    added = {key: data for key, data in objects(home).items() if key not in before}
    assert {key.split("/")[0] for key in added} == {"packs", "refs", "snapshots", "index", "pins"}
    assert any(OTHER[:1000] in data for data in added.values())
    return done["id"], added


def test_its_plain_objects_are_never_read_or_reused(uploaded, home, source):
    id, added = uploaded
    with pytest.raises(CorruptError, match="not encrypted"):
        read("plain", "data")
    with pytest.raises(NotFoundError):
        read(f"plain@{id}", "data")
    # The two releases share this worker's cache, whose index has hints for the plain pack.
    done = Client().publish("b", source)
    assert (done["id"], done["new_bytes"]) == (id, len(OTHER))
    for key in added:
        (home / "store" / key).unlink()
    assert read("b", "data", cache_size=0) == OTHER


def test_verify_names_each_of_its_plain_objects(uploaded):
    problems = {each["key"]: each["problem"] for each in Client().verify()["problems"]}
    assert problems == dict.fromkeys(uploaded[1], PLAIN)


def test_rm_and_then_gc_remove_its_plain_objects(uploaded, home):
    client = Client()
    with pytest.raises(CorruptError, match="snapfs rm plain:latest"):
        client.gc(grace=0)
    client.rm("plain")
    client.gc(grace=0)
    assert objects(home).keys().isdisjoint(uploaded[1])
    assert client.verify()["problems"] == []
    assert read("a", "data", cache_size=0) == DATA


def test_it_reads_a_plain_store_whose_refs_are_signed(earlier, home, tmp_path, monkeypatch):
    keyed.protect(monkeypatch, home, encrypt=False)
    write("a", {"data": DATA})
    assert [bool(row["signer"]) for row in Client().ls()] == [True]
    earlier("extract", "a", tmp_path / "out")
    assert (tmp_path / "out/data").read_bytes() == DATA


def test_its_gc_and_verify_keep_a_history_and_the_notes_of_use(earlier, home):
    first, second = served.process("a", DATA), served.process("a", OTHER)
    with Repository.open(settings.load()) as repository:
        repository.pins.note_use(second)
        note = repository.pins.use_key(second)
        repository.pins.announce_removal(Ref("b"))
    for path in home.glob("store/*/*"):
        if path.parent.name != "pins":
            os.utime(path, (0, 0))
    assert json.loads(earlier("--json", "verify").stdout)["problems"] == []
    earlier("gc")
    assert [row["id"] for row in Client().history("a")] == [second, first]
    assert read(f"a@{first}", "f", cache_size=0) == DATA

    assert json.loads(earlier("--json", "gc", "--grace", "0").stdout)["snapshots"] == [first]
    assert [key for key in objects(home) if key.startswith(("pins/", "doomed/"))] == [note]
