"""`snapfs serve` in a container, whose image has Python but neither snapfs nor uvicorn."""

import glob
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import snapfs
from tests.restore.runtimes.rootfs import make_rootfs

MODEL = """
    import os, sys, uuid
    from snapfs import app
    import words

    class Model:
        def __init__(self):
            self.born = uuid.uuid4().hex

        @app.after_restore
        def connect(self):
            self.token = os.environ.get("TOKEN")

        @app.method
        def tell(self):
            return [self.born, self.token, words.WORD, open("/version").read()]
"""
ASGI = """
import json, os

async def api(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        body = json.dumps([os.getuid(), open("/data/name").read()]).encode()
        await send({"type": "http.response.body", "body": body})
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A root filesystem with this Python and its standard library, as /bin/python."""
    root = make_rootfs(tmp_path_factory.mktemp("image"))
    python, library = os.path.realpath(sys.executable), sysconfig.get_path("stdlib")
    unused = "*-packages", "test", "__pycache__", "config-*", "idlelib", "ensurepip", "lib2to3"
    shutil.copytree(library, f"{root}{library}", ignore=shutil.ignore_patterns(*unused))
    modules = glob.glob(f"{library}/lib-dynload/*.so")
    needs = subprocess.run(["ldd", python, *modules], capture_output=True, text=True).stdout
    for path in {python, *map(os.path.normpath, re.findall(r"(/\S+) \(0x", needs))}:
        os.makedirs(f"{root}{os.path.dirname(path)}", exist_ok=True)
        shutil.copy(path, f"{root}{path}")
    (root / "bin/python").symlink_to(python)
    (root / "version").write_text("image")
    (root / "app").mkdir()
    (root / "app/inside.py").write_text(ASGI)
    return root


def test_a_class_on_the_host_is_restored_by_another_installation_until_it_is_edited(
    serve, write, image, client, cli, tmp_path, tmp_path_factory
):
    write("model.py", MODEL)
    write("words.py", "WORD = 'old'")
    first = serve("model.py:Model", "--rootfs", image, "--env=TOKEN=one")
    born, *rest = first.call("tell")
    assert (first["restored"], rest) == (False, ["one", "old", "image"])

    # This release lies at another path, and its server can't even start.
    other = tmp_path_factory.mktemp("other")
    shutil.copytree(Path(snapfs.__file__).parent, other / "snapfs")
    (other / "snapfs/serving/server.py").write_text("raise SystemExit(1)")
    env = {"PYTHONPATH": str(other), "SNAPFS_CACHE": str(other / "cache")}
    env["SNAPFS_STATE"] = str(other / "state")
    second = serve("model.py:Model", "--env=TOKEN=two", env=env)
    try:
        assert second["restored"] and second.call("tell") == [born, "two", "old", "image"]
    finally:
        cli("stop", second["replica"], env=env)
    assert first.call("tell")[:2] == [born, "one"]

    pinned = f"model@{first['id']}"
    assert serve("model.py:Model", ref=pinned).call("tell")[0] == born
    write("words.py", "WORD = 'new'")
    assert "words.py has changed" in serve("model.py:Model", ref=pinned, status=1).stderr
    edited = serve("model.py:Model")
    assert not edited["restored"] and edited.call("tell")[2:] == ["new", "image"]


def test_an_app_in_the_image_is_served_with_its_volumes(serve, image, tmp_path):
    (tmp_path / "name").write_text("data")
    flags = "/app/inside.py:api", "--volume=name:/data/name:ro"
    starts = serve(*flags, "--rootfs", image), serve(*flags, "--restore-only")
    assert [start["restored"] for start in starts] == [False, True]
    assert [start.request("") for start in starts] == [(200, [0, "data"])] * 2
    failure = serve("app/typo.py:api", status=1).stderr
    assert "can't read /app/typo.py" in failure and "once more" not in failure


def test_an_image_without_python_is_refused(serve, write, tmp_path):
    write("model.py", MODEL)
    failed = serve("model.py:Model", "--rootfs", make_rootfs(tmp_path / "root"), status=1)
    assert "the image has no python3 or python on its PATH" in failed.stderr


@pytest.mark.parametrize("name", ["state", "cache", "store"])
def test_a_project_that_holds_snapfss_own_folders_is_refused(serve, write, tmp_path, name):
    write("model.py", MODEL)
    env = {f"SNAPFS_{name.upper()}": str(tmp_path / ".local/snapfs")}
    said = serve("model.py:Model", "--rootfs=unread", env=env, status=2).stderr
    assert f"snapfs's {name} folder" in said and "a folder of its own" in said


def test_a_snapfs_inside_the_project_is_not_the_containers_code(
    serve, write, image, client, tmp_path
):
    write("model.py", MODEL)
    write("words.py", "WORD = 'old'")
    shutil.copytree(Path(snapfs.__file__).parent, tmp_path / ".venv/snapfs")
    env = {"PYTHONPATH": str(tmp_path / ".venv")}
    assert serve("model.py:Model", "--rootfs", image, env=env)["id"]
    client.extract("model", tmp_path / "out")
    listing = (tmp_path / "out/fingerprint/code.json").read_text()
    assert "words.py" in listing and ".venv" not in listing


def test_with_restore_only_a_missing_file_is_named_unless_an_image_may_have_it(
    serve, client, tmp_path
):
    def refusal():
        return serve("typo.py:M", "--restore-only", status=1).stderr

    assert "there is no file typo.py" in refusal()
    client.publish("model", rootfs=make_rootfs(tmp_path / "root"))
    assert "has no snapshot for this command" in refusal()
