import os
import shutil
import sys
import time

import pytest

from snapfs.errors import SnapfsError
from snapfs.warm.fingerprint import code, loaded
from snapfs.warm.fingerprint.code import Code, identify
from snapfs.warm.fingerprint.opens import Opened


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(code, "SETTLED_NS", -(10**9))
    path = tmp_path / "model.py"
    path.write_text("answer = 1")
    return path


def changed(note, listing):
    return next(Code(str(note)).changes(identify(listing), lambda: listing), None)


def test_another_worker_needs_only_the_same_content(source, tmp_path):
    listing = Code(str(tmp_path / "first")).listing([str(source)])
    os.replace(shutil.copy(source, tmp_path / "copy"), source)
    os.utime(source, (1, 1))
    assert changed(tmp_path / "second", listing) is None


def test_an_edit_that_keeps_size_and_mtime_is_noticed(source, tmp_path):
    listing = Code(str(tmp_path / "note")).listing([str(source)])
    before = source.stat()
    while source.stat().st_ctime_ns == before.st_ctime_ns:
        source.write_text("answer = 2")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert changed(tmp_path / "note", listing) == str(source)


def test_a_known_listing_is_checked_without_reading_anything(source, tmp_path, monkeypatch):
    listing = Code(str(tmp_path / "note")).listing([str(source)])
    monkeypatch.setattr(code, "_digest", None)
    assert not list(Code(str(tmp_path / "note")).changes(identify(listing), None))


@pytest.mark.parametrize("damage", ["", "[1, 2]", '{"a": 1}', '["a", {"b": 1}]'])
def test_a_damaged_cache_file_costs_only_time(source, tmp_path, damage):
    listing = Code(str(tmp_path / "note")).listing([str(source)])
    (tmp_path / "note").write_text(damage)
    assert changed(tmp_path / "note", listing) is None
    source.unlink()
    assert changed(tmp_path / "note", listing) == str(source)


def test_a_new_package_is_a_change_and_other_files_are_not(tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    listing = Code(str(tmp_path / "note")).listing([str(packages)])
    (packages / "__pycache__").mkdir()
    assert changed(tmp_path / "note", listing) is None
    (packages / "torch-9.dist-info").mkdir()
    assert changed(tmp_path / "note", listing) == str(packages)


def test_code_is_distinguished_from_data(tmp_path):
    names = ["site-packages/lib.py", "generated.py", "server.conf", "data.json", "out.log"]
    (tmp_path / "site-packages").mkdir()
    library, generated, settings, data, log = paths = [str(tmp_path / name) for name in names]
    for path in paths:
        open(path, "w").close()
    opened = Opened(
        {
            f"{tmp_path}/site-packages/__pycache__/lib.cpython-312.pyc",
            generated,
            settings,
            data,
            log,
        },
        {(os.stat(path).st_dev, os.stat(path).st_ino) for path in (generated, log)},
    )
    found = loaded.of_processes(
        [os.getpid()], [f"--config={settings}", log], opened, time.time_ns()
    )
    ours = {path for path in found if path.startswith(str(tmp_path)) and os.path.exists(path)}
    assert ours == {library, settings, str(tmp_path / "site-packages")}
    assert os.path.realpath(sys.executable) in found


def test_the_places_of_shadowing_modules_are_listed(tmp_path, monkeypatch):
    names = ["site-packages/space/deep/a.py", "site-packages/six.py", "lib/json/__init__.py"]
    paths = [tmp_path / name for name in [*names, "lib/json/decoder.py", "app/six.py"]]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.chdir(app := tmp_path / "app")
    found = loaded.of_processes([], [], Opened(set(map(str, paths[:-1])), set()), time.time_ns())
    assert {os.path.relpath(path) for path in found if path.startswith(str(app))} == {
        *("space.py", "space/__init__.py", "json.py", "json/__init__.py", "six/__init__.py")
    }


def test_an_edit_during_the_start_is_refused(source):
    with pytest.raises(SnapfsError, match="changed while the workload was starting"):
        loaded.of_processes([], [], Opened({str(source)}, set()), since=time.time_ns() - 10**11)


def test_a_worker_that_has_the_new_weights_fits_their_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(code.content, "HASHED_BYTES", 0)
    monkeypatch.setattr(code, "LARGE_LIBRARY", 0)
    for version in (b"one", b"two!"):
        (weights := tmp_path / "weights").write_bytes(version)
        listing = Code(str(tmp_path / "first")).listing([str(weights)])
        assert listing[str(weights)].startswith(code.SAMPLED)
        assert changed(tmp_path / "second", listing) is None
